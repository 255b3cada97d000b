"""Whole commands from a cold start, against version 0.1.0."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cohorts import batch_of
from benchmarks.processes import PEERS, UAD, bytes_in, measure
from benchmarks.timing import Row, median_seconds

RELEASED = ("env", f"PYTHONPATH={PEERS / 'release' / 'src'}", *UAD)
BATCH = 8
SHORT_TRAINING = ("--config", "recommended", "--trainer.max_steps", 100, "--evaluation.after_training", "none")


def rows(subjects: Path, head: Path, scratch: Path) -> Iterator[Row]:
    old, new = scratch / "old", scratch / "new"
    for command, run in ((RELEASED, old), (UAD, new)):
        measure(*command, "train", *SHORT_TRAINING, "--data.subjects", subjects, "--out", run)
    written = {}

    def timed(theirs: tuple[object, ...], ours: tuple[object, ...], **repeats: int) -> list[float]:
        def run(command: tuple[object, ...], arguments: tuple[object, ...]) -> None:
            out = Path(tempfile.mkdtemp(dir=scratch))
            measure(*command, *arguments, "--out", out)
            written[command] = bytes_in(out)

        return median_seconds(lambda: run(RELEASED, theirs), lambda: run(UAD, ours), **repeats)

    seconds = timed(("predict", old, head, "--register"), ("predict", "pretrained:t1", head), repeats=3)
    yield Row("one raw 1 mm head to its report, with `pretrained:t1`", "version 0.1.0, with `recommended`", *seconds)

    heads = batch_of(head, BATCH, scratch)
    seconds = timed(("predict", old, *heads, "--register"), ("predict", "pretrained:t1", *heads), repeats=1, warm_up=0)
    theirs, ours = (f"{written[command] / BATCH / 1e6:.1f} MB" for command in (RELEASED, UAD))
    work = f"each of {BATCH} such heads in one command, writing {ours}"
    yield Row(work, f"version 0.1.0, writing {theirs}", *(total / BATCH for total in seconds))

    seconds = timed(("evaluate", old), ("evaluate", new), repeats=1, warm_up=0)
    yield Row("`uad evaluate` of `recommended` on the prepared test scans", "version 0.1.0", *seconds)
