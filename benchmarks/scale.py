"""Whole commands on simulated cohorts: wall time, peak memory apart from mapped files, and disk."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.processes import UAD, Usage, bytes_in, measure
from uad_lightning.cohort.table import read_table, write_table
from uad_lightning.processes.threads import thread_count

TIMED_EVALUATE = (
    "import sys, time; from uad_lightning import evaluate; start = time.perf_counter(); "
    "evaluate(*sys.argv[1:]); print(time.perf_counter() - start)"
)
HELD_OUT = ("val", "val", "val", "calibration")
SETTINGS = ("--evaluation.after_training", "none", "--evaluation.false_alarm_rate", 0.5)
"""At this rate one calibration control gives a threshold, so that clusters are found and described too."""
FEW_STEPS = ("--trainer.max_steps", 4)
PATCH_STEPS = ("--trainer.max_steps", 100, "--data.validation_steps", 10)
CROP_STEPS = (*FEW_STEPS, "--data.validation_steps", 1)
FAMILIES = {
    "patch": ("jeanzad-15", *PATCH_STEPS),
    "slice": ("slice-ae", *FEW_STEPS, "--trainer.limit_val_batches", 1),
    "VAE": ("vae3d/vae", "--trainer.max_steps", 1),
    "backbone": ("resnet-ocsvm", "--model.pretrained", "false"),
    "baseline": ("zscore",),
    "U-Net": ("recommended", *CROP_STEPS),
}
COLUMNS = ("job", "seconds", "peak memory (GB)", "written (GB)")


@dataclass(frozen=True)
class Cohort:
    """The most training controls and patients that a job may ask for."""

    voxel_size: int
    modalities: tuple[str, ...]
    controls: int
    patients: int

    def simulate(self, scratch: Path) -> Path:
        """Its table. A cohort that is already in `scratch` is reused."""
        folder = scratch / f"{self.voxel_size}mm"
        if not (folder / "subjects.tsv").exists():
            people = ("--controls", self.controls + len(HELD_OUT), "--patients", self.patients)
            scans = ("--voxel-size", self.voxel_size, "--modality", *self.modalities)
            measure(*UAD, "simulate", "cohort", "--out", folder, *people, *scans)
        return folder / "subjects.tsv"


FINE, MEDIUM, COARSE = Cohort(1, ("t1", "flair"), 60, 60), Cohort(2, ("t1",), 20, 6), Cohort(4, ("t1",), 600, 600)


@dataclass(frozen=True)
class Bench:
    """Runs commands on the cohorts in `scratch`, writing to `work`."""

    scratch: Path
    work: Path

    def table(self, cohort: Cohort, controls: int = 0, patients: int = 0) -> Path:
        """So many training controls, with the held-out ones, and so many test patients."""
        records = read_table(cohort.simulate(self.scratch))
        splits = {"control": [*HELD_OUT, *["train"] * controls] if controls else [], "patient": ["test"] * patients}
        rows = [
            replace(record, split=split)
            for group, names in splits.items()
            for record, split in zip((one for one in records if one.group == group), names, strict=False)
        ]
        path = self.work / f"{cohort.voxel_size}mm-{controls}-{patients}.tsv"
        write_table(path, rows)
        return path

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.work))

    def train(self, family: str, cohort: Cohort, controls: int) -> tuple[Usage, Path]:
        run, table = self.folder(), self.table(cohort, controls)
        arguments = ("--config", *FAMILIES[family], *SETTINGS, "--data.subjects", table, "--out", run)
        return measure(*UAD, "train", *arguments), run

    def score(self, command: str, run: Path, cohort: Cohort, patients: int) -> tuple[Usage, Path]:
        out, table = self.folder(), self.table(cohort, patients=patients)
        return measure(*UAD, command, run, "--subjects", table, "--out", out), out


def thesis(bench: Bench) -> Iterator[str]:
    """The thesis-size job: `jeanzad-15` and its per-voxel bank, at 1 mm with two channels"""
    yield _header(*COLUMNS)
    usage, run = bench.train("patch", FINE, FINE.controls)
    yield _row(f"train, {FINE.controls} controls", usage, run)
    yield _row(f"evaluate, {FINE.patients} patients", *bench.score("evaluate", run, FINE, FINE.patients))


def growth(bench: Bench) -> Iterator[str]:
    """Ten times the controls and the patients: `jeanzad-15` at 4 mm"""
    yield _header(*COLUMNS)
    few, many = COARSE.controls // 10, COARSE.controls
    runs = {}
    for controls in (few, many):
        usage, runs[controls] = bench.train("patch", COARSE, controls)
        yield _row(f"train, {controls} controls", usage, runs[controls])
    for controls, patients in ((few, COARSE.patients // 10), (many, COARSE.patients // 10), (few, COARSE.patients)):
        job = f"evaluate, {patients} patients, on {controls} controls"
        yield _row(job, *bench.score("evaluate", runs[controls], COARSE, patients))


def recommended(bench: Bench) -> Iterator[str]:
    """`recommended`, trained for a few steps on 10 controls: at 2 mm with one channel, and at 1 mm with two"""
    yield _header(*COLUMNS)
    for cohort in (MEDIUM, FINE):
        usage, run = bench.train("U-Net", cohort, 10)
        yield _row(f"train, {cohort.voxel_size} mm", usage, run)
        yield _row(f"predict one scan, {cohort.voxel_size} mm", *bench.score("predict", run, cohort, 1))


def families(bench: Bench) -> Iterator[str]:
    """Seconds a scan in evaluating 6 patients at 2 mm, maps and reports included. Only the command counts imports"""
    yield _header("family", "preset", "`uad evaluate`", "`uad.evaluate`", "peak memory (GB)")
    scans = MEDIUM.patients
    for family, (preset, *_) in FAMILIES.items():
        _, run = bench.train(family, MEDIUM, MEDIUM.controls)
        command, _ = bench.score("evaluate", run, MEDIUM, scans)
        called = measure(sys.executable, "-c", TIMED_EVALUATE, run, bench.table(MEDIUM, patients=scans), bench.folder())
        seconds = (f"{total / scans:.2f}" for total in (command.seconds, float(called.output.split()[-1])))
        yield _line(family, f"`{preset}`", *seconds, f"{command.peak_bytes / 1e9:.2f}")


JOBS: dict[str, Callable[[Bench], Iterator[str]]] = {
    job.__name__: job for job in (thesis, growth, recommended, families)
}


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _header(*titles: str) -> str:
    return f"{_line(*titles)}\n{_line(*['---'] * len(titles))}"


def _row(job: str, usage: Usage, folder: Path) -> str:
    return _line(job, f"{usage.seconds:.1f}", f"{usage.peak_bytes / 1e9:.2f}", f"{bytes_in(folder) / 1e9:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--scratch", type=Path, required=True, help="keeps the cohorts for next time; needs 12 GB")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), help="default: all")
    arguments = parser.parse_args()
    scratch = arguments.scratch.absolute()
    scratch.mkdir(parents=True, exist_ok=True)
    print(f"{thread_count()} threads")
    for name in arguments.only:
        print(f"\n{JOBS[name].__doc__}.\n")
        with tempfile.TemporaryDirectory(prefix="work-", dir=scratch) as work:
            for line in JOBS[name](Bench(scratch, Path(work))):
                print(line, flush=True)


if __name__ == "__main__":
    main()
