"""A detector that lets a test stop or kill a run during the detector fit, and what else the tests of studies share."""

import os
import signal
import time
from pathlib import Path

import yaml
from phantoms import QUICK, read_rows

from uad_lightning.detectors import Blind

ODD = "a b'c\"d %j%a $(touch pwned) $HOME `id`\n#SBATCH --hold;é"
TRAPPED = {"extends": "sae", "detectors.trap.class_path": "traps.Trap"}


class Trap(Blind):
    """In the folder $TRAP, `kill` kills the process, and `hold` keeps it waiting. It leaves a file named by its id."""

    def shards(self, *arguments):
        folder = Path(os.environ["TRAP"])
        (folder / f"{os.getpid()}.pid").touch()
        if (folder / "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while (folder / "hold").exists():
            time.sleep(0.05)
        return super().shards(*arguments)


def write_study(path, **content):
    path.write_text(yaml.safe_dump(QUICK | {"trainer.accelerator": "cpu"} | content, sort_keys=False))
    return path


def statuses(study):
    return [row["status"] for row in read_rows(study / "runs.tsv")]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found
