"""Records, protocols, errors and file primitives. Nothing here imports torch."""
