"""Runs a command, and turns its end into a message and an exit status."""

import ctypes
import gc
import logging
import platform
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from uad_lightning.cli.arguments import parse
from uad_lightning.cli.output import show
from uad_lightning.core.errors import TrainingDivergedError, UserError
from uad_lightning.io.disk import REMEDY, lack_of_room
from uad_lightning.io.progress import ConsoleHandler, log
from uad_lightning.processes.orphans import LostRankError
from uad_lightning.processes.ranks import is_first_process
from uad_lightning.training.requeue import requeue_on_signal

USER_MISTAKE = 2
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
KEPT_BYTES = 2**29


def main(argv: Sequence[str] | None = None) -> int:
    """Run `uad` on `argv`, or on the process's own arguments, and return the exit status."""
    return call(lambda: parse(sys.argv[1:] if argv is None else argv))


@requeue_on_signal()
def call(choose: Callable[[], tuple[str, dict[str, Any]]]) -> int:
    """Run the workflow that `choose` names, with the arguments that it gives, and return the exit status."""
    speaks = is_first_process()
    try:
        name, arguments = choose()
        function = _workflow(name, arguments)
        _set_up_logging(speaks)
        result = function(**arguments)
    except (UserError, OSError) as error:
        results = getattr(error, "results", None)
        if (results or isinstance(error, TrainingDivergedError | LostRankError)) and not speaks:
            return 0  # Rank zero reports it. Failing here first would have the launcher kill it before it could.
        if results:
            show(results)
        print(f"error: {_describe(error)}", file=sys.stderr)
        return getattr(error, "exit_status", USER_MISTAKE)
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to go on.", file=sys.stderr)
        return 128 + signal.SIGINT
    if speaks:
        show(result)
    return 0


def _workflow(name: str, arguments: dict[str, Any]) -> Callable[..., Any]:
    """Import a workflow with the garbage collector off, and then freeze the million objects that importing makes.

    Searching them for garbage, during the import and at the exit, would add seconds to every command.
    """
    module = f"uad_lightning.workflows.{name}"
    if "torch" not in sys.modules and gc.isenabled():
        _reuse_freed_memory()
        gc.disable()
        try:
            if name == "predict":
                _begin_prediction(**arguments)
            import_module(module)
        finally:
            gc.freeze()
            gc.enable()
    return getattr(import_module(module), name)


def _begin_prediction(run: str, scans: Sequence[str] = (), register: bool = False, **_: Any) -> None:
    """The brain of a single raw scan is found during the seconds that Lightning takes to load."""
    from uad_lightning.io.pretrained import PREFIX

    if len(scans) == 1 and (register or str(run).startswith(PREFIX)) and is_first_process():
        from uad_lightning.registration.brain import begin_extraction

        begin_extraction(Path(scans[0]))


def _reuse_freed_memory() -> None:
    """glibc hands each large array back to the system, which must then clear new pages for the next one.

    Without this, training a 3D VAE on the CPU takes about a tenth more processor time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_ARENA_MAX, 1)  # A thread's own arena is too small for a volume.
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and (cause := lack_of_room(error)):
        return f"{cause.filename or 'A file'} cannot be written ({cause.strerror}). {REMEDY}"
    return str(error)


def _set_up_logging(speaks: bool) -> None:
    """Our own progress, from one rank, and only Lightning's warnings."""
    log.setLevel(logging.INFO if speaks else logging.WARNING)
    log.handlers = [ConsoleHandler()]
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Its one message is the only word of why it kills all ranks when one has died.
    logging.getLogger("lightning_fabric.strategies.launchers.subprocess_script").setLevel(logging.INFO)
