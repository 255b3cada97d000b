"""The commands to start with."""

from typing import Any

from uad_lightning.cli.parser import command


def add(commands: Any) -> None:
    demo = command(commands, "demo", "Simulate a cohort, train, evaluate and write a report.")
    demo.add_argument("--out", required=True, metavar="DIR")

    presets = command(commands, "presets", "List the presets.")
    kind = presets.add_mutually_exclusive_group()
    kind.add_argument("--detectors", action="store_true", help="list the detectors that `uad fit` takes")
    kind.add_argument("--studies", action="store_true", help="list the studies that `uad study` takes")
