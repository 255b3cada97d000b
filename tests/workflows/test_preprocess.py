import logging
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from phantoms import read_rows, save, write_rows
from scipy import ndimage
from scipy.spatial.transform import Rotation

from uad_lightning import UserError, check, evaluate, train
from uad_lightning.cohort.checks import check_scans
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.table import read_table
from uad_lightning.io.images import read_volume
from uad_lightning.registration import Recipe, register_scan
from uad_lightning.registration.quality import dice
from uad_lightning.simulation import CohortSimulator
from uad_lightning.workflows.preprocess import preprocess

SETTINGS = {"voxel_size": 6, "jobs": 1}
POSE = from_matvec(Rotation.from_euler("xz", (15, -10), degrees=True).as_matrix(), (20, 35, -30))
SPOT = (-28, 8, 26)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """A control and a patient with T1 and PET, tilted away from MNI space. The lesion is at `SPOT`, on the left."""
    folder, simulator = tmp_path_factory.mktemp("raw"), CohortSimulator(["t1", "flair"], 5)
    points = apply_affine(simulator.grid.affine, np.moveaxis(np.indices(simulator.grid.shape), 0, -1))
    lesion, affine, rows = np.linalg.norm(points - SPOT, axis=-1) < 13, POSE @ simulator.grid.affine, []
    for index, name in enumerate(["001", ".."]):
        images = simulator.subject(index, False).images
        parts = {"pet": 50 * images["FLAIR"], "T1w": images["T1w"]}
        if index:
            parts |= {"healthy": parts["pet"], "pet": parts["pet"] * (1 - 0.3 * lesion), "lesion": np.uint8(lesion)}
            parts["tissue"] = np.uint8(np.digitize(images["T1w"], [1, 55, 105]))
        files = {part: save(folder / f"{index}_{part}.nii.gz", data, affine) for part, data in parts.items()}
        facts = {"split": ("train", "test")[index], "group": ("control", "patient")[index], "scanner": "Prisma"}
        rows.append({"participant_id": name, **facts, **dict.fromkeys(("lesion", "tissue", "healthy"), "n/a"), **files})
    return write_rows(folder / "subjects.tsv", rows)


@pytest.fixture(scope="module")
def prepared(raw, tmp_path_factory):
    return preprocess(raw, tmp_path_factory.mktemp("prepared"), **SETTINGS)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("scans/*/*")}


def test_the_table_is_ready_for_training_and_keeps_its_columns(prepared):
    records = read_table(prepared)
    assert [(r.participant_id, r.split, r.others) for r in records] == [
        ("001", "train", {"scanner": "Prisma"}),
        ("..", "test", {"scanner": "Prisma"}),
    ]
    grid = check_scans(prepared, records, ScanReader())
    np.testing.assert_allclose(grid.voxel_size, 6)
    lesion = read_volume(records[1].lesion).data
    assert np.linalg.norm(apply_affine(grid.affine, ndimage.center_of_mass(lesion)) - SPOT) < 5
    assert set(np.unique(read_volume(records[1].tissue).data)) == {0, 1, 2, 3}
    for row in read_rows(prepared.with_name("quality.tsv")):
        assert (row["poor"], row["mask_source"]) == ("false", "stripped")


def test_pet_and_its_healthy_original_are_divided_by_the_cerebellum(prepared):
    record = read_table(prepared)[1]
    region = Recipe.of([record]).suvr_region.mask()
    _, y, z = region.points().mean(axis=0)
    assert y < -50
    assert z < -25
    pet, healthy, lesion, mask = (
        read_volume(path).data for path in (record.channels["pet"], record.healthy, record.lesion, record.brain_mask)
    )
    assert pet[region.data & (mask > 0)].mean() == pytest.approx(1, abs=1e-4)
    assert np.median(pet[mask > 0] / healthy[mask > 0]) == pytest.approx(1)
    assert np.median(pet[lesion > 0] / healthy[lesion > 0]) == pytest.approx(0.7, abs=0.06)


def test_a_new_scan_comes_out_as_it_would_have_in_the_cohort(raw, prepared, tmp_path):
    cohort = read_table(prepared)
    recipe, template = Recipe.of(cohort), read_volume(prepared.with_name("template.nii.gz"))
    assert recipe.bias_correction
    mask = template.data > np.median(template.data[template.data > 0]) / 2
    new = register_scan(read_table(raw)[0], template, mask, recipe, tmp_path).record
    ours, theirs = ScanReader("none").scan(new), ScanReader("none").scan(cohort[0])
    both = ours.mask & theirs.mask
    assert dice(ours.mask, theirs.mask) > 0.98
    assert np.median(np.abs(ours.image[:, both] / theirs.image[:, both] - 1)) < 0.02


