import subprocess
import sys

import pytest
from phantoms import read_rows

from uad_lightning.core.errors import UserError
from uad_lightning.workflows.index import index


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans" / "001_T1w.nii").touch()
    (tmp_path / "scans" / "loop").symlink_to(tmp_path / "scans")
    return tmp_path / "scans"


def test_it_can_be_repeated_but_overwrites_nothing_else(folder):
    out = folder / "subjects.csv"
    assert index(folder, out) == index(folder, out) == out
    with pytest.raises(UserError, match="already exists"):
        index(folder, out, group="control")
    assert read_rows(out) == [{"participant_id": "001", "T1w": "001_T1w.nii"}]
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "bid"}, "Did you mean bids"),
        ({"layout": "caps"}, "no usable scan in the caps layout"),
        ({"channels": ["FLAIR"]}, "no FLAIR scans.*T1w"),
        ({"channels": ["seg"]}, "cannot be a channel"),
        ({"channels": ["T1w", "T1w"]}, "twice"),
        ({"group": "sick"}, "control or patient"),
        ({"space": "MNI"}, "no scans in the space MNI"),
        ({"table": "absent.tsv"}, "cannot be read"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(UserError, match=message):
        index(folder, folder / "subjects.tsv", **options)
    assert not (folder / "subjects.tsv").exists()


def test_bad_places(folder):
    with pytest.raises(UserError, match="not a folder"):
        index(folder / "absent", folder / "subjects.tsv")
    with pytest.raises(UserError, match="cannot be a table"):
        index(folder, folder)
    with pytest.raises(UserError, match="cannot be written"):
        index(folder, folder / "001_T1w.nii" / "subjects.tsv")


def test_the_table_commands_do_not_import_torch():
    modules = ", ".join(f"uad_lightning.workflows.{name}" for name in ("index", "split", "check"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
