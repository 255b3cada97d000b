"""sbatch, srun, scontrol, squeue and sacct for one machine. They really run the job script, in bash.

`Cluster` puts them in a folder for the PATH, and is how a test plays the scheduler. Their state is files there.
"""

import argparse
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

COMMANDS = ("sbatch", "srun", "scontrol", "squeue", "sacct")
ACTIVE = ("PENDING", "RUNNING")


class Cluster:
    """Jobs stay pending until they are released. A job is named `ARRAY_INDEX`."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def install(self):
        self.folder.mkdir()
        for name in COMMANDS:
            (self.folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(self._program(name))} "$@"\n')
            (self.folder / name).chmod(0o755)
        return self

    def arrays(self):
        """Each submitted array's #SBATCH options, by its id."""
        return {path.stem: json.loads(path.read_text())["options"] for path in sorted(self.folder.glob("*.array"))}

    def states(self):
        return {path.stem: path.read_text() for path in sorted(self.folder.glob("*.state"))}

    def set_state(self, job, state):
        (self.folder / f"{job}.draft").write_text(state)
        (self.folder / f"{job}.draft").replace(self.folder / f"{job}.state")

    def release(self, job):
        return subprocess.Popen([*self._program("node"), job])

    def warn(self, job):
        """Send the signal that the script asked for to each of the job's tasks, as before the time limit."""
        name = self.arrays()[job.partition("_")[0]]["signal"].partition("@")[0]
        for task in (self.folder / f"{job}.tasks").read_text().split():
            os.kill(int(task), signal.Signals[f"SIG{name}"])

    def cancel_all(self):
        for path in self.folder.glob("*.group"):
            with suppress(ProcessLookupError, FileNotFoundError):
                os.killpg(int(path.read_text()), signal.SIGKILL)

    def calls(self, command):
        path = self.folder / f"{command}.calls"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def _program(self, name):
        return [sys.executable, "-S", "-E", __file__, str(self.folder), name]

    def sbatch(self, script):
        text, options = Path(script).read_text(), {}
        for line in text.splitlines():
            if line.startswith("#SBATCH"):
                (word,) = shlex.split(line.removeprefix("#SBATCH"))
                name, _, value = word.removeprefix("--").partition("=")
                options[name] = value
            elif line.strip() and not line.startswith("#"):
                break
        if options.get("partition") == "nowhere":
            sys.exit("sbatch: error: invalid partition specified: nowhere")
        array = str(101 + len(self.arrays()))
        (self.folder / f"{array}.sh").write_text(text)
        (self.folder / f"{array}.array").write_text(json.dumps({"options": options, "folder": str(Path.cwd())}))
        for index in range(int(re.fullmatch(r"0-(\d+)(%\d+)?", options["array"])[1]) + 1):
            self.set_state(f"{array}_{index}", "PENDING")
        print(f"Submitted batch job {array}")

    def node(self, job):
        """Run a job's script, and again each time that it is requeued."""
        array, index = job.split("_")
        submitted = json.loads((self.folder / f"{array}.array").read_text())
        options, group, restarts = submitted["options"], self.folder / f"{job}.group", 0
        nodes, each = int(options["nodes"]), int(options["ntasks-per-node"])
        slurm = {"JOB_ID": array + index, "ARRAY_JOB_ID": array, "ARRAY_TASK_ID": index, "NODELIST": "127.0.0.1"}
        slurm |= {"JOB_NAME": options["job-name"], "NNODES": nodes, "NTASKS": nodes * each, "NTASKS_PER_NODE": each}
        while self.states()[job] == "PENDING":
            env = os.environ | {f"SLURM_{k}": str(v) for k, v in (slurm | {"RESTART_COUNT": restarts}).items()}
            self.set_state(job, "RUNNING")
            with Path(options["output"]).open("a") as log:
                script = ["bash", self.folder / f"{array}.sh"]
                shell = subprocess.Popen(script, cwd=submitted["folder"], env=env, stdout=log, process_group=0)
            group.write_text(str(shell.pid))
            code, restarts = shell.wait(), restarts + 1
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            group.unlink()
            if self.states()[job] == "RUNNING":
                self.set_state(job, "FAILED" if code else "COMPLETED")

    def srun(self, *words):
        command = words[next(index for index, word in enumerate(words) if not word.startswith("--")) :]
        env, each = os.environ, int(os.environ["SLURM_NTASKS_PER_NODE"])
        with socket.create_server(("127.0.0.1", 0)) as free:
            step = {"SLURM_STEP_ID": "0", "MASTER_PORT": str(free.getsockname()[1])}
        tasks = []
        for rank in range(int(env["SLURM_NTASKS"])):
            place = {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank // each), "SLURM_LOCALID": str(rank % each)}
            tasks.append(subprocess.Popen(command, env=env | step | place))
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        (self.folder / f"{job}.tasks").write_text(" ".join(str(task.pid) for task in tasks))
        while None in (codes := [task.poll() for task in tasks]) and not any(codes):
            time.sleep(0.1)
        sys.exit(int(any(codes)))

    def scontrol(self, verb, job):
        if verb != "requeue" or self.states().get(job) != "RUNNING":
            sys.exit(f"Invalid job id specified for job {job}")
        self.set_state(job, "PENDING")
        os.killpg(int((self.folder / f"{job}.group").read_text()), signal.SIGTERM)

    def squeue(self, *words):
        if (self.folder / "down").exists():
            sys.exit("slurm_load_jobs error: Unable to contact slurm controller")
        parser = argparse.ArgumentParser()
        for flag in ("--noheader", "--all", "--array"):
            parser.add_argument(flag, action="store_true", required=True)
        parser.add_argument("--name")
        parser.add_argument("--format")
        asked = parser.parse_args(words)
        for job, state in self.states().items():
            array, index = job.split("_")
            fields = {"%j": self.arrays()[array]["job-name"], "%K": index, "%i": job, "%T": state}
            if state in ACTIVE and fields["%j"] in asked.name.split(","):
                print("".join(fields.get(part, part) for part in re.split("(%.)", asked.format)))

    def sacct(self, *words):
        print("JobID|State|NodeList")
        for job, state in self.states().items():
            if job.partition("_")[0] in words:
                print(f"{job}|{state}|here\n{job}.batch|CANCELLED|here")


if __name__ == "__main__":
    folder, name, *words = sys.argv[1:]
    with Path(folder, f"{name}.calls").open("a") as calls:
        print(json.dumps(words), file=calls)
    getattr(Cluster(folder), name)(*words)