def test_a_repeat_redoes_only_what_changed_and_lists_all_failures(raw, prepared, tmp_path, caplog, monkeypatch):
    table = shutil.copytree(raw.parent, tmp_path / "raw") / raw.name
    out = shutil.copytree(prepared.parent, tmp_path / "out")
    before = stamps(out)
    preprocess(table, out, **SETTINGS)
    assert stamps(out) == before

    rows = read_rows(table)
    image = nib.load(table.with_name(rows[0]["T1w"]))
    save(table.with_name(rows[0]["T1w"]), 2 * image.get_fdata(dtype=np.float32), image.affine)
    table.with_name("empty.nii").touch()
    broken = [{**rows[0], "participant_id": name, "T1w": f"{name}.nii"} for name in ("empty", "absent")]
    write_rows(table, [broken[0], *rows, broken[1]])
    monkeypatch.setattr("uad_lightning.registration.quality.POOR_SIMILARITY", 1)
    message = r"(?s)2 of 4 scans are ready.*empty.nii is empty.*absent.nii does not exist"
    with caplog.at_level(logging.WARNING, "uad_lightning"), pytest.raises(UserError, match=message):
        preprocess(table, out, **SETTINGS)
    assert {path.parent.name for path, stamp in stamps(out).items() if stamp != before[path]} == {"scan-001"}
    assert len(read_table(out / "subjects.tsv")) == 2
    assert "Poorly registered: 001" in caplog.text
    failed = read_rows(out / "failed.tsv")
    assert [(row["participant_id"], row["reason"][:9]) for row in failed] == [
        ("empty", "empty.nii"),
        ("absent", "absent.ni"),
    ]


def test_a_patient_who_fails_keeps_a_row_that_training_passes_over_and_evaluation_misses(raw, prepared, tmp_path):
    table = shutil.copytree(raw.parent, tmp_path / "raw") / raw.name
    out, rows = shutil.copytree(prepared.parent, tmp_path / "out"), read_rows(raw)
    assert read_rows(out / "failed.tsv") == []
    write_rows(table, [*rows, rows[1] | {"participant_id": "lost", "T1w": "absent.nii"}])
    with pytest.raises(UserError, match="2 of 3 scans are ready"):
        preprocess(table, out, **SETTINGS)
    check(out / "subjects.tsv")
    run = train("intensity", tmp_path / "run", out / "subjects.tsv", {"tracker.mode": "disabled"})
    with pytest.raises(UserError, match="1 of 2 scans are scored") as raised:
        evaluate(run)
    (row,), results = read_rows(run / "evaluation/unscored.tsv"), raised.value.results
    assert (row["participant_id"], "absent.nii does not exist" in row["reason"]) == ("lost", True)
    assert results.summary[0]["auroc_mean"] == pytest.approx(results.rows[0]["auroc"] / 2)

    rows = read_rows(out / "subjects.tsv")
    moved = write_rows(out / "moved.tsv", [rows[0], rows[2] | {"split": "train", "group": "control"}])
    with pytest.raises(UserError, match=r"lost: `uad preprocess` failed on this scan: .*delete its row"):
        train("intensity", tmp_path / "other", moved)


def test_workers_of_an_unguarded_script_give_the_same_bytes(raw, prepared, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from uad_lightning.workflows.preprocess import preprocess\n"
        f"preprocess({str(raw)!r}, {str(tmp_path / 'out')!r}, voxel_size=6, jobs=2)\n"
    )
    subprocess.run([sys.executable, script], check=True, timeout=300)
    for path in stamps(prepared.parent):
        assert (tmp_path / "out" / path.relative_to(prepared.parent)).read_bytes() == path.read_bytes()


def test_a_template_of_ones_own_sets_the_space(raw, tmp_path):
    table = preprocess(
        raw, tmp_path, template=raw.with_name("0_T1w.nii.gz"), channels=["pet"], suvr_region="brain", **SETTINGS
    )
    record = read_table(table)[1]
    assert list(record.channels) == ["pet"]
    lesion = read_volume(record.lesion)
    assert (
        np.linalg.norm(apply_affine(lesion.grid.affine, ndimage.center_of_mass(lesion.data)) - apply_affine(POSE, SPOT))
        < 6
    )


def test_nothing_else_is_overwritten(raw, prepared, tmp_path):
    for table in (raw, prepared):
        with pytest.raises(UserError, match="is an input"):
            preprocess(table, table.parent, **SETTINGS)
    with pytest.raises(UserError, match="other settings"):
        preprocess(raw, prepared.parent, **SETTINGS | {"voxel_size": 8})
    (tmp_path / "subjects.tsv").touch()
    with pytest.raises(UserError, match="already holds"):
        preprocess(raw, tmp_path, **SETTINGS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"voxel_size": float("nan")}, "voxel_size is nan"),
        ({"jobs": 0}, "jobs is 0"),
        ({"registration": "afine"}, "Did you mean affine"),
        ({"suvr_region": "cerebelum"}, "Did you mean cerebellum"),
        ({"suvr_region": "brain", "channels": ["T1w"]}, "suvr_region is for PET"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(raw, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        preprocess(raw, tmp_path / "out", **{**SETTINGS, **settings})
    assert not (tmp_path / "out").exists()
