import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from phantoms import QUICK, assert_same_maps, command, flags, read_rows, uad, wandb_records

from uad_lightning.cli import main

ROOT = Path(__file__).parents[2]

# A detector that notes which process scored which scan, and lets no process finish before both have begun.
WITNESS = """
import os, time
from pathlib import Path
from uad_lightning.detectors import PerVoxel, scopes

scopes.LATENT_BYTES_PER_SHARD = 1

def note(kind, what):
    log = Path(os.environ["WITNESS"]) / kind
    with log.open("a") as file:
        file.write(f"{os.getpid()} {what}\\n")
    while len({line.split()[0] for line in log.read_text().splitlines()}) < 2:
        time.sleep(0.05)

class Witness(PerVoxel):
    def _fit(self, model, controls, slab):
        note("shards", slab.corner[0])
        return super()._fit(model, controls, slab)

    def score(self, view, shards):
        note("scans", view.scan.name)
        return super().score(view, shards)
"""


def test_two_processes_share_training_fitting_and_scoring(table, tmp_path):
    def work_done(kind):
        lines = [line.split() for line in (tmp_path / kind).read_text().splitlines()]
        (tmp_path / kind).unlink()
        assert len({process for process, _ in lines}) == 2
        return Counter(what for _, what in lines)

    (tmp_path / "witness.py").write_text(WITNESS)
    env, run = os.environ | {"PYTHONPATH": str(tmp_path), "WITNESS": str(tmp_path)}, tmp_path / "run"
    two = ["--trainer.accelerator", "cpu", "--trainer.devices", "2", "--trust"]
    settings = QUICK | {
        "data.subjects": table,
        "tracker.mode": "offline",
        "evaluation.after_training": "test",
        "detectors.seen.class_path": "witness.Witness",
        "detectors.seen.estimator.class_path": "uad_lightning.detectors.OneClassSVM",
    }
    script = [sys.executable, ROOT / "train.py", "--config", "jeanzad", "--out", run, *two, *flags(settings)]
    subprocess.run(script, env=env, check=True, timeout=300)
    scans = {f"secret{index:03d}": 1 for index in range(12, 16)}
    assert work_done("shards") == dict.fromkeys("012345", 1)
    assert work_done("scans") == scans | dict.fromkeys(
        ["secret009", "secret010", "secret011"], 1
    )  # The val controls set the colour scale.
    assert Counter(row["participant_id"] for row in read_rows(run / "evaluation/metrics.tsv")) == dict.fromkeys(
        scans, 3
    )
    (records,) = wandb_records(run)
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [row["step"] for row in rows if "train/svm/rho" in row] == [5, 10, 15, 20]
    assert [row["evaluation/default/auroc"] > 0.9 for row in rows if "evaluation/default/auroc" in row] == [True]

    script = [sys.executable, ROOT / "evaluate.py", run, "--out", tmp_path / "fresh", *two]
    subprocess.run(script, env=env, check=True, timeout=300)
    assert work_done("scans") == scans
    assert_same_maps(tmp_path / "fresh", run / "evaluation")


def heed_interrupts():
    """A shell starts background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_command_does_not_claim_success(stop, table, tmp_path):
    settings = flags(QUICK | {"data.subjects": table, "trainer.max_epochs": 10_000})
    with subprocess.Popen(
        command("train", "--config", "sae", "--out", tmp_path, *settings), preexec_fn=heed_interrupts
    ) as process:
        while process.poll() is None and not (tmp_path / "checkpoints/last.ckpt").exists():
            time.sleep(0.05)
        process.send_signal(stop)
    assert process.returncode == 128 + stop


def test_a_script_can_go_on_after_training_on_two_processes(table, tmp_path):
    settings = QUICK | {"trainer.accelerator": "cpu", "trainer.devices": 2}
    (tmp_path / "script.py").write_text(
        f"import os, uad_lightning as uad\nrun = uad.train('sae', 'run', {str(table)!r}, {settings})\n"
        "uad.fit(run, 'ps')\nos.write(1, f\"{os.environ['LOCAL_RANK']} {len(uad.evaluate(run).rows)}\\n\".encode())"
    )
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True, timeout=300)
    assert {"0 12", "1 12"} <= set(output.splitlines())


def test_divergence_that_leaves_the_loss_finite_is_named(table, tmp_path, capsys):
    settings = QUICK | {"data.subjects": table, "model.learning_rate": 1e30}
    assert main(["train", "--config", "jeanzad", "--out", str(tmp_path), *flags(settings)]) == 2
    assert "NaN or infinite" in capsys.readouterr().err


def test_divergence_on_two_processes_is_one_message(table, tmp_path):
    settings = QUICK | {"data.subjects": table, "trainer.devices": 2, "model.learning_rate": 1e30}
    result = uad("train", "--config", "jeanzad-15", "--out", tmp_path, "--trainer.accelerator=cpu", *flags(settings))
    assert (result.returncode, result.stderr.count("NaN or infinite")) == (2, 1)
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["presets"]])
def test_quick_commands_do_not_import_torch(words):
    result = uad(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert " torch" not in result.stderr


def test_presets_are_listed_name_first(capsys):
    assert main(["presets"]) == 0
    assert {"jeanzad", "sae"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --config jeanzad --out x", "--data.subjects"),
        ("train --config jeanzad --out x --data.subjects", "needs a value"),
        ("train --config jeanzad --out x --data.subjects none.tsv", "none.tsv"),
        ("train --config jeanzd --out x", "Did you mean jeanzad"),
        ("train --config sae --out x --data.subjects t.tsv --modle.nu=1", "Did you mean model"),
        ("train --config sae --out x --epochs 3", "--epochs"),
        ("evaluate nowhere", "nowhere does not exist"),
        ("demo --out x --trainer.devices 2", "has no flag --trainer.devices"),
        ("simulate cohort --modality t1 --out x --voxel-size 0.01", "from 1 to 8 mm"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_simulated_cohort_trains_and_is_not_overwritten(tmp_path, capsys):
    simulate = f"simulate cohort --modality t1 flair --out {tmp_path} --controls 30 --patients 3 --voxel-size 4".split()
    assert main(simulate) == 0
    assert main([*simulate, "--seed", "1"]) == 2
    train = ["train", "--config", "sae", "--out", str(tmp_path / "run"), f"--data.subjects={tmp_path}/subjects.tsv"]
    assert main([*train, *flags(QUICK)]) == main([*train, *flags(QUICK)]) == main(["evaluate", f"{tmp_path}/run"]) == 0
    assert "is already finished" in capsys.readouterr().err
    rows = [row for row in read_rows(tmp_path / "run/evaluation/metrics.tsv") if row["group"] == "patient"]
    assert sum(float(row["auroc"]) for row in rows if row["detector"] == "default") / 3 > 0.7
