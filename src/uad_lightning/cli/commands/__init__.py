"""The commands and their flags. Each module's `add` is found by itself.

A flag's name is that of the Python function's argument, which holds the default.
"""
