"""Commands that talk to wandb's server."""

from typing import Any

from uad_lightning.cli.parser import command


def add(commands: Any) -> None:
    sync = command(commands, "sync", "Upload the offline wandb runs under a folder.")
    sync.add_argument("folder", metavar="FOLDER", help="a run, an evaluation or a study")
    sync.add_argument("--project", help="default: each run's tracker.project")
    sync.add_argument("--entity", help="default: each run's tracker.entity, or else your own")
    sync.add_argument("--dry-run", action="store_true", help="only say what would be uploaded")

    dashboards = command(commands, "dashboards", "Publish the training, validation and test dashboards to wandb.")
    dashboards.add_argument("--project", help="default: uad_lightning")
    dashboards.add_argument("--entity", help="the user or team (default: your own)")
    dashboards.add_argument("--group", metavar="STUDY", help="show only the runs with this tracker.group")
