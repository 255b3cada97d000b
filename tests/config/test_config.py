import sys
from pathlib import Path

import manual
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning import UserError, presets
from uad_lightning.config.run import load_config
from uad_lightning.config.schema import dump

TABLE = {"data.subjects": "subjects.tsv"}


def from_text(folder, text, overrides=TABLE, **options):
    (folder / "mine.yaml").write_bytes(text.encode())
    return load_config(folder / "mine.yaml", overrides, **options)


@pytest.mark.parametrize("name", presets())
def test_a_stored_config_reads_back_the_same(name, tmp_path):
    config = load_config(name, TABLE | {"trainer.max_time": "10:00:00:00", "tracker.project": "001"})
    assert dump(from_text(tmp_path, config.to_yaml(), {})) == dump(config)


def test_flags_beat_the_file_which_beats_what_it_extends(tmp_path):
    text = "\ufeffextends: sae\r\nseed: 3\r\nmodel:\r\n  init_args:\r\n    learning_rate: 1e-4\r\ntrainer:\r\n"
    config = from_text(tmp_path, text, TABLE | {"seed": "4", "detectors.default.estimator.nu": "0.5"})
    assert (config.seed, config.model.settings["learning_rate"], config.data.settings["group_size"]) == (4, 1e-4, 2)
    assert config.detectors["default"].build().estimator.nu == 0.5


def test_paths_are_relative_to_the_file_and_flags_to_the_working_folder(tmp_path):
    text = "extends: sae\ndata.subjects: a.tsv"
    assert from_text(tmp_path, text, {}).data.settings["subjects"] == tmp_path / "a.tsv"
    assert from_text(tmp_path, text).data.settings["subjects"] == Path.cwd() / "subjects.tsv"


@pytest.mark.parametrize("typed", ["T1w,FLAIR", "[T1w, FLAIR]", '["T1w","FLAIR"]', ["T1w", "FLAIR"]])
def test_lists_as_people_type_them(typed):
    assert load_config("sae", TABLE | {"data.channels": typed}).data.settings["channels"] == ("T1w", "FLAIR")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trainer.max_epoch": "3"}, "no setting trainer.max_epoch. Did you mean max_epochs"),
        ({"detectors.default.estimator.mu": "1"}, "no setting detectors.default.estimator.mu"),
        ({"model.learning_rate": "0,1"}, "model.learning_rate is '0,1', but it should be a valid number"),
        ({"model.expander": "2"}, "model.expander is '2', but it should be less than or equal to 1"),
        ({"trainer.max_time": "5:00"}, "DAYS:HOURS:MINUTES:SECONDS"),
        ({"model.class_path": "uad_lightning.models.JeanZad"}, "Did you mean uad_lightning.models.JeanZAD"),
        ({"detectors.default": "null"}, "detectors.default is missing"),
        ({"detectors.blind": "loc"}, "name of a trivial baseline"),
        ({"trainer.devices": "0,0"}, "trainer.devices is '0,0'"),
        ({"trainer.limit_val_batches": "1.5"}, "valid integer"),
        ({"detectors.a/b": "ps"}, "becomes a folder name"),
        ({"detectors.other": "lok"}, "neither a preset nor a file. Did you mean loc"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("jeanzad", TABLE | overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: sae\nseed: 1\nseed: 2", "'seed' is set twice"),
        ("extends: sae\ndata:\n\tbatch_size: 2", "not valid YAML"),
        ("extends: mine.yaml", "extends itself"),
        ("- a list", "name: value"),
        ("seed: 1", "model is missing"),
    ],
)
def test_a_bad_file_is_explained(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        from_text(tmp_path, text)


def test_a_foreign_class_is_imported_only_with_trust(tmp_path, monkeypatch):
    (tmp_path / "lab_models.py").write_text("from uad_lightning.models import JeanZAD\nclass Mine(JeanZAD): pass")
    monkeypatch.syspath_prepend(tmp_path)
    overrides = TABLE | {"model.class_path": "lab_models.Mine"}
    with pytest.raises(UserError, match="--trust"):
        load_config("jeanzad", overrides)
    assert "lab_models" not in sys.modules
    assert load_config("jeanzad", overrides, trust=True).model.kind.__name__ == "Mine"


NAMES = st.sampled_from(
    ["model", "data", "detectors", "default", "trainer", "class_path", "devices", "channels", "seed"]
)
VALUES = st.recursive(st.text("01a[],.-", max_size=4), lambda v: st.lists(v) | st.dictionaries(NAMES, v), max_leaves=4)


@given(st.dictionaries(st.lists(NAMES, min_size=1, max_size=3).map(".".join), VALUES, max_size=2))
def test_any_override_gives_a_config_or_a_message(overrides):
    try:
        config = load_config("sae", TABLE | overrides)
    except UserError as error:
        assert str(error)
    else:
        assert "blind" in config.detectors


def test_the_manuals_example_works(tmp_path):
    config = from_text(tmp_path, *manual.code("reference/runs.md", "yaml"), {})
    assert (config.detectors["default"].build().estimator.nu, config.detectors["ps"].build().samples) == (0.1, 500)


def test_a_detector_file_lies_beside_the_config(tmp_path):
    (tmp_path / "few.yaml").write_text("extends: ps\nsamples: 9")
    assert from_text(tmp_path, "extends: sae\ndetectors:\n  few: few.yaml").detectors["few"].build().samples == 9


@pytest.mark.parametrize(("typed", "batches"), [("1", 1), ("0.5", 0.5), ("1.0", None), (1.0, None), ("null", None)])
def test_batch_limits_mean_what_they_do_in_lightning(typed, batches):
    assert load_config("sae", TABLE | {"trainer.limit_train_batches": typed}).trainer.limit_train_batches == batches
