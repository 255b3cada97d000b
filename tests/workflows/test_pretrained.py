"""`pretrained:NAME`, with a small simulated model in place of the package's."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from phantoms import QUICK, read_rows, write_rows
from scipy.spatial.transform import Rotation

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.cli import main
from uad_lightning.io import pretrained
from uad_lightning.simulation import CohortSimulator

SHORT = QUICK | {"trainer.max_steps": 2, "data.batch_size": 2, "evaluation.after_training": "none"}


def write_scans(folder, splits, first, raw):
    """Raw ones are tilted and off centre."""
    folder.mkdir()
    simulator, rows = CohortSimulator(["t1"], voxel_size=6), []
    for index, split in enumerate(splits, start=first):
        rng, pose = np.random.default_rng(index), np.eye(4)
        if raw:
            pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(rng.normal(0, 0.1, 3)).as_matrix(), rng.normal(0, 15, 3)
        image = nib.Nifti1Image(simulator.subject(index, False).images["T1w"], pose @ simulator.grid.affine)
        nib.save(image, folder / f"s{index}.nii.gz")
        rows.append({"participant_id": f"s{index}", "split": split, "group": "control", "T1w": f"s{index}.nii.gz"})
    return write_rows(folder / "subjects.tsv", rows)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    table = write_scans(folder / "cohort", ["train"] * 5 + ["val"] * 2 + ["calibration"] * 3, 0, raw=False)
    settings = SHORT | {"model.widths": "4,4", "evaluation.false_alarm_rate": 0.25}
    run = uad.train("recommended", folder / "run", table, settings)
    for name, claim_rate in (("t1", True), ("synthetic", False)):
        model = uad.export(run, folder / "package" / name, "three simulated adults", claim_rate)
        (model / "README.md").write_text("The card.")
        (model / "LICENSE").write_text("The licence.")
    write_scans(folder / "raw", ["test"] * 3, 20, raw=True)
    return folder


@pytest.fixture(autouse=True)
def package(made, monkeypatch, tmp_path):
    """No test may add to it or change it, nor take its name for a folder."""

    def listing():
        return {path: path.stat().st_mtime_ns for path in (made / "package").rglob("*")}

    monkeypatch.setattr(pretrained, "FOLDER", made / "package")
    monkeypatch.chdir(tmp_path)
    before = listing()
    yield made / "package"
    assert listing() == before
    assert not list(tmp_path.glob("pretrained*"))


def test_it_registers_unasked_and_its_pages_say_whose_rate_it_is(made):
    assert main(["predict", "pretrained:t1", str(made / "raw/s20.nii.gz"), "--out", "out"]) == 0
    found = nib.load("out/masks/default/s20_clusters.nii.gz")
    np.testing.assert_allclose(found.affine, nib.load(made / "raw/s20.nii.gz").affine, atol=1e-4)
    assert read_rows(Path("out/metrics.tsv"))[0]["false_alarm_rate"] == "0.25"
    for page in ("out/report.html", "out/reports/s20.html"):
        text = Path(page).read_text()
        assert "rate refers to the controls that came with this model (three simulated adults)" in text
        assert "uad calibrate pretrained:t1 --subjects" in text
        assert "LesionSegmenter" not in text


def test_a_copy_of_it_keeps_its_notices_and_registers_too(made):
    copy = uad.export("pretrained:t1", "copy")
    assert [(copy / name).read_text() for name in ("README.md", "LICENSE")] == ["The card.", "The licence."]
    table = write_rows(Path("one.tsv"), [{"participant_id": "a", "group": "control", "T1w": made / "raw/s21.nii.gz"}])
    assert uad.evaluate("pretrained:t1", table, "first").rows[0]["p_value"] > 0
    assert uad.evaluate(copy, table, "second").rows[0]["p_value"] > 0


def test_training_starts_from_it(made):
    run = uad.train("recommended", "run", made / "cohort/subjects.tsv", SHORT, from_run="pretrained:t1")
    assert "widths:\n  - 4\n  - 4\n" in (run / "config.yaml").read_text()


def test_an_unknown_name_lists_the_models():
    with pytest.raises(UserError, match=r"no model called pretrained:t2\..*pretrained:synthetic, pretrained:t1\."):
        uad.predict("pretrained:t2", "scan.nii", out="out")


def test_nothing_is_written_into_the_package(made, package):
    table, scan = made / "cohort/subjects.tsv", made / "raw/s20.nii.gz"
    for command, message in [
        (lambda: uad.evaluate("pretrained:t1", table), "Give both --subjects and --out"),
        (lambda: uad.fit("pretrained:t1", "own"), "has none"),
        (lambda: uad.compare(["pretrained:t1"], "out"), "holds no results"),
        (lambda: uad.predict("pretrained:t1", scan, out=package / "t1/results"), "kept for the pretrained"),
        (lambda: uad.train("zscore", "pretrained:mine", table), "kept for the pretrained"),
        (lambda: uad.export("pretrained:t1", "pretrained:mine"), "package's models"),
    ]:
        with pytest.raises(UserError, match=message):
            command()


def test_calibrating_registers_the_controls_as_predict_does_and_gives_a_rate(made):
    scan = made / "raw/s20.nii.gz"
    assert uad.predict("pretrained:synthetic", scan, out="before").rows[0]["p_value"] is None
    run = uad.calibrate("pretrained:synthetic", made / "raw/subjects.tsv", "run")
    assert (run / "LICENSE").read_text() == "The licence."
    row, blind = uad.predict(run, scan, out="after").rows
    assert (row["false_alarm_rate"], row["flagged"]) == (0.25, False)
    assert (
        blind["scan_score"]
        in json.loads((run / "detectors/blind/manifest.json").read_text())["calibration"]["statistics"]
    )
    page = Path("after/reports/s20.html").read_text()
    assert "pretrained:synthetic, recalibrated" in page
    assert "came with this model" not in page


def test_a_control_that_cannot_be_registered_is_named_and_nothing_is_left(made):
    nib.save(nib.Nifti1Image(np.ones((9, 9, 9), np.float32), np.eye(4)), "cube.nii.gz")
    rows = [row | {"T1w": made / "raw" / row["T1w"]} for row in read_rows(made / "raw/subjects.tsv")]
    table = write_rows(Path("controls.tsv"), [*rows[:2], rows[2] | {"T1w": "cube.nii.gz"}])
    with pytest.raises(UserError, match=r"cube\.nii\.gz"):
        uad.calibrate("pretrained:t1", table, "run")
    assert {path.name for path in Path().iterdir()} == {"controls.tsv", "cube.nii.gz"}


def test_opening_one_loads_no_library_that_scoring_does_not_need():
    code = (
        "import sys; from pathlib import Path; from uad_lightning.workflows.predict import Run, Scorer, Weights;"
        "run = Run.open_finished(Path('pretrained:t1'), None, False);"
        "Scorer(run, Weights.load(run, run.best_checkpoint), run.detectors, False);"
        "print(*{'ants', 'monai', 'numba', 'sklearn', 'wandb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
