"""Each long command meets each mishap at seeded moments, and its repeat must leave what an undisturbed one does."""

import re
import shutil
import signal
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from mishaps import Command, FullDisk, Kill, Mishap, Pause, PowerCut, ShortWrites, contents, needs_fork, succeed
from phantoms import QUICK, flags, read_rows, write_cohort, write_rows

import uad_lightning as uad

pytestmark = needs_fork

TINY = QUICK | {"data.steps_per_epoch": 3, "trainer.log_every_n_steps": 2, "trainer.enable_progress_bar": False}
MISHAPS = (Kill, PowerCut, FullDisk, ShortWrites)
CHANGING = re.compile(r"(.*/)?(run\.json|results\.json|plan\.json|metrics\.csv|.*\.ckpt|measures.*)")
"""Files that a command writes several times, or deletes when it is done."""
PRECIOUS = re.compile(r".*(shard-\d+/.*|manifest\.json|done\.json|reports/.*\.json)")
"""Files that mark long work as finished, and are never written again."""


@dataclass
class Case:
    """A command that writes to `out`, which begins as a copy of `before`. An undisturbed one leaves `after`."""

    words: list
    out: Path
    before: Path | None = None

    def __post_init__(self):
        self.reset()
        self.notes = succeed(self.words, Mishap(self.out)).notes
        self.after = contents(self.out)

    def reset(self):
        shutil.rmtree(self.out, ignore_errors=True)
        if self.before:
            shutil.copytree(self.before, self.out)

    def survives(self, *blows):
        """Strike the command with each (kind of mishap, moment) in turn, then repeat it undisturbed."""
        self.reset()
        kept = {}
        for kind, moment in blows:
            ended = Command(self.words, kind(self.out, moment)).end()
            # Where nothing more needs room, or a repeat has fewer operations, the command just finishes.
            spared = ended.status == 0 and (kind.status == 2 or len(blows) > 1)
            assert spared or (ended.status == kind.status and kind.message in ended.output), ended.output
            assert "Traceback" not in ended.output, ended.output
            left = contents(self.out)
            if kind is not PowerCut:
                whole = [name for name in left if not re.search(r"(^|/)\.[cp]", name) and not CHANGING.fullmatch(name)]
                assert [name for name in whole if left[name] != self.after[name]] == []
                kept = {name: self._stamp(name) for name in whole if PRECIOUS.fullmatch(name)} | kept
        ended = succeed(self.words)
        found = contents(self.out)
        differing = [name for name in found | self.after if found.get(name, 0) != self.after.get(name, 0)]
        assert list(differing) == []
        assert kept == {name: self._stamp(name) for name in kept}
        if "train" in self.words and "checkpoints/last.ckpt" in left and "already finished" not in ended.output:
            assert f"Resuming from step {left['checkpoints/last.ckpt'][0]}." in ended.output

    def moments(self, count, seed):
        return np.random.default_rng(seed).permutation(len(self.notes))[:count].tolist()

    def _stamp(self, name):
        return (self.out / name).stat().st_mtime_ns


