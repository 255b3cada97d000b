from dataclasses import replace

import pytest
from phantoms import QUICK, read_rows, write_cohort, write_rows
from traps import statuses

from uad_lightning import presets, study
from uad_lightning.cli import main
from uad_lightning.experiments.study.plan import load_plan


def configs(name):
    return [(run.method, run.config) for run in load_plan(name, {"data.subjects": "t.tsv"}, trust=False).runs]


@pytest.mark.parametrize("name", presets(studies=True))
def test_each_shipped_study_loads_and_no_two_of_its_runs_are_the_same(name):
    runs = load_plan(name, {"data.subjects": "t.tsv"}, trust=False).runs
    assert len({(run.fold, replace(run.config, tracker=None).to_yaml()) for run in runs}) == len(runs) > 0


def test_studies_are_listed_apart_from_the_presets(capsys):
    assert main(["presets", "--studies"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert {"jeanzad-ablation", "vaes", "thesis-5-t1"} <= listed
    assert not any("thesis" in name for name in presets())


def test_the_ablation_and_the_vaes_are_the_papers():
    settings = [
        (c.model.settings["ocsvm_weight"], c.model.settings["expander"]) for _, c in configs("jeanzad-ablation")
    ]
    assert settings == [(0.3, 0.5), (0, 0.5), (0.3, 1), (0.3, 0)] * 3
    vaes = dict(configs("vaes-paper"))
    assert {f"vae3d/{name}" for name in vaes} == {name for name in presets() if name.startswith("vae3d/")}
    assert {(c.trainer.max_epochs, c.model.settings["learning_rate"]) for c in vaes.values()} == {(300, 1e-5)}


def test_a_protocol_reaches_every_method_and_layers_add_up():
    assert {config.data.settings["channels"] for _, config in configs("thesis-5-t1")} == {("T1w",)}
    both = dict(configs("thesis-5-representations"))["vsae-coords"]
    assert (both.model.settings["kl_weight"], both.data.settings["coordinates"]) == (1, True)


@pytest.mark.slow
def test_a_shipped_study_runs_by_name_on_folds_without_lesion_masks(tmp_path):
    rows = read_rows(write_cohort(tmp_path, channels=("T1w", "FA", "MD")))
    table = write_rows(
        tmp_path / "ppmi.tsv", [{k: row[k] for k in row if k not in ("split", "lesion")} for row in rows]
    )
    assert statuses(study("thesis-4-ppmi", tmp_path / "out", table, QUICK)) == ["finished"] * 4
    tested = [row for path in tmp_path.glob("out/runs/*/*/evaluation/scans.tsv") for row in read_rows(path)]
    controls = sorted(row["participant_id"] for row in tested if row["group"] == "control")
    assert controls == [row["participant_id"] for row in rows[:14]]
    assert (tmp_path / "out/comparison/report.html").is_file()
