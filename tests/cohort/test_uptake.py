from dataclasses import replace

import numpy as np
import pytest
from phantoms import brain, read_rows, save, scan, write_cohort, write_rows

import uad_lightning as uad
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.uptake import intensity_for
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord

DOSES = [0.6, 0.9, 1.0, 1.2, 1.6]


def controls(folder, levels, channel="pet"):
    """Their medians are near `levels`."""
    names = [save(folder / f"{index}.nii", scan(index) * level / 100) for index, level in enumerate(levels)]
    return [ScanRecord(name, {channel: folder / name}) for name in names]


@pytest.mark.parametrize(
    ("channel", "levels", "expected"),
    [
        ("pet", [0.95, 1.0, 1.1], "suvr"),
        ("PiB", [1.2, 1.3, 1.4], "suvr"),
        ("pet", [1.0, 1.0, 9000, 1.1], "suvr"),
        ("FDG", [9000, 9100, 9200], "upper"),
        ("pet", DOSES, "upper"),
        ("pet_suvr", DOSES, "suvr"),
        ("T1w", [1.0, 1.0], None),
    ],
)
def test_the_controls_tell_whether_pet_is_suvr(tmp_path, channel, levels, expected):
    assert intensity_for(controls(tmp_path, levels, channel)) == expected


@pytest.mark.parametrize(("channel", "levels"), [("amyloid", [9000, 9100]), ("tau", DOSES)])
def test_amyloid_and_tau_must_be_suvr(tmp_path, channel, levels):
    with pytest.raises(UserError, match=rf"{channel} is not in SUVR.*uad preprocess.*data.intensity"):
        intensity_for(controls(tmp_path, levels, channel))


def test_unreadable_amyloid_is_left_for_the_checks_of_scans(tmp_path):
    assert intensity_for([ScanRecord("absent", {"amyloid": tmp_path / "absent.nii"})]) == "upper"


def test_preprocessing_s_word_counts(tmp_path):
    assert intensity_for(controls(tmp_path, DOSES), lambda: True) == "suvr"


@pytest.mark.parametrize(("level", "tolerance"), [(1, 1e-6), (9000, 0.01)])
def test_broad_hypometabolism_leaves_the_other_tissue_as_it_was(tmp_path, level, tolerance):
    (well,) = controls(tmp_path, [level])
    image = scan(0) * level / 100
    image[:, 14:20] *= 0.6
    ill = replace(well, channels={"pet": tmp_path / save(tmp_path / "ill.nii", image)})
    assert brain()[:, 14:20].sum() > brain().sum() / 4

    def shift(intensity):
        before, after = (ScanReader(intensity).scan(one).image[0, :, :14].sum() for one in (well, ill))
        return after / before - 1

    assert abs(shift(intensity_for([well]))) < tolerance < 0.03 < shift("median")


def test_each_channel_has_its_own_scaling(tmp_path):
    t1, healthy = (
        tmp_path / save(tmp_path / name, image) for name, image in [("t1.nii", scan(7)), ("h.nii", scan(8) / 80)]
    )
    (record,) = controls(tmp_path, [1.2])
    record = replace(record, channels={"T1w": t1, **record.channels}, healthy=healthy)
    reader = ScanReader(intensity_for([record]))
    found = reader.scan(record)
    assert np.median(found.image[0][found.mask]) == pytest.approx(0.5)
    np.testing.assert_allclose(found.image[1], scan(0)[::-1].T * 0.006, rtol=1e-5)
    np.testing.assert_allclose(reader.healthy(record, found), [found.image[0], scan(8)[::-1].T / 160], rtol=1e-5)
    with pytest.raises(UserError, match="one for each channel"):
        ScanReader(("median", "suvr", "none")).scan(record)


def test_a_run_keeps_the_scale_of_its_controls(tmp_path):
    rows = read_rows(table := write_cohort(tmp_path, ("T1w", "pet")))
    for index, row in enumerate(rows):
        save(tmp_path / row["pet"], scan([index, 1]) / 100)
    for _ in range(2):
        run = uad.train("zscore", tmp_path / "run", table, {"tracker.mode": "disabled"})
    assert "intensity:\n  - median\n  - suvr\n" in (run / "config.yaml").read_text()
    save(tmp_path / rows[-1]["pet"], scan(99) * 90)
    with pytest.raises(UserError, match="the controls are in SUVR"):
        uad.train("zscore", tmp_path / "other", write_rows(table, rows))
