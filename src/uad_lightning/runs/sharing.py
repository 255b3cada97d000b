"""Sharing resumable jobs among processes, through file locks instead of collectives.

A process that waits for another's long job sits in no collective, so it cannot time out, and a job whose process
dies is taken by the next. Every job writes atomically: where locks do not reach across nodes, work may be repeated,
but is never damaged.
"""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from lightning_fabric import Fabric
from torch import distributed

from uad_lightning.core.errors import UserError
from uad_lightning.core.progress import Bar
from uad_lightning.core.ranks import is_first_process
from uad_lightning.runs.trainer import TrainerSettings

LOCKS = ".locks"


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


def lock(folder: Path, name: str) -> FileLock:
    try:
        (folder / LOCKS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} cannot be written ({error.strerror}). Choose another --out.") from error
    return FileLock(folder / LOCKS / name)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other commands from writing to `folder`. Rank zero holds it for all ranks, and they leave together."""
    with ExitStack() as held:
        try:
            if is_first_process():
                held.enter_context(lock(folder, "command").acquire(blocking=False))
        except Timeout:
            raise UserError(f"Another command is writing to {folder}. Wait for it, or choose another --out.") from None
        yield
    meet()


def share(jobs: Sequence[Job], folder: Path, worker: Worker, title: str, stage: str = "job") -> None:
    """Return when all jobs are done. A worker does its own share, then what others have not begun, then waits.

    `stage` names the locks. Lists of jobs that follow each other in one folder need different ones.
    """
    if not jobs:
        return
    own = list(range(worker.rank, len(jobs), worker.count))
    left = dict.fromkeys(own + list(reversed(range(len(jobs)))))
    bar = Bar(title, len(jobs))
    try:
        for wait in (False, True):
            for index in list(left):
                with suppress(Timeout), lock(folder, f"{stage}-{index}").acquire(blocking=wait):
                    if not jobs[index].done():
                        jobs[index].run()
                    del left[index]
                    bar.update(len(jobs) - len(left))
    finally:
        bar.close()
