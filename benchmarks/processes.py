"""The time and memory of a whole command, measured from outside it. It reads Linux's /proc."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = Path(os.environ.get("UAD_PEERS", ROOT / ".peers")).absolute()
UAD = (sys.executable, "-c", "from uad_lightning.cli import main; raise SystemExit(main())")
SAMPLE_SECONDS = 0.02
FORKED_WITHOUT_EXEC = 0x40
"""The kernel's flag for a child that has not started its program yet, and shows its parent's memory as its own."""


@dataclass(frozen=True)
class Usage:
    """`peak_bytes` is the most that the command's processes held at once, mapped files aside."""

    seconds: float
    peak_bytes: int
    output: str


def measure(*command: object) -> Usage:
    """Run `command`, which must succeed."""
    arguments, peak = list(map(str, command)), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(arguments, stdout=output, stderr=errors) as process:
            while process.poll() is None:
                peak = max(peak, sum(_anonymous_bytes(process.pid)))
                time.sleep(SAMPLE_SECONDS)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(arguments)} ended with status {process.returncode}:\n{errors.read()}")
        return Usage(seconds, peak, output.read())


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _anonymous_bytes(process: int) -> Iterator[int]:
    """`RssAnon` of a process and of each of its descendants. Any may end while it is read."""
    folder = Path(f"/proc/{process}")
    with suppress(OSError):
        if int((folder / "stat").read_text().rpartition(")")[2].split()[6]) & FORKED_WITHOUT_EXEC:
            return
        lines = (folder / "status").read_text().splitlines()
        yield from (1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))
        for children in folder.glob("task/*/children"):
            for child in children.read_text().split():
                yield from _anonymous_bytes(int(child))
