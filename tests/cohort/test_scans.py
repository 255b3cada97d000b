import os
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from uad_lightning.cohort.scans import ScanReader, scan_digest
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io import images

LAS = np.array([[-2, 0, 0, 30], [0, 1.5, 0, -20], [0, 0, 3, 7], [0, 0, 0, 1]])
PSR = np.array([[0, 0, 2, 20], [-1.5, 0, 0, -11], [0, 3, 0, 7], [0, 0, 0, 1]])
BRAIN = np.zeros((6, 7, 8), dtype=bool)
BRAIN[1:4, 2:7, 1:6] = True
T1 = BRAIN * np.random.default_rng(0).integers(50, 150, BRAIN.shape)


def working(data):
    return data[::-1].T


def as_psr(data):
    return data[::-1, ::-1].transpose(1, 2, 0)


def shifted(mm):
    return LAS + np.outer([0, mm, 0, 0], [0, 0, 0, 1])


def spots(*labels):
    data = np.zeros(BRAIN.shape)
    data[1, 2, 1 : 1 + len(labels)] = labels
    return data


@pytest.fixture
def save(tmp_path):
    def save(name, data, affine=LAS):
        nib.save(nib.Nifti1Image(data.astype(np.float32), affine), tmp_path / f"{name}.nii")
        return tmp_path / f"{name}.nii"

    return save


@pytest.fixture
def record(save):
    return ScanRecord("a", {"T1w": save("t1", T1)}, "1")


@pytest.mark.parametrize("background", [0, np.nan, np.inf])
@pytest.mark.parametrize("masked", [False, True])
def test_any_background_gives_the_same_scan(save, record, background, masked):
    save("t1", np.where(BRAIN, T1, background))
    if masked:
        record = replace(record, brain_mask=save("mask", np.where(BRAIN, 1, background)))
    scan = ScanReader().scan(record)
    assert (scan.name, scan.image.dtype, scan.file_grid.shape) == ("a_1", np.float32, BRAIN.shape)
    np.testing.assert_array_equal(scan.mask, working(BRAIN), strict=True)
    np.testing.assert_allclose(scan.image, [working(T1) / 2 / np.median(T1[BRAIN])], rtol=1e-6)


def test_channels_meet_in_world_space(save, record):
    flair = T1 * 2.0
    flair[0, 0, 0], flair[1, 2, 1] = 7, np.nan
    channels = {**record.channels, "FLAIR": save("flair", as_psr(flair), PSR)}
    scan = ScanReader("none").scan(replace(record, channels=channels))
    np.testing.assert_array_equal(scan.image, [working(T1), working(np.nan_to_num(flair))])
    assert scan.mask.sum() == BRAIN.sum() + 1


@pytest.mark.parametrize(
    ("data", "affine"),
    [(BRAIN * 255, LAS), (BRAIN * 0.998 + 0.001, LAS), (BRAIN, shifted(1e-4)), (as_psr(BRAIN), PSR), (T1, LAS)],
)
def test_forms_of_a_brain_mask(save, record, data, affine):
    save("t1", np.where(BRAIN, T1, 999))
    scan = ScanReader("none").scan(replace(record, brain_mask=save("mask", data, affine)))
    np.testing.assert_array_equal(scan.image, [working(T1)])


@pytest.mark.parametrize(
    ("name", "data", "affine", "message"),
    [
        ("flair", T1, shifted(4), "not on the grid of .*t1.nii.*up to 4 mm"),
        ("flair", T1[:5], LAS, "found 5×7×8 voxels of 2×1.5×3 mm, expected 6×7×8"),
        ("flair", BRAIN * 3, LAS, "is constant"),
        ("flair", T1 - 100, LAS, "data.intensity"),
        ("mask", BRAIN, LAS * [-1, 1, 1, 1], "up to 10 mm"),
        ("mask", BRAIN * 0, LAS, "empty brain mask"),
        ("mask", BRAIN * 0.6, LAS, "0.6, but a mask holds whole numbers"),
        ("lesion", spots(1), shifted(2), "up to 2 mm"),
    ],
)
def test_a_fault_names_the_file_at_fault(save, record, name, data, affine, message):
    channels = {**record.channels, "FLAIR": save("flair", T1)}
    record = replace(record, channels=channels, brain_mask=save("mask", BRAIN), lesion=save("lesion", spots(1)))
    path = save(name, data, affine)
    with pytest.raises(UserError, match=message) as caught:
        ScanReader().labels(record, ScanReader().scan(record))
    assert str(caught.value).startswith(str(path))


