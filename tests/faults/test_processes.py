"""One of a command's several processes dies."""

import os
import signal
import sys
from pathlib import Path

import pytest
from mishaps import Command, Pause, contents, needs_fork, succeed
from phantoms import QUICK, command, flags, read_rows
from traps import wait_until

import uad_lightning as uad

pytestmark = [needs_fork, pytest.mark.usefixtures("trained")]

TWO = ["--trainer.devices", 2]


def as_uad():
    """Lightning starts the other rank by repeating the main script."""
    sys.modules["__main__"].__spec__, (sys.argv[0],) = None, command()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


def others(started):
    """The live processes that a command started."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = path.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if state != "Z" and int(group) == started.pid != int(path.parent.name):
            found.append(int(path.parent.name))
    return found


DRAWN = {"evaluation.keep_images": True}
"""Each epoch's picture is a moment to pause at."""


def training(table, out):
    return ["train", "--config", "sae", "--data.subjects", table, "--out", out, *flags(QUICK | DRAWN)]


def in_second_epoch(table, out):
    return Command([*training(table, out), *TWO], Pause(out, lambda note: "-0001.png" in note), as_uad).paused()


def kill_second_rank(table, out):
    first = in_second_epoch(table, out)
    (second,) = others(first)
    os.kill(second, signal.SIGKILL)
    first.signal(signal.SIGCONT)
    ended = first.end()
    assert "Traceback" not in ended.output
    # Whichever comes first: a collective fails, or Lightning's watcher kills rank zero.
    assert (ended.status, True) in [
        (1, "Another of this command's processes has ended" in ended.output),
        (-signal.SIGKILL, "terminated with code -9" in ended.output),
    ], ended.output


def test_a_killed_second_rank_is_named_and_the_run_goes_on_from_its_checkpoint(table, tmp_path):
    kill_second_rank(table, tmp_path)
    assert "Resuming from step 10." in succeed(training(table, tmp_path)).output
    assert [row["step"] for row in read_rows(tmp_path / "metrics.csv")] == ["5", "10", "15", "20"]
    assert not list(tmp_path.rglob(".[cp]*"))


def test_the_second_rank_does_not_outlive_the_first(table, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAP", str(tmp_path))
    (tmp_path / "hold").touch()
    words = [*training(table, tmp_path / "run"), "--detectors.trap.class_path", "traps.Trap", "--trust"]
    first = Command([*words, *TWO], prepare=as_uad)
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        first.signal(signal.SIGKILL)
        wait_until(lambda: not others(first), seconds=30)
    finally:
        (tmp_path / "hold").unlink()
    assert "Traceback" not in first.end().output
    assert "Resuming from step 20." in succeed(words).output


@pytest.mark.slow
def test_two_ranks_that_resume_end_as_two_that_were_never_stopped(table, tmp_path):
    kill_second_rank(table, tmp_path / "stopped")
    for name in ("stopped", "whole"):
        assert Command([*training(table, tmp_path / name), *TWO], prepare=as_uad).end().status == 0
    stopped, whole = contents(tmp_path / "stopped"), contents(tmp_path / "whole")
    # These two hold the run's id.
    assert {name for name in stopped | whole if stopped[name] != whole[name]} == {"run.json", "validation/results.json"}


@pytest.mark.slow
def test_sigterm_to_the_first_rank_ends_both(table, tmp_path):
    first = in_second_epoch(table, tmp_path)
    first.signal(signal.SIGTERM)
    first.signal(signal.SIGCONT)
    ended = first.end()
    assert ended.status == -signal.SIGTERM
    assert "Traceback" not in ended.output


@pytest.mark.slow
def test_wandb_does_not_outlive_a_killed_run_or_block_its_repeat(table, tmp_path):
    words = [*training(table, tmp_path), "--tracker.mode", "offline"]
    first = Command(words, Pause(tmp_path, lambda note: "-0001.png" in note)).paused()
    first.signal(signal.SIGKILL)
    assert first.end().status == -signal.SIGKILL
    assert "wandb failed" not in succeed(words).output
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["command", "worker"])
def test_preprocessing_ends_as_a_whole_and_its_repeat_completes_it(victim, tmp_path):
    table, out = uad.simulate_cohort(tmp_path / "raw", controls=4, patients=0, voxel_size=8), tmp_path / "out"
    words = ["preprocess", table, "--out", out, "--voxel-size", 8, "--jobs"]
    started = Command([*words, 2])
    wait_until(lambda: len(list(out.glob("scans/*/done.json"))) == 2)
    workers = [one for one in others(started) if b"popen_loky" in Path(f"/proc/{one}/cmdline").read_bytes()]
    os.kill(started.pid if victim == "command" else workers[0], signal.SIGKILL)
    wait_until(lambda: not set(workers) & set(others(started)), seconds=60)
    ended, done = started.end(), {path: path.stat().st_mtime_ns for path in out.glob("scans/*/done.json")}
    assert victim == "command" or (ended.status, "A worker was killed" in ended.output) == (2, True)
    assert len(done) < 4
    succeed([*words, 1])
    assert len(read_rows(out / "subjects.tsv")) == 4
    assert done == {path: path.stat().st_mtime_ns for path in done}
