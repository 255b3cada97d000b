import nibabel as nib
import numpy as np
import pytest
from phantoms import AFFINE, SHAPE, lesion, read_rows, save, write_rows

from uad_lightning import UserError, resample


def world(image):
    return np.moveaxis(nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1)), -1, 0)


@pytest.fixture
def ramp(tmp_path):
    """A linear function of the position, which blurring and interpolation leave as it is."""
    x, y, _ = world(nib.Nifti1Image(np.zeros(SHAPE), AFFINE))
    cells = {"T1w": save(tmp_path / "ramp.nii", 500 + x + 3 * y), "lesion": save(tmp_path / "lesion.nii", lesion())}
    return write_rows(tmp_path / "subjects.tsv", [{"participant_id": "p", "group": "patient", "age": 40, **cells}])


@pytest.mark.parametrize(("size", "shape"), [({"voxel_size": 3}, (18, 27, 6)), ({"shape": (13, 40, 6)}, (13, 40, 6))])
def test_values_and_lesions_keep_their_place_in_the_world(size, shape, ramp, tmp_path):
    (row,) = read_rows(resample(ramp, tmp_path / "out", **size))
    image, mask = (nib.load(tmp_path / "out" / row[column]) for column in ("T1w", "lesion"))
    assert (image.shape, float(row["age"])) == (shape, 40)
    (x, y, _), inner = world(image), np.s_[3:-3, 3:-3, 2:-2]
    np.testing.assert_allclose(image.get_fdata()[inner], (500 + x + 3 * y)[inner], rtol=1e-5)
    centre = nib.affines.apply_affine(AFFINE, np.argwhere(lesion()).mean(0))
    np.testing.assert_allclose(world(mask)[:, mask.get_fdata() > 0].mean(1), centre, atol=1.5)


@pytest.mark.parametrize(
    ("size", "message"), [({}, "either"), ({"voxel_size": 0}, "limits are"), ({"voxel_size": 0.001}, "limits are")]
)
def test_a_size_that_makes_no_sense_is_refused(size, message, ramp, tmp_path):
    with pytest.raises(UserError, match=message):
        resample(ramp, tmp_path / "out", **size)


def test_neither_the_input_nor_other_results_are_overwritten(ramp, tmp_path):
    with pytest.raises(UserError, match="would be overwritten"):
        resample(ramp, tmp_path, 4)
    resample(ramp, tmp_path / "out", 4)
    with pytest.raises(UserError, match="other settings"):
        resample(ramp, tmp_path / "out", 3)