def test_a_blank_image_without_a_mask_is_constant(save, record):
    save("t1", T1 * np.nan)
    with pytest.raises(UserError, match="is constant"):
        ScanReader().scan(record)


@pytest.mark.parametrize(
    ("values", "settings", "lesion", "ignore"),
    [
        ([], {}, [], []),
        ([1, np.nan], {}, [1], []),
        ([255], {}, [1], []),
        ([0.999, 1.001, -0.001], {}, [1, 1], []),
        ([1, 2], {"lesion_labels": (1,), "ignore_labels": (2,)}, [1], [0, 1]),
        ([2], {"lesion_labels": (1,), "ignore_labels": (2,)}, [], [1]),
        ([1, 2], {"ignore_labels": (2,)}, [1], [0, 1]),
        ([1, 4], {"lesion_labels": (1, 2, 4)}, [1, 1], []),
    ],
)
def test_labels(save, record, values, settings, lesion, ignore):
    reader = ScanReader(**settings)
    scan = reader.scan(record)
    assert reader.labels(record, scan) is None
    labels = reader.labels(replace(record, lesion=save("lesion", as_psr(spots(*values)), PSR)), scan)
    np.testing.assert_array_equal(labels.lesion, working(spots(*lesion)) > 0, strict=True)
    np.testing.assert_array_equal(labels.ignore, working(spots(*ignore)) > 0, strict=True)


@pytest.mark.parametrize(("values", "lesion_labels"), [([1, 2], None), ([2], None), ([1, 255], None), ([1, 3], (1,))])
def test_unexplained_labels(save, values, lesion_labels):
    with pytest.raises(UserError, match=rf"labels {str(values)[1:-1]},.*data\.lesion_labels.*data\.ignore_labels"):
        ScanReader(lesion_labels=lesion_labels).read_lesion_mask(save("lesion", spots(*values)))


@pytest.mark.parametrize(("lesion", "ignore"), [((1, 2), (2,)), ((0,), ())])
def test_contradictory_label_settings(lesion, ignore):
    with pytest.raises(UserError, match=r"data\.lesion_labels"):
        ScanReader("median", lesion, ignore)


def test_a_shared_mask_is_decoded_once_and_never_stale(save, record, monkeypatch):
    path, decoded, read_volume = save("mask", BRAIN), [], images.read_volume
    monkeypatch.setattr(images, "read_volume", lambda file, _=None: decoded.append(file) or read_volume(file))
    record = replace(record, brain_mask=path)
    ScanReader().scan(record).mask[:] = False
    assert ScanReader().scan(record).mask.sum() == BRAIN.sum()
    assert decoded.count(path) == 1

    before = path.stat()
    save("mask", T1 > 100)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(ScanReader().scan(record).mask, working(T1 > 100))


def test_digest_follows_bytes_and_order_only(save):
    a, b, copy = save("a", T1), save("b", T1 * 2), save("copy", T1)
    record = ScanRecord("a", {"T1w": a, "FLAIR": b})
    assert scan_digest(record) == scan_digest(ScanRecord("z", {"x": copy, "y": b}, lesion=a))
    changed = [{"FLAIR": b, "T1w": a}, {"T1w": a}]
    records = [record, *(ScanRecord("a", channels) for channels in changed), ScanRecord("a", {"T1w": a}, brain_mask=b)]
    assert len(set(map(scan_digest, records))) == 4
