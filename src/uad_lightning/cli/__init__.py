"""The `uad` command: arguments in, exit status out. Nothing here imports torch."""

from uad_lightning.cli.entry import main

__all__ = ["main"]
