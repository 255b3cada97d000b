"""The task pages' commands, on tiny data and budgets. The cohort's page is tested beside this, and PET's with PET."""

import os
import runpy
import shlex
import shutil
from pathlib import Path

import manual
import nibabel as nib
import numpy as np
import pytest
import yaml
from phantoms import QUICK, flags, read_rows, save, write_rows
from slurm_stand_in import Cluster
from wandb_server import serving

from uad_lightning import simulate_cohort
from uad_lightning.simulation import CohortSimulator

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def phantoms(table, tmp_path):
    shutil.copytree(table.parent, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def brains(tmp_path):
    """Lesions are planted only in scans of a brain's size."""
    cohort = simulate_cohort(tmp_path / "cohort", modality=["t1"], controls=14, patients=0, voxel_size=6)
    shutil.copytree(cohort.parent, tmp_path, dirs_exist_ok=True)


def verdict(folder):
    return next(row for row in read_rows(Path(folder, "metrics.tsv")) if row["detector"] == "default")


def test_one_scan():
    example = manual.ROOT / "examples/simulated_head.py"
    tumour = runpy.run_path(example)["write_head"]("head.nii.gz")
    head = nib.load("head.nii.gz")
    save(Path("lesion.nii.gz"), tumour.astype(np.uint8), head.affine)
    simulator = CohortSimulator(["flair"], 2)
    flair = np.pad(simulator.subject(0, False).images["FLAIR"], 10) * (1 + 0.6 * tumour)
    save(Path("flair.nii.gz"), flair.astype(np.float32), head.affine)

    manual.follow("one-scan.md")
    exec(*manual.code("one-scan.md", "python"), names := {})
    assert names["results"].rows[0]["flagged"] is True
    assert float(verdict("measured")["dice"]) > 0.7
    assert verdict("results-flair")["flagged"] == "n/a"
    assert nib.load("results-flair/masks/default/anna_clusters.nii.gz").get_fdata()[tumour].astype(bool).mean() > 0.7


def test_your_scanner():
    Path("controls").mkdir()
    simulator = CohortSimulator(["t1"], 3)
    for index, name in enumerate(["patient", *(f"controls/c{number}_T1w" for number in range(12))]):
        brain = simulator.subject(index, patient=not index).images["T1w"]
        save(Path(f"{name}.nii.gz"), brain, simulator.grid.affine)

    rate = ["--evaluation.false_alarm_rate", "0.1"]
    manual.follow("your-scanner.md", {"calibrate": rate, "train": manual.budget(2)}, {"1200": "4"})
    rank = 13 * float(verdict("results")["p_value"])
    assert rank == pytest.approx(round(rank), abs=0.01)
    assert Path("results-adapted/reports/patient.html").is_file()
    assert "Adults from one 3 T scanner" in Path("shared-model/run.json").read_text()


def test_a_benchmark(tmp_path):
    simulate_cohort(tmp_path, modality=["t1"], controls=14, patients=2, voxel_size=6)
    rows = read_rows(Path("subjects.tsv"))
    write_rows(Path("theirs.tsv"), [row | {"their_map": row["T1w"]} for row in rows])
    simulator = CohortSimulator(["t1"], 5)
    patient, affine = simulator.subject(99, patient=True), simulator.grid.affine
    files = {"T1w": patient.images["T1w"], "lesion": patient.lesion.astype(np.uint8)}
    raw = {column: save(Path(f"raw_{column}.nii.gz"), data, affine) for column, data in files.items()}
    write_rows(Path("gliomas.tsv"), [{"participant_id": "raw", "group": "patient", **raw}])

    one_second = ["--trainer.max_time", "0:0:0:1", "--methods", "jeanzad", "zscore"]
    added = {"lesions": ["--kind", "darker"], "benchmark": one_second, "study.yaml": flags(QUICK)}
    manual.follow("benchmark.md", added, {"seeds: [0, 1]": "seeds: [0]"})
    results = Path("runs/benchmark/results.md").read_text("utf-8")
    for cohort in ("Test split", "planted", "gliomas"):
        table = results.split(f"## {cohort}\n")[1].split("## ")[0]
        assert all(f"| {name} |" in table for name in ("jeanzad", "zscore", "blind"))
    page = Path("comparison/report.html").read_text("utf-8")
    assert all(f">{name}" in page for name in ("jeanzad", "no-svm", "theirs", "blind"))


def test_your_method(phantoms, tmp_path):
    shutil.copytree(manual.ROOT / "examples", tmp_path / "examples")
    for script in ("train.py", "evaluate.py"):
        shutil.copy(manual.ROOT / script, tmp_path)
    manual.follow("your-method.md", {"--config": manual.budget(2)})
    assert ">inpainting" in Path("comparison/report.html").read_text("utf-8")
    assert "train/covariance" in Path("runs/dip/metrics.csv").read_text()
    assert Path("logs/lightning_logs/version_0/metrics.csv").is_file()


def test_gpus_and_slurm(phantoms, tmp_path, monkeypatch):
    cluster = Cluster(tmp_path / "cluster").install()
    monkeypatch.setenv("PATH", str(cluster.folder), prepend=os.pathsep)
    on_two_cpus = {"--trainer.devices 4": "--trainer.devices 2 --trainer.accelerator cpu", "sbatch train": "bash train"}
    manual.follow("gpus-and-slurm.md", {"train": manual.budget(4)}, on_two_cpus)
    assert float(read_rows(Path("runs/first/evaluation/summary.tsv"))[0]["auroc_mean"]) > 0.9

    (job,) = cluster.calls("srun")
    manual.run(shlex.join(job + manual.budget(4)))
    assert yaml.safe_load(Path("runs/job/config.yaml").read_text())["trainer"]["devices"] == 2

    (array,) = cluster.arrays().values()
    assert (array["array"], array["nodes"], array["ntasks-per-node"], array["partition"]) == ("0-5", "2", "4", "gpu")
    assert {row["status"] for row in read_rows(Path("runs/study/runs.tsv"))} == {"queued"}


def test_wandb(brains, tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as server:
        manual.follow("wandb.md", {"train": [*manual.budget(2), "--tracker.mode", "offline"]})
    assert [run["groupName"] for run in server.runs.values()] == ["first-try"]
    assert len(server.views) == 3
    assert {row["split"] for row in read_rows(Path("planted/subjects.tsv")) if row["group"] == "patient"} == {"val"}
