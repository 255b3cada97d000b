"""The command that compares evaluated runs."""

from typing import Any

from uad_lightning.cli.parser import command


def add(commands: Any) -> None:
    compare = command(commands, "compare", "Compare evaluated runs: tables, intervals, tests, curves and maps.")
    compare.add_argument("runs", metavar="RUN", nargs="+", help="the folder of a run, an evaluation or a study")
    compare.add_argument("--out", required=True, metavar="DIR")
    compare.add_argument("--metric", metavar="NAME", help="the metric whose tests the page shows (default: aupr)")
    compare.add_argument("--reference", metavar="NAME", help="test only the pairs with this row, such as blind")
    compare.add_argument("--show", nargs="+", action="extend", metavar="SCAN", help="whose maps to show, by id")
    compare.add_argument("--cohort", metavar="NAME", help="one of a study's further cohorts (default: its test split)")
    compare.add_argument("--no-maps", dest="maps", action="store_false", help="read no images: no curves and no maps")
