"""Full disks and drafts, and what the libraries do to files."""

import resource
import shutil
import signal
import struct

import nibabel as nib
import numpy as np
import pytest
from phantoms import AFFINE, QUICK, read_rows, scan

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.io.disk import write_array
from uad_lightning.io.files import DRAFT, atomic, discard_drafts
from uad_lightning.io.images import read_volume
from uad_lightning.registration import engine
from uad_lightning.registration.sampling import Image
from uad_lightning.runs.sharing import exclusive
from uad_lightning.training.callbacks.history import History


def free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: (10**12, 10**12 - free, free))


def test_an_array_that_does_not_fit_raises(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            write_array(tmp_path / "small.npy", np.ones(100))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_bank_that_will_not_fit_is_refused_at_its_first_shard(run, tmp_path, monkeypatch):
    monkeypatch.setattr("uad_lightning.detectors.scopes.LATENT_BYTES_PER_SHARD", 1)
    local = {"data.cache_dir": tmp_path / "cache"}
    size = sum(path.stat().st_size for path in uad.fit(run, "loc", "first", local).glob("shard-*/*"))
    free_bytes(monkeypatch, size // 2)
    with pytest.raises(UserError, match=r"detector second needs about .* but only .* is free") as raised:
        uad.fit(run, "loc", "second", local)
    assert not list(run.glob("detectors/second/shard-*"))
    number, unit = str(raised.value).partition("needs about ")[2].split()[:2]
    assert float(number) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(size, rel=0.25)
    free_bytes(monkeypatch, 2 * size)
    assert (uad.fit(run, "loc", "second", local) / "manifest.json").exists()


def test_a_cache_that_will_not_fit_is_refused_before_it_is_written(run, monkeypatch):
    free_bytes(monkeypatch, 100_000)
    # Nine scans and their coverage, each of 26×32×6 voxels of four bytes.
    with pytest.raises(UserError, match=r"9 scans needs about 199\.7 kB .* only 100\.0 kB is free.*data\.cache_dir"):
        uad.fit(run, "loc")
    assert not list(run.rglob("images.npy"))


def test_only_drafts_that_no_living_command_can_own_are_swept(tmp_path):
    ours, theirs = ["", "checkpoints", "maps/default"], ["evaluation", "notes"]
    for folder in ours + theirs:
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / f"{DRAFT}0").touch()
    with exclusive(tmp_path / "evaluation"):
        with exclusive(tmp_path):
            pass
        assert sorted(path.parent.name for path in tmp_path.rglob(f"{DRAFT}*")) == theirs


def test_the_drafts_of_one_name_are_told_from_those_of_another(tmp_path):
    with atomic(tmp_path / "kept") as kept, pytest.raises(FileNotFoundError), atomic(tmp_path / "lost") as lost:
        kept.mkdir()
        lost.mkdir()
        discard_drafts(tmp_path / "lost")
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_a_run_resumes_in_a_folder_named_like_an_address_under_a_loosely_typed_time(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = QUICK | {"trainer.max_time": "0:0:90:0", "trainer.max_epochs": 1, "evaluation.after_training": "none"}
    manifest = uad.train("sae", "http_trial", table, settings) / "run.json"
    finished = manifest.read_text()
    manifest.write_text(finished.replace('"finished": true', '"finished": false'))
    uad.train("sae", "http_trial", table, settings)
    assert manifest.read_text() == finished


def test_ctrl_c_still_works_after_it_has_stopped_a_detector_fit(table, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("uad_lightning.training.callbacks.detection.fit_detectors", interrupt)
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        uad.train("sae", tmp_path, table, QUICK | {"trainer.max_steps": 1})
    assert signal.getsignal(signal.SIGINT) == before


def test_a_history_that_a_spreadsheet_saved_goes_on_and_a_damaged_one_is_named(tmp_path):
    (path := tmp_path / "metrics.csv").write_text("\ufeffstep;loss\r\n5;0.5\r\n10;0.25\r\n", encoding="utf-8")
    history = History(path)
    history.log_metrics({"loss": 0.2}, step=9)
    history.write()
    assert read_rows(path) == [{"step": "5", "loss": "0.5"}, {"step": "10", "loss": "0.2"}]
    path.write_text("step,loss\nmean,0.3\n")
    with pytest.raises(UserError, match=r"metrics\.csv is no longer as training wrote it"):
        History(path).log_metrics({"loss": 0.2}, step=10)


def with_header(path, *edits):
    image = nib.Nifti1Image(scan(0), AFFINE)
    image.set_qform(AFFINE, 1)
    content = bytearray(image.to_bytes())
    for form, offset, value in edits:
        struct.pack_into(form, content, offset, value)
    path.write_bytes(content)
    return path


def test_voxels_at_offset_zero_begin_after_the_header(tmp_path):
    found = read_volume(with_header(tmp_path / "scan.nii", ("f", 108, 0)))
    np.testing.assert_array_equal(found.data, scan(0)[::-1].T)


@pytest.mark.parametrize("size", [0, -2])
def test_a_qform_without_a_voxel_size_is_refused(size, tmp_path):
    assert read_volume(with_header(tmp_path / "sform.nii", ("f", 80, size))).grid.voxel_size.tolist() == [3, 2.5, 2]
    with pytest.raises(UserError, match="voxel sizes"):
        read_volume(with_header(tmp_path / "qform.nii", ("f", 80, size), ("h", 254, 0)))


def test_a_failed_bias_correction_does_not_erase_the_scan(monkeypatch):
    monkeypatch.setattr("SimpleITK.N4BiasFieldCorrectionImageFilter.Execute", lambda *arguments: None)
    image = Image(scan(0), Grid(scan(0).shape, np.diag([6.0, 6, 6, 1])))
    with pytest.raises(UserError, match="N4 could not"):
        engine.bias_field(image, image.data > 0)
