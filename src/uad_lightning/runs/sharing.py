"""Sharing resumable jobs among processes, through file locks instead of collectives.

A process that waits for another's long job sits in no collective, so it cannot time out, and a job whose process
dies is taken by the next. Every job writes atomically: where locks do not reach across nodes, work may be repeated,
but is never damaged.
"""

import atexit
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from filelock import Timeout
from lightning_fabric import Fabric
from torch import distributed

from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.core.errors import UserError
from uad_lightning.io.locks import COMMAND, lock, sweep_outputs
from uad_lightning.io.progress import Bar
from uad_lightning.io.stored import DETECTOR_FOLDER, EVALUATION_FOLDERS, WORK
from uad_lightning.processes.orphans import LostRankError, end_with
from uad_lightning.processes.ranks import is_first_process
from uad_lightning.processes.threads import thread_map

LEADER = "UAD_RANK_ZERO"
"""Tells the ranks that rank zero starts its process id, and the folder that it holds."""
SWEPT = (
    *("checkpoints", "pictures", DETECTOR_FOLDER, *EVALUATION_FOLDERS.values()),
    *("maps", "masks", "truth", "reconstructions", "reports", WORK),
)
"""The folders of a run, and of results, that get drafts. `--out` may hold much else, which is not ours to search."""
_PEER_IS_GONE = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exit")


@dataclass(frozen=True)
class Worker:
    """This process's place among those that run one command."""

    rank: int = 0
    count: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009


@dataclass(frozen=True)
class Job:
    """`run` does the work, after which `done` is true for every process."""

    done: Callable[[], bool]
    run: Callable[[], None]


def launch(settings: TrainerSettings) -> Worker:
    """Start a process for each device, as a trainer would, for work that has no training loop."""
    fabric = Fabric(**settings.hardware())
    if _in_group():  # An earlier call in this script started them.
        device = torch.device("cuda", torch.cuda.current_device()) if fabric.device.type == "cuda" else fabric.device
        return Worker(distributed.get_rank(), distributed.get_world_size(), device)
    fabric.launch()
    return Worker(fabric.global_rank, fabric.world_size, fabric.device)


def _in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@atexit.register
def _leave_group() -> None:
    """gloo's threads can abort a process that exits with its group still open."""
    if _in_group() and distributed.get_backend() == "gloo":
        distributed.destroy_process_group()


def meet() -> None:
    """Wait for the other ranks. It is a collective, so call it only once all long work is done."""
    if _in_group():
        distributed.barrier()


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other commands from writing to `folder`. Rank zero holds it for all ranks, and they leave together.

    Once they have all succeeded, any drafts there are those of killed commands, and are deleted.
    """
    try:
        with _leading(folder) if is_first_process() else _following(folder):
            yield
            meet()
            if is_first_process():
                sweep_outputs(folder, SWEPT)
        meet()
    except RuntimeError as error:
        if _in_group() and _PEER_IS_GONE.search(str(error)):
            raise LostRankError(
                "Another of this command's processes has ended. Unless it said why, it was killed, as when memory "
                "runs out. Repeat the command: finished work is kept."
            ) from error
        raise


@contextmanager
def _leading(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        try:
            held.enter_context(lock(folder, COMMAND, wait=False))
        except Timeout:
            raise UserError(f"Another command is writing to {folder}. Wait for it, or choose another --out.") from None
        os.environ[LEADER] = f"{os.getpid()} {folder}"
        held.callback(os.environ.pop, LEADER, None)
        yield


@contextmanager
def _following(folder: Path) -> Iterator[None]:
    """Lightning ends rank zero when a rank that it started dies, but not the reverse."""
    process, _, held = os.environ.get(LEADER, "").partition(" ")
    with ExitStack() as watched:
        # A study's SLURM jobs inherit the variable too, but write to other folders.
        if held == str(folder) or process == str(os.getppid()):
            watched.callback(end_with(int(process)))
        yield


def share(jobs: Sequence[Job], folder: Path, worker: Worker, title: str, stage: str = "job", at_once: int = 1) -> None:
    """Return when all jobs are done. A worker does its own share, then what others have not begun, then waits.

    `stage` names the locks. Lists of jobs that follow each other in one folder need different ones.
    Up to `at_once` jobs run side by side, on this process's threads.
    """
    if not jobs:
        return
    own = list(range(worker.rank, len(jobs), worker.count))
    left = dict.fromkeys(own + list(reversed(range(len(jobs)))))
    bar = Bar(title, len(jobs))

    def attempt(index: int, wait: bool) -> None:
        with suppress(Timeout), lock(folder, f"{stage}-{index}", wait):
            if not jobs[index].done():
                jobs[index].run()
            del left[index]

    try:
        for wait in (False, True):
            for _ in thread_map(partial(attempt, wait=wait), list(left), min(at_once, max(1, len(left)))):
                bar.update(len(jobs) - len(left))
    finally:
        bar.close()
