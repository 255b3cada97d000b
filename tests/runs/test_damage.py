"""A run whose files have changed is refused, with a remedy that does not accept the change."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from phantoms import QUICK, save, scan

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.config import migrations
from uad_lightning.io.checksums import checksums, verify_files
from uad_lightning.runs.folder import Run

RELEASED = Path(__file__).parents[1] / "stored/format-1/recommended/run"


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def predict(run):
    save(path := run.parent / "new.nii.gz", scan(99, patient=True))
    return uad.predict(run, path, out=run.parent / "out")


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def flip_a_weight(checkpoint):
    with zipfile.ZipFile(checkpoint) as archive:
        largest = max((one for one in archive.infolist() if "/data/" in one.filename), key=lambda one: one.file_size)
    flip(checkpoint, largest.header_offset + largest.file_size // 2 + 64)


def edit_config(run, section, **values):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config[section] |= values
    (run / "config.yaml").write_text(yaml.safe_dump(config))


def test_one_changed_bit_in_any_array_or_reference_is_noticed_before_anything_is_written(run):
    paths = [*run.glob("detectors/*/shard-*/*"), *run.glob("reference/*")]
    assert len(paths) > 10
    for path in paths:
        flip(path, -3)
        with pytest.raises(UserError, match=f"{path.name} is damaged"):
            predict(run)
        flip(path, -3)
    assert not (run.parent / "out").exists()


@given(st.binary(min_size=1, max_size=300), st.data())
def test_a_checksum_notices_any_changed_bit(tmp_path_factory, content, data):
    folder = tmp_path_factory.mktemp("bits")
    (folder / "file").write_bytes(content)
    verify_files(folder, expected := checksums(folder, "*"))
    flip(folder / "file", data.draw(st.integers(0, len(content) - 1)))
    with pytest.raises(UserError, match="damaged"):
        verify_files(folder, expected)


@pytest.mark.parametrize("name", ["run.json", "detectors/default/manifest.json"])
def test_a_changed_number_in_a_manifest_is_noticed(run, name):
    manifest = json.loads((run / name).read_text())
    numbers = manifest["grid"]["affine"][0] if name == "run.json" else manifest["calibration"]["scale"]
    numbers[0] += 1
    (run / name).write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="does not agree with its checksum"):
        predict(run)


@pytest.mark.parametrize("which", ["run", "released"])
def test_damaged_weights_are_to_be_restored_and_are_not_fitted_on(which, request):
    run = request.getfixturevalue(which)
    flip_a_weight(run / "checkpoints/best.ckpt")
    shutil.rmtree(run / "detectors/default")
    for command in (predict, lambda run: uad.fit(run, "default")):
        with pytest.raises(UserError, match=r"best\.ckpt is damaged.*Restore it from a copy\.$"):
            command(run)


def test_other_weights_are_not_fitted_on(run, table, tmp_path):
    other = uad.train("jeanzad", tmp_path / "other", table, QUICK | {"trainer.max_steps": 1})
    shutil.copy(other / "checkpoints/best.ckpt", run / "checkpoints")
    shutil.rmtree(run / "detectors/default")
    with pytest.raises(UserError, match=r"best\.ckpt has changed"):
        uad.fit(run, "default")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("detectors/default/shard-0000/mean.npy", b"'shape': (", b"'shape': \0"),
        ("detectors/default/shard-0000/mean.npy", b"'descr'", b"'desc\0'"),
        ("detectors/default/shard-0000/mean.npy", b"NUMPY", b"NUMPZ"),
        *(("detectors/default/manifest.json", key, b"x") for key in (b"shards", b"statistics", b"method", b"format")),
        *(("run.json", key, b"x") for key in (b"channels", b"affine", b"used_files", b"finished")),
    ],
)
def test_a_damaged_header_or_key_without_a_checksum_gets_a_message(released, name, old, new):
    (released / name).write_bytes((released / name).read_bytes().replace(old, new))
    with pytest.raises(UserError, match="is damaged"):
        predict(released)


@pytest.mark.parametrize("which", ["run", "released"])
def test_an_edit_to_the_post_processing_is_refused(which, request):
    edit_config(run := request.getfixturevalue(which), "postprocess", smoothing_mm=3.5)
    with pytest.raises(UserError, match=r"smoothing_mm is 3\.5, but the detector default was fitted with [04]"):
        predict(run)


def test_the_remedy_for_an_edit_works(run):
    fitted = uad.fit(run, "default", "smooth", {"postprocess.smoothing_mm": 3.5})
    assert json.loads((fitted / "manifest.json").read_text())["method"]["postprocess"]["smoothing_mm"] == 3.5


def test_an_edit_to_the_model_is_refused_and_one_to_the_rate_counts(run):
    edit_config(run, "evaluation", false_alarm_rate=0.2)
    assert predict(run).rows[0]["false_alarm_rate"] == 0.2
    edit_config(run, "model", nu=0.5)
    with pytest.raises(UserError, match=r"model\.nu is 0\.5, but the run was trained with 0\.03"):
        predict(run)


def test_the_train_command_of_an_earlier_format_goes_on_with_its_old_values(run, table, monkeypatch):
    monkeypatch.setitem(migrations.ADDED_SETTINGS, 2, {"postprocess": {"merge_mm": 7.0}})
    manifest, config = json.loads((run / "run.json").read_text()), yaml.safe_load((run / "config.yaml").read_text())
    del manifest["checksum"], config["postprocess"]["merge_mm"]
    (run / "run.json").write_text(json.dumps(manifest | {"format": 1, "finished": False}))
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    for name in ("detectors", "validation"):
        shutil.rmtree(run / name)
    uad.train("jeanzad", run, table, QUICK)
    assert Run.open(run).config.postprocess.merge_mm == 7
    assert json.loads((run / "detectors/default/manifest.json").read_text())["method"]["postprocess"]["merge_mm"] == 7
