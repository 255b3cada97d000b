"""Prints the tables of docs/reference/performance.md."""

import argparse
import inspect
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import gpu
from benchmarks.cohorts import simulated_head, simulated_table
from benchmarks.timing import HEADER
from uad_lightning.processes.threads import thread_count

MODULES = ("commands", "preprocess", "ranks", "segmenter", "vae", "patches", "features", "solver", "svdd", "metrics")
"""Each has a function `rows`, which may ask for `subjects`, `head` and a `scratch` folder."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--subjects", type=Path, help="a prepared table of T1 scans, with 61 controls and test patients"
    )
    parser.add_argument("--head", type=Path, help="a raw T1 of a whole head at 1 mm")
    parser.add_argument("--only", nargs="+", choices=("gpu", *MODULES), default=("gpu", *MODULES), help="default: all")
    arguments = parser.parse_args()
    if "gpu" in arguments.only and torch.cuda.is_available():
        for line in gpu.table(arguments.subjects):
            print(line, flush=True)
        print()
    print(f"{thread_count()} threads\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as folder:
        inputs = {
            "subjects": lambda: arguments.subjects or simulated_table(Path(folder, "cohort")),
            "head": lambda: arguments.head or simulated_head(Path(folder, "head.nii.gz")),
            "scratch": lambda: Path(tempfile.mkdtemp(dir=folder)),
        }
        for rows in (import_module(f"benchmarks.{name}").rows for name in MODULES if name in arguments.only):
            for row in rows(*(inputs[name]().absolute() for name in inspect.signature(rows).parameters)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
