"""`uad preprocess`, against a plain script of deepbet and antspyx with one process for each core."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
from joblib import Parallel, delayed

from benchmarks.cohorts import batch_of
from benchmarks.processes import UAD, measure
from benchmarks.timing import Row
from uad_lightning.cohort.table import read_table
from uad_lightning.processes.threads import thread_count

SCANS = 4
ONE_THREAD = ("env", "OMP_NUM_THREADS=1", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS=1")
SCRIPT = """
import sys
import ants
from deepbet import run_bet

template = ants.image_read(sys.argv[1])
for path in sys.argv[2:]:
    run_bet([path], mask_paths=[path + ".mask.nii"], no_gpu=True)
    head, mask = ants.image_read(path), ants.image_read(path + ".mask.nii")
    brain = ants.n4_bias_field_correction(head, mask) * mask
    found = ants.registration(template, brain, "Affine")
    found["warpedmovout"].to_file(path + ".brain.nii.gz")
    ants.apply_transforms(template, mask, found["fwdtransforms"], "nearestNeighbor").to_file(path + ".moved.nii.gz")
"""


def overlap(masks: list[Path], template: Path) -> float:
    """The mean Dice of the registered brains with the template's."""
    brain, *others = (nib.load(path).get_fdata() > 0 for path in (template, *masks))
    return np.mean([2 * (brain & other).sum() / (brain.sum() + other.sum()) for other in others])


def rows(head: Path, scratch: Path) -> Iterator[Row]:
    heads, table, out = batch_of(head, SCANS, scratch), scratch / "raw.tsv", scratch / "prepared"
    table.write_text("participant_id\tgroup\tT1w\n" + "".join(f"{n}\tcontrol\t{one}\n" for n, one in enumerate(heads)))
    ours, template = measure(*UAD, "preprocess", table, "--out", out).seconds, out / "template.nii.gz"

    jobs, start = min(thread_count(), SCANS), time.perf_counter()
    commands = ([*ONE_THREAD, sys.executable, "-c", SCRIPT, template, *heads[job::jobs]] for job in range(jobs))
    Parallel(jobs, prefer="threads")(delayed(subprocess.run)(one, check=True, capture_output=True) for one in commands)
    theirs = time.perf_counter() - start

    our_overlap = overlap([record.brain_mask for record in read_table(out / "subjects.tsv")], template)
    their_overlap = overlap([Path(f"{one}.moved.nii.gz") for one in heads], template)
    work = f"`uad preprocess` of {SCANS} raw 1 mm heads, to an overlap of {our_overlap:.3f}"
    yield Row(work, f"deepbet, then antspyx's N4 and affine, to {their_overlap:.3f}", theirs, ours)
