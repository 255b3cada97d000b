import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import AFFINE, lesion, read_rows, save, scan, write_cohort, write_rows
from scipy import ndimage

from uad_lightning import UserError, evaluate, simulate_lesions, train
from uad_lightning.cli import main
from uad_lightning.cohort.leaks import training_faults
from uad_lightning.cohort.table import read_table
from uad_lightning.core.geometry import Grid
from uad_lightning.simulation.planting import plant
from uad_lightning.simulation.scanners import remove_bias, rescan
from uad_lightning.simulation.shapes import Shape

GRID = Grid((30, 44, 36), np.diag([3.0, 2.0, 2.5, 1.0]))
Z, Y, X = np.meshgrid(*(np.linspace(-1, 1, side) for side in GRID.shape), indexing="ij")
BRAIN, VENTRICLE = X**2 + Y**2 + Z**2 < 0.9, (X / 0.2) ** 2 + (Y / 0.4) ** 2 + (Z / 0.2) ** 2 < 1
IMAGE = (np.where(VENTRICLE, 0.3, 1 + 0.05 * np.sin(20 * X) * np.sin(20 * Y)) * BRAIN)[None].astype("f4")


def planted(kind, seed, size="medium", contrast=0.4):
    return plant(IMAGE, BRAIN, GRID, kind, size, contrast, [], np.random.default_rng(seed))


@given(st.floats(5, 20), st.integers(0, 99))
def test_a_shape_keeps_its_proportions_at_the_asked_volume_and_place(ml, seed):
    rod = Shape.of(np.pad(np.ones((40, 10, 10), bool), 3), np.array([1.0, 2.0, 2.0]))
    voxels = np.argwhere(rod.place(ml, np.array([15, 20, 17]), GRID, np.random.default_rng(seed)))
    assert len(voxels) * 15 / 1000 == pytest.approx(ml, rel=0.15)
    np.testing.assert_allclose(voxels.mean(axis=0), [15, 20, 17], atol=0.5)
    spreads = np.sqrt(np.linalg.eigvalsh(np.cov((voxels * GRID.voxel_size).T)))
    assert spreads[2] / spreads[0] == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize("size", ["small", "medium", "large"])
@pytest.mark.parametrize(("kind", "low", "high"), [("darker", 0.5, 0.9), ("brighter", 1.1, 1.5), ("texture", 0.9, 1.1)])
def test_a_lesion_changes_its_own_voxels_and_spares_the_ventricle(kind, low, high, size):
    image, mask = planted(kind, 1, size)
    assert low < image[0][mask].mean() / IMAGE[0][mask].mean() < high
    assert np.abs(image - IMAGE)[0][mask].mean() > 0.05
    assert not (mask & (VENTRICLE | ~BRAIN)).any()
    far = ndimage.distance_transform_edt(~mask, GRID.voxel_size) > 8
    np.testing.assert_allclose(image[0][far], IMAGE[0][far], atol=1e-3)


def test_a_mass_magnifies_what_it_holds():
    ramp = ((2 + X) * BRAIN)[None].astype("f4")
    image, mask = plant(ramp, BRAIN, GRID, "mass", "medium", 0.4, [], np.random.default_rng(3))
    inner = ndimage.binary_erosion(mask) & ndimage.binary_erosion(BRAIN, iterations=3)
    before, after = (np.gradient(values[0], axis=2)[inner].mean() for values in (ramp, image))
    assert 0.2 < after / before < 0.8


def test_another_scanner_keeps_the_anatomy_and_levelling_removes_a_bias_field():
    image = rescan(IMAGE, BRAIN, GRID, np.random.default_rng(0))
    assert 0.7 < np.corrcoef(image[0][BRAIN], IMAGE[0][BRAIN])[0, 1] < 0.999
    assert not image[0][~BRAIN].any()
    biased = IMAGE * np.exp(0.2 * Y)
    levelled = remove_bias(biased, BRAIN, Grid(GRID.shape, np.diag([6.0, 4.0, 5.0, 1.0])))
    slopes = [np.polyfit(Y[BRAIN], values[0][BRAIN], 1)[0] for values in (biased, levelled)]
    assert abs(slopes[1]) < slopes[0] / 2


