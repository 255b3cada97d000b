"""Runs the README's first command on a simulated head with a tumour, in the current folder and with no network."""

import csv
import runpy
import sys
from pathlib import Path

import nibabel as nib

from uad_lightning.cli import main

EXAMPLE = Path(__file__).parents[1] / "examples/simulated_head.py"


def refuse_network(event: str, _: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("The command tried to use the network.")


if __name__ == "__main__":
    tumour = runpy.run_path(str(EXAMPLE))["write_head"]("head.nii.gz")
    sys.addaudithook(refuse_network)
    assert not main(["predict", "pretrained:t1", "head.nii.gz", "--out", "results"])
    with Path("results/metrics.tsv").open() as table:
        verdict = next(csv.DictReader(table, delimiter="\t"))
    found = nib.load("results/masks/default/head_clusters.nii.gz").get_fdata() == 1
    dice = 2 * (found & tumour).sum() / (found.sum() + tumour.sum())
    print(f"The simulated head: flagged is {verdict['flagged']}, and its first cluster has a Dice of {dice:.2f}.")
    assert verdict["flagged"] == "true" and dice > 0.7
