"""Runs `uad` in a forked process, and lets a mishap strike before its n-th operation on the files of a folder."""

import errno
import os
import resource
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from uad_lightning.cli import main

needs_fork = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="forks, which needs Linux and no visible GPU"
)
SECONDS_TO_END = 280
CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")


class Mishap:
    """Notes each operation that changes `folder`. As it is, it does no harm.

    It strikes at the operation of number `moment`, or at the first whose note `moment` accepts.
    """

    status, message = 0, ""

    def __init__(self, folder, moment=None):
        self.folder, self.moment, self.notes = str(folder), moment, []
        self.struck, self.writing = False, None

    def arm(self):
        sys.addaudithook(self._hear)

    def strike(self, event, path):
        pass

    def _hear(self, event, arguments):
        if event not in CHANGES and not (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        path = str(arguments[event == "os.rename"])
        within = event in ("os.remove", "os.rmdir") and arguments[1] != -1  # as rmtree names its files
        if within:
            path = f"{Path(f'/proc/self/fd/{arguments[1]}').readlink()}/{path}"
        if not path.startswith(self.folder) or "/.locks/" in path or "/wandb" in path:
            return
        if (event == "os.mkdir" and Path(path).exists()) or (event == "os.remove" and not Path(path).exists()):
            return
        note = f"{event} {path.removeprefix(self.folder)}"
        self.struck |= self.moment(note) if callable(self.moment) else self.moment == len(self.notes)
        self.notes.append(note)
        if self.struck:
            self.strike(event, path)
        self.writing = path if event == "open" else None


class Kill(Mishap):
    """A file that was being written is left with half of its bytes."""

    status = -signal.SIGKILL

    def strike(self, event, path):
        if self.writing and Path(self.writing).is_file():
            os.truncate(self.writing, Path(self.writing).stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


class PowerCut(Kill):
    """Names survive, but most files that were never synced come back empty or cut short."""

    def arm(self):
        self.safe = {self._identity(path.stat()) for path in self._files()}
        sync = os.fsync
        os.fsync = lambda descriptor: (sync(descriptor), self.safe.add(self._identity(os.fstat(descriptor))))
        super().arm()

    def strike(self, event, path):
        rng = np.random.default_rng(len(self.notes))
        for file in self._files():
            if self._identity(file.stat()) not in self.safe:
                os.truncate(file, int(file.stat().st_size * rng.choice([0, 0.5, 1])))
        os.kill(os.getpid(), signal.SIGKILL)

    def _files(self):
        return sorted(path for path in Path(self.folder).rglob("*") if path.is_file())

    @staticmethod
    def _identity(status):
        return status.st_ino, status.st_mtime_ns, status.st_size


class FullDisk(Mishap):
    """From its moment on, nothing can be made or renamed."""

    status, message = 2, "cannot be written (No space left on device). Make room"

    def strike(self, event, path):
        if event not in ("os.remove", "os.rmdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class ShortWrites(Mishap):
    """From its moment on, the kernel lets no file grow beyond a few bytes: just more than an array's header."""

    status, message = 2, "cannot be written (File too large). Make room"

    def strike(self, event, path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (130, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


class Pause(Mishap):
    """Stops the process once, until it is sent SIGCONT."""

    def strike(self, event, path):
        self.struck, self.moment = False, None
        os.kill(os.getpid(), signal.SIGSTOP)


@dataclass
class Ended:
    status: int
    output: str
    notes: list


class Command:
    """A command that has started, in a process group of its own."""

    def __init__(self, words, mishap=None, prepare=lambda: None):
        words, (reader, writer), self._notes = list(map(str, words)), os.pipe(), tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            self._run(words, mishap, prepare, writer)
        os.close(writer)
        self.stream = os.fdopen(reader)

    def _run(self, words, mishap, prepare, writer):
        status = 99
        try:
            os.setpgid(0, 0)
            signal.alarm(SECONDS_TO_END)
            for stream in (1, 2):
                os.dup2(writer, stream)
            sys.stdout = sys.stderr = os.fdopen(writer, "w", buffering=1)
            sys.argv[1:] = words
            prepare()
            if mishap:
                mishap.arm()
            status = main(words)
            if type(mishap) is Mishap:
                self._notes.writelines(f"{note}\n" for note in mishap.notes)
                self._notes.flush()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def paused(self):
        assert os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1])
        return self

    def signal(self, number):
        os.kill(self.pid, number)

    def end(self):
        """Returns once the command, and every process that shares its output, has ended."""
        with self.stream, self._notes:
            output = self.stream.read()
            status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._notes.seek(0)
            return Ended(status, output, self._notes.read().splitlines())


def succeed(words, mishap=None):
    ended = Command(words, mishap).end()
    assert ended.status == 0, ended.output
    return ended


def contents(folder):
    """What each file and folder holds, locks aside. Of a checkpoint, that is the step, weights and optimiser."""

    def read(path):
        if path.suffix != ".ckpt" or path.name.startswith("."):
            return path.read_bytes() if path.is_file() else None
        stored = torch.load(path, weights_only=True)
        states = [state for optimiser in stored.get("optimizer_states", []) for state in optimiser["state"].values()]
        tensors = [value for state in (stored["state_dict"], *states) for value in state.values()]
        return stored["global_step"], [np.asarray(tensor).tobytes() for tensor in tensors]

    paths = [path for path in sorted(folder.rglob("*")) if not {".locks", "wandb"} & set(path.parts)]
    return {path.relative_to(folder).as_posix(): read(path) for path in paths}