def test_the_command_writes_a_table_of_controls_and_new_patients(tmp_path):
    table = write_cohort(tmp_path / "in", channels=("T1w", "FLAIR"))
    (tmp_path / "masks").mkdir()
    save(tmp_path / "masks" / "one.nii.gz", lesion())
    words = ["simulate", "lesions", str(table), "--masks", str(tmp_path / "masks"), "--kind", "Darker", "brighter"]
    words += ["--size", "medium", "--contrast", "0.5", "--no-scanner-changes", "--out"]
    assert main([*words, str(tmp_path / "a")]) == main([*words, str(tmp_path / "b")]) == 0
    records = read_table(tmp_path / "a/subjects.tsv")
    assert not training_faults(records)
    hosts = {record.participant_id: record for record in records if record.group == "control"}
    patients = [record for record in records if record.group == "patient"]
    assert [record.session_id for record in patients] == ["darker-medium-50", "brighter-medium-50"] * 2
    for patient in patients:
        assert hosts[patient.participant_id].split == patient.split == "test"
        mask = nib.load(patient.lesion).get_fdata() > 0
        for channel, path in patient.channels.items():
            changed, healthy = nib.load(path), nib.load(hosts[patient.participant_id].channels[channel]).get_fdata()
            np.testing.assert_allclose(changed.affine, AFFINE)
            sign = 1 if patient.others["disease"] == "brighter" else -1
            assert sign * (changed.get_fdata() - healthy)[mask].mean() > 15
            assert path.read_bytes() == (tmp_path / "b/patients" / path.name).read_bytes()


def test_sizes_and_contrasts_are_dealt_out_in_turn(table, tmp_path):
    rows = read_rows(simulate_lesions(table, tmp_path, kind="texture", size=["small", "medium"], variants=3))
    assert len({(row["size"], row["severity"]) for row in rows if row["group"] == "patient"}) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "drak"}, "no kind of lesion"),
        ({"contrast": 30}, "write 0.3"),
        ({"variants": 10}, "1 to 9 pairs"),
        ({"masks": "nowhere.nii"}, "does not exist"),
        ({"split": "train"}, "Choose test, or val"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(table, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        simulate_lesions(table, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_lesions_in_val_controls_are_scored_by_training_and_never_as_test_scans(table, tmp_path):
    words = ["--kind", "brighter", "--size", "medium", "--contrast", "0.6", "--no-scanner-changes", "--split", "val"]
    assert main(["simulate", "lesions", str(table), *words, "--out", str(tmp_path / "new")]) == 0
    rows = read_rows(tmp_path / "new/subjects.tsv")
    patients = [row for row in rows if row["group"] == "patient"]
    assert [row["split"] for row in patients] == ["val"] * 3

    settings = {"tracker.mode": "disabled", "data.levelling": False}  # The phantoms are as smooth as a bias field.
    run = train("zscore", tmp_path / "run", tmp_path / "new/subjects.tsv", settings)
    scored = [row for row in read_rows(tmp_path / "run/validation/metrics.tsv") if row["detector"] == "default"]
    assert sum(row["auroc"] != "n/a" and float(row["auroc"]) > 0.9 for row in scored) == 3

    moved = write_rows(tmp_path / "new/moved.tsv", [row | {"split": "test"} for row in patients])
    with pytest.raises(UserError, match=patients[0]["participant_id"]):
        evaluate(run, subjects=moved, out=tmp_path / "leak")


def test_a_brain_whose_voxel_sizes_are_not_millimetres_is_refused(tmp_path):
    save(tmp_path / "tiny.nii.gz", scan(0), np.diag([0.05, 0.05, 0.05, 1]))
    table = write_rows(tmp_path / "subjects.tsv", [{"participant_id": "a", "group": "control", "T1w": "tiny.nii.gz"}])
    with pytest.raises(UserError, match="in millimetres"):
        simulate_lesions(table, tmp_path / "out")
    assert not (tmp_path / "out").exists()
