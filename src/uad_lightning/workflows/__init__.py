"""The Python API: one module and one function for each command. `uad_lightning` itself exports the functions."""
