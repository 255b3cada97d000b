"""Small lopsided cohorts, written with nibabel alone, so that tests compare against files we did not read."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np

SHAPE = (26, 32, 6)
# The first axis runs to the left, as in FSL's templates.
AFFINE = np.array([[-2.0, 0, 0, 24], [0, 2.5, 0, -40], [0, 0, 3, -6], [0, 0, 0, 1]])
LESION = np.s_[5:10, 19:24, 2:4]
QUICK = {
    "trainer.max_epochs": 2,
    "trainer.log_every_n_steps": 5,
    "data.steps_per_epoch": 10,
    "data.validation_steps": 2,
    "data.batch_size": 8,
    "tracker.mode": "disabled",
}


def brain():
    x, y, z = np.ogrid[: SHAPE[0], : SHAPE[1], : SHAPE[2]]
    return ((x - 12) / 11.5) ** 2 + ((y - 16) / 14.5) ** 2 + ((z - 2.5) / 5) ** 2 < 1


def lesion():
    mask = np.zeros(SHAPE, np.uint8)
    mask[LESION] = 1
    return mask


def scan(seed, patient=False):
    x, y, _ = np.ogrid[: SHAPE[0], : SHAPE[1], : SHAPE[2]]
    image = 100 + 20 * np.sin(x / 3) + 15 * np.cos(y / 4) + np.random.default_rng(seed).normal(0, 2, SHAPE)
    return ((image + 90 * patient * lesion()) * brain()).astype(np.float32)


def save(path, data, affine=AFFINE):
    nib.save(nib.Nifti1Image(data, affine), path)
    return path.name


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t")
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


def write_cohort(folder, channels=("T1w",), splits=None, first_seed=0):
    """Controls in `splits`, then two test patients with one bright lesion each, on the right."""
    folder.mkdir(parents=True, exist_ok=True)
    splits = ["train"] * 9 + ["val"] * 3 + ["test"] * 2 if splits is None else splits
    rows = []
    for index, split in enumerate([*splits, "test", "test"], start=first_seed):
        patient, name = index >= first_seed + len(splits), f"secret{index:03d}"
        images = {
            channel: save(folder / f"{name}_{channel}.nii.gz", scan([index, number], patient))
            for number, channel in enumerate(channels)
        }
        about = {"group": "patient" if patient else "control", "site": ("north", "south")[index % 2]}
        mask = save(folder / "lesion.nii.gz", lesion()) if patient else "n/a"
        rows.append({"participant_id": name, "split": split, **about, **images, "lesion": mask})
    return write_rows(folder / "subjects.tsv", rows)


def maps(folder):
    """Every map of an evaluation, by (detector, file name)."""
    return {(p.parent.name, p.name): nib.load(p).get_fdata() for p in sorted(Path(folder).glob("maps/*/*.nii.gz"))}


def assert_same_maps(first, second, atol=0.0):
    first, second = maps(first), maps(second)
    assert first
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], atol=atol, rtol=atol, err_msg=str(key))


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def command(*words):
    return [str(Path(sys.executable).with_name("uad")), *map(str, words)]


def uad(*words, **options):
    """Run the installed command in a fresh process."""
    return subprocess.run(command(*words), capture_output=True, text=True, timeout=300, **options)


def wandb_records(folder):
    """The records of each offline wandb run in `folder`, read back by wandb's own tool."""
    inspect = [str(Path(sys.executable).with_name("wandb")), "leet", "inspect", "--json"]
    outputs = [
        subprocess.check_output([*inspect, run], text=True) for run in sorted(folder.glob("wandb/offline-run-*"))
    ]
    return [[json.loads(line) for line in output.splitlines()] for output in outputs]
