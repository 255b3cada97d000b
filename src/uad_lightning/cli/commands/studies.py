"""The command that runs many methods."""

from typing import Any

from uad_lightning.cli.parser import add_trust, command


def add(commands: Any) -> None:
    study = command(
        commands,
        "study",
        "Train, test and compare methods over seeds and folds, here or on SLURM. Repeat the command to resume.",
        "--data.subjects TABLE, --raw_cohorts.NAME TABLE, --trainer.max_time 00:00:05:00 or --slurm.partition gpu",
    )
    study.add_argument("source", metavar="STUDY_OR_YAML", help="see `uad presets --studies`")
    study.add_argument("--out", required=True, metavar="DIR")
    study.add_argument("--seeds", nargs="+", type=int, metavar="SEED", help="default: the study's own")
    study.add_argument("--jobs", type=int, metavar="N", help="runs at once (default: 1 here, and any number on SLURM)")
    study.add_argument("--threads", type=int, metavar="N", help="for each run here (default: its share of the cores)")
    study.add_argument("--methods", nargs="+", action="extend", metavar="NAME", help="only these (default: all)")
    study.add_argument("--slurm", action="store_true", help="submit the runs as a SLURM array")
    study.add_argument("--no-wait", dest="wait", action="store_false", help="leave once the runs are submitted")
    study.add_argument(
        "--no-start", dest="start", action="store_false", help="only check the study and update DIR/runs.tsv"
    )
    add_trust(study)
