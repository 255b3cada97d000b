"""Runs on this machine, each in a process of its own.

Each of the `--jobs` slots is a server that imports torch once, does no work itself, and forks a process for each run.
It reads a line for a run on its standard input, and answers with the exit code. That pipe is also a lifeline: however
the study ends, the pipe closes, and the run's whole process group is killed.

The fork server of `multiprocessing` cannot do this job. It runs the caller's script again in each child, so a script
that calls `study` would need a main guard, and there is only one, while each slot needs its own thread count.
"""

import json
import os
import selectors
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, cast

import torch

from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.core.errors import UserError
from uad_lightning.processes.threads import thread_count

WORKER = (sys.executable, "-m", "uad_lightning.cli.worker")
"""Followed by a study folder and a run's key, it does that run. Alone, it is a slot's server."""
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def slot_environments(
    trainers: Sequence[TrainerSettings], jobs: int, threads: int | None = None
) -> list[dict[str, str]]:
    """The variables that give each of `jobs` slots its share of the GPUs, and `threads` or its share of the cores.

    Raises if a run lacks devices.
    """
    if any(trainer.num_nodes > 1 for trainer in trainers):
        raise UserError("trainer.num_nodes is above 1, which needs a cluster. Add --slurm, or set it to 1.")
    for trainer in trainers:
        trainer.hardware(try_gpu=False)
    if (jobs := min(jobs, len(trainers))) <= 1:
        return [dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {}] * jobs
    if any(isinstance(trainer.devices, list) for trainer in trainers):
        raise UserError("trainer.devices lists GPUs, but --jobs shares them out. Give a number of devices instead.")
    width = max(trainer.devices if isinstance(trainer.devices, int) else 1 for trainer in trainers)
    threads = threads or max(1, thread_count() // (jobs * width))
    slots = [dict.fromkeys(THREAD_VARIABLES, str(threads)) for _ in range(jobs)]
    if found := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names, each = visible.split(",") if visible else list(map(str, range(found))), max(width, found // jobs)
        for index, slot in enumerate(slots):
            slot["CUDA_VISIBLE_DEVICES"] = ",".join(names[(index * each + k) % found] for k in range(min(each, found)))
    return slots


def run_here(
    tasks: Mapping[str, tuple[Sequence[str], Path]],
    slots: Sequence[dict[str, str]],
    started: Callable[[str], None],
    ended: Callable[[str, str], None],
) -> None:
    """Give each task's words to a worker that writes to the task's log. `ended` gets its key and how it ended."""
    waiting = deque(tasks)
    with ExitStack() as servers, selectors.DefaultSelector() as busy:
        idle = [servers.enter_context(_Slot(variables)) for variables in slots]
        while waiting or busy.get_map():
            while waiting and idle:
                slot, key = idle.pop(0), waiting.popleft()
                started(key)
                busy.register(slot.start(*tasks[key]), selectors.EVENT_READ, (slot, key))
            for ready, _ in busy.select():
                slot, key = busy.unregister(ready.fileobj).data
                ended(key, _cause(slot.result()))
                idle.append(slot)


def _cause(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed, as when memory runs out"
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"


class _Slot:
    """A server, which is started anew if it dies."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._env = os.environ | variables
        self._env |= {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # Workers import what this process would,
            "PYTHONSAFEPATH": "1",  # and nothing else from the current folder.
            "PYTHONUNBUFFERED": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking CUDA itself for GPUs would make them unusable in a fork.
        }
        self._server: subprocess.Popen[bytes] | None = None

    def start(self, words: Sequence[str], log: Path) -> IO[bytes]:
        """Returns the pipe on which the result will come."""
        if self._server is None or self._server.poll() is not None:
            self._stop()
            pipe = subprocess.PIPE
            self._server = subprocess.Popen(WORKER, 0, stdin=pipe, stdout=pipe, env=self._env, start_new_session=True)
        with suppress(BrokenPipeError):  # `result` reports it.
            cast(IO[bytes], self._server.stdin).write(json.dumps([list(words), str(log)]).encode() + b"\n")
        return cast(IO[bytes], self._server.stdout)

    def result(self) -> int:
        answer = self._server.stdout.readline() if self._server and self._server.stdout else b""
        return int(answer) if answer else self._stop()

    def _stop(self) -> int:
        server, self._server = self._server, None
        if server is None:
            return 0
        server.communicate()
        return server.returncode

    def __enter__(self) -> "_Slot":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