@pytest.fixture(scope="module")
def cases(tmp_path_factory, trained):
    """Makes the case of a command once. `trained` has warmed this process, so its forks compile nothing."""
    root, made = tmp_path_factory.mktemp("faults"), {}
    table = write_cohort(root / "cohort", splits=["train"] * 5 + ["val"] + ["calibration"] * 2)
    scans = [table.parent / row["T1w"] for row in read_rows(table)[-2:]]

    def run():
        return uad.train("sae", root / "run", table, TINY | {"evaluation.after_training": "none"})

    def simulated(modality, controls):
        rows = read_rows(made := uad.simulate_cohort(root / modality, modality, controls, 0, voxel_size=8))
        return write_rows(made.with_name("tests.tsv"), [row | {"split": "test"} for row in rows])

    def preprocess():
        return ["preprocess", simulated("t1", 2), "--voxel-size", 8, "--jobs", 1]

    commands = {
        "train": lambda: ["train", "--config", "sae", "--data.subjects", table, *flags(TINY)],
        "fit": lambda: ["fit", root / "out-fit", "--detector", "gaussian-loc"],
        "evaluate": lambda: ["evaluate", run()],
        "evaluate-refit": lambda: ["evaluate", other_weights(run(), root / "unfinished")],
        "predict": lambda: ["predict", run(), *scans],
        "resample": lambda: ["resample", table, "--voxel-size", 4],
        "cohort": lambda: "simulate cohort --modality t1 --controls 2 --patients 1 --voxel-size 8".split(),  # noqa: SIM905
        "hypometabolism": lambda: ["simulate", "hypometabolism", simulated("pet", 2)],
        "preprocess": preprocess,
    }

    def case(name):
        if name not in made:
            out, words = root / f"out-{name}", commands[name]()
            made[name] = Case(words, out, run()) if name == "fit" else Case([*words, "--out", out], out)
        return made[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uad_lightning.detectors.scopes.LATENT_BYTES_PER_SHARD", 400_000)
        patch.setattr("uad_lightning.runs.starting.uuid", type("Fixed", (), {"uuid4": lambda: uuid.UUID(int=1)}))
        yield case


def other_weights(run, copy):
    """The checkpoint of an unfinished run, whose detectors `evaluate` must fit."""
    manifest = shutil.copytree(run, copy) / "run.json"
    manifest.write_text(manifest.read_text().replace('"finished": true', '"finished": false'))
    return copy / "checkpoints/last.ckpt"


def seed_of(*names):
    return zlib.crc32(repr(names).encode())


@pytest.mark.parametrize("kind", MISHAPS)
@pytest.mark.parametrize("name", ["train", "fit", "evaluate", "predict", "resample", "cohort"])
def test_a_repeat_completes_the_work(name, kind, cases):
    case = cases(name)
    case.survives((kind, *case.moments(1, seed_of(name, kind.__name__))))


@pytest.mark.parametrize(
    ("name", "kind", "note"),
    [
        ("train", Kill, "os.rename /checkpoints/last.ckpt"),
        ("train", ShortWrites, "open /checkpoints/"),
        ("train", PowerCut, "os.rename /validation/report.html"),
        ("fit", ShortWrites, "open /detectors/gaussian-loc/.partial-.*/.*npy"),
        ("fit", Kill, "os.rename /detectors/gaussian-loc/measures/1.json"),
        ("fit", Kill, "os.remove /detectors/gaussian-loc/plan.json"),
        ("fit", Kill, "os.rmdir /.(cache|partial-.*)/[0-9a-f]{32}"),
        ("evaluate", PowerCut, "os.rename /metrics.tsv"),
        ("preprocess", Kill, "os.rename /scans/.*002/done.json"),
    ],
)
def test_the_delicate_moments(name, kind, note, cases):
    case = cases(name)
    case.survives((kind, next(index for index, found in enumerate(case.notes) if re.match(note, found))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MISHAPS)
@pytest.mark.parametrize(
    ("name", "count"),
    [
        *(("train", 10), ("fit", 8), ("evaluate", 6), ("evaluate-refit", 3), ("predict", 3)),
        *(("resample", 2), ("cohort", 2), ("hypometabolism", 1), ("preprocess", 1)),
    ],
)
def test_many_moments(name, count, kind, cases):
    case = cases(name)
    for moment in case.moments(count, seed_of(name, kind.__name__, "slow")):
        case.survives((kind, moment))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_run_that_is_struck_again_and_again_still_ends_the_same(seed, cases):
    rng = np.random.default_rng(seed)
    cases("train").survives(*((rng.choice([Kill, FullDisk]), int(rng.integers(10, 30))) for _ in range(6)))


@pytest.mark.parametrize("name", ["train", "fit", "evaluate", "predict"])
def test_a_second_command_is_refused_and_changes_nothing(name, cases):
    case = cases(name)
    case.reset()
    first = Command(case.words, Pause(case.out, len(case.notes) // 2)).paused()
    try:
        second = Command(case.words, Mishap(case.out)).end()
    finally:
        first.signal(signal.SIGCONT)
    assert (second.status, second.notes) == (2, [])
    assert "Another command is writing" in second.output
    assert first.end().status == 0
    assert contents(case.out) == case.after


def test_a_second_simulation_waits_for_the_first(cases):
    case = cases("cohort")
    case.reset()
    first = Command(case.words, Pause(case.out, len(case.notes) // 2)).paused()
    second = Command(case.words)
    try:
        assert "Waiting for it" in second.stream.readline()
    finally:
        first.signal(signal.SIGCONT)
    assert first.end().status == second.end().status == 0
    assert contents(case.out) == case.after
