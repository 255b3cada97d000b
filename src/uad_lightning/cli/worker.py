"""The process of one run of a study, and the server that forks such processes (see `experiments.study.local`)."""

import gc
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from importlib import import_module

from uad_lightning.cli.entry import call
from uad_lightning.core.catalogue import components
from uad_lightning.training.requeue import warning_signals


def main() -> int:
    """Lightning starts a run's other ranks by repeating `sys.argv`, so a forked run takes its words from there too."""
    if not sys.argv[1:]:
        sys.argv[1:] = _serve()
    study, key, *flags = sys.argv[1:]
    return call(lambda: ("study_run", {"study": study, "key": key, "trust": "--trust" in flags}))


def _serve() -> list[str]:
    """Fork for each request. This returns in the forks only, with the request's words."""
    requests, answers = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for number in warning_signals():  # Inside a SLURM job, it is the study that asks to be requeued.
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # Elsewhere, system libraries do not survive a fork, so each run imports its own.
        _import_all()
    lines = os.fdopen(requests, "rb", closefd=False)
    with suppress(BrokenPipeError):
        while line := lines.readline():
            words, log = json.loads(line)
            if (child := os.fork()) == 0:
                os.close(answers)
                _become_run(log, requests)
                return list(words)
            _, status = os.waitpid(child, 0)
            with suppress(OSError):
                os.killpg(child, signal.SIGKILL)  # Ranks that outlived the first.
            os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _import_all() -> None:
    """Imports only. A fork cannot use the threads or the GPU that any computation here would start."""
    gc.disable()
    import_module("uad_lightning.workflows.study_run")
    for package in ("models", "detectors", "data", "networks"):
        components(f"uad_lightning.{package}")
    # Optimisers import this on first use. wandb is left out: the first run to end would delete its scratch folder.
    import_module("torch._dynamo")
    import_module("uad_lightning.networks.fused")
    gc.freeze()  # Collecting these objects would copy their pages into each fork, and slow its exit.
    gc.enable()


def _become_run(log: str, lifeline: int) -> None:
    def end_with_the_study() -> None:
        os.read(lifeline, 1)  # Nothing is written while a run is going, so this returns when the pipe closes.
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    threading.Thread(target=end_with_the_study, daemon=True).start()
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for stream in (1, 2):
        os.dup2(file, stream)


if __name__ == "__main__":
    sys.exit(main())
