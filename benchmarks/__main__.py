"""Prints the table of docs/performance.md."""

import argparse
from pathlib import Path

from benchmarks import metrics, patches, solver, vae
from uad_lightning.core.threads import thread_count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--subjects", type=Path, help="a table with 61 controls or more (default: a simulated one)")
    parser.add_argument("--only", nargs="+", help="some of: solver, patches, metrics, vae")
    arguments = parser.parse_args()
    groups = {
        "solver": solver.rows,
        "patches": lambda: patches.rows(arguments.subjects),
        "metrics": metrics.rows,
        "vae": vae.rows,
    }
    print(f"{thread_count()} threads\n")
    print("| work | peer | peer (s) | ours (s) | ratio | first step | target |\n" + "| --- " * 7 + "|")
    for name in arguments.only or groups:
        for row in groups[name]():
            ratios = " | ".join(f"{ratio:.3g}×" for ratio in (row.ratio, row.first_step, row.target))
            print(
                f"| {row.work} | {row.peer} | {row.peer_seconds:.3g} | {row.our_seconds:.3g} | {ratios} |", flush=True
            )


if __name__ == "__main__":
    main()
