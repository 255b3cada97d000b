import logging
from collections import Counter

import pytest
from phantoms import read_rows, write_rows

from uad_lightning.core.errors import UserError
from uad_lightning.workflows.split import split


@pytest.fixture
def people(tmp_path):
    rows = [
        {"participant_id": f"{n:03}", "split": "", "group": "control" if n else "patient", "T1w": f"{n}.nii", "seg": ""}
        for n in range(13)
    ]
    rows[0]["seg"] = "truth.nii"
    return write_rows(tmp_path / "all.tsv", rows)


def test_paths_and_columns_survive_a_move(people, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "uad_lightning")
    rows = read_rows(split(people, tmp_path / "elsewhere" / "split.csv", shares=[3, 1, 1, 1]))
    assert rows[0] == {
        "participant_id": "000",
        "split": "test",
        "group": "patient",
        "T1w": str(tmp_path / "0.nii"),
        "seg": str(tmp_path / "truth.nii"),
    }
    assert Counter(row["split"] for row in rows) == {"train": 6, "val": 2, "calibration": 2, "test": 3}
    assert "2 calibration participants" in caplog.text


def test_folds_are_named_after_out_and_written_all_or_none(people, tmp_path):
    (taken := tmp_path / "cv_fold-2.tsv").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        split(people, tmp_path / "cv.tsv", folds=3)
    assert set(tmp_path.iterdir()) == {people, taken}
    taken.unlink()
    assert split(people, tmp_path / "cv.tsv", folds=3) == [tmp_path / f"cv_fold-{n}.tsv" for n in (1, 2, 3)]


def test_the_input_is_never_overwritten(people):
    before = people.read_bytes()
    with pytest.raises(UserError, match="already exists"):
        split(people, people)
    assert people.read_bytes() == before


@pytest.mark.parametrize(
    "options",
    [{"folds": 1}, {"folds": 13}, {"folds": 2, "shares": [1] * 5}, {"patient_shares": [1] * 4}]
    + [{"shares": shares} for shares in ([1, 1], [0] * 4, [2, -1, 1, 1], [1, 1, 1, float("nan")])],
)
def test_bad_options(people, tmp_path, options):
    with pytest.raises(UserError, match=r"--(folds|(patient-)?shares) is"):
        split(people, tmp_path / "out.tsv", **options)
