"""Prints the tables of docs/reference/performance.md. Every module here with a `rows` function adds rows."""

import argparse
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import gpu
from uad_lightning.processes.threads import thread_count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--subjects", type=Path, help="a table with 61 controls or more (default: a simulated one)")
    parser.add_argument("--only", nargs="+", metavar="MODULE", help="such as solver or patches (default: all)")
    arguments = parser.parse_args()
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
    names = arguments.only or names
    if "gpu" in names and torch.cuda.is_available():
        for line in gpu.table(arguments.subjects):
            print(line, flush=True)
        print()
    print(f"{thread_count()} threads\n")
    print("| work | peer | peer (s) | ours (s) | ratio | first step | target |\n" + "| --- " * 7 + "|")
    for name in names:
        rows = getattr(import_module(f"benchmarks.{name}"), "rows", lambda: ())
        for row in rows(arguments.subjects) if inspect.signature(rows).parameters else rows():
            ratios = " | ".join(f"{ratio:.3g}×" for ratio in (row.ratio, row.first_step, row.target))
            print(
                f"| {row.work} | {row.peer} | {row.peer_seconds:.3g} | {row.our_seconds:.3g} | {ratios} |", flush=True
            )


if __name__ == "__main__":
    main()
