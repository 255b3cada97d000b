"""Commands that train a run, or use one."""

from typing import Any

from uad_lightning.cli.parser import add_trust, command


def add(commands: Any) -> None:
    train = command(
        commands,
        "train",
        "Train on healthy controls and fit the detectors. Repeat the command to resume.",
        "--data.subjects TABLE (required), --trainer.devices 4, --trainer.max_time 00:00:05:00 or --seed 1",
    )
    train.add_argument("--config", required=True, metavar="PRESET_OR_YAML")
    train.add_argument("--out", required=True, metavar="RUN", help="the run folder")
    train.add_argument("--from", dest="from_run", metavar="RUN", help="start from its weights, such as pretrained:t1")

    fit = command(commands, "fit", "Add a detector to a run, without training again.", "--detector.estimator.nu 0.1")
    fit.add_argument("run", metavar="RUN")
    fit.add_argument("--detector", required=True, metavar="NAME_OR_YAML", help="see `uad presets --detectors`")
    fit.add_argument("--name", help="what to call it (default: the preset's or file's name)")

    evaluate = command(
        commands,
        "evaluate",
        "Write anomaly maps, metrics and a report.",
        "--trainer.devices 4 or --data.lesion_labels 1,2",
    )
    evaluate.add_argument("run", metavar="RUN_OR_CHECKPOINT", nargs="?")
    evaluate.add_argument(
        "--maps", metavar="COLUMN", help="in place of a run: the table's column of another tool's maps"
    )
    evaluate.add_argument("--subjects", metavar="TABLE", help="default: the run's own table")
    evaluate.add_argument("--out", metavar="DIR", help="default: RUN/evaluation")
    evaluate.add_argument("--split", choices=["test", "val"], help="the rows to score (default: test)")

    predict = command(
        commands, "predict", "Write maps, clusters and reports for new scans.", "--evaluation.false_alarm_rate 0.1"
    )
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("scans", metavar="SCAN", nargs="*")
    predict.add_argument("--subjects", metavar="TABLE", help="instead of SCAN, for several channels")
    predict.add_argument("--out", required=True, metavar="DIR")
    for parser in (evaluate, predict):
        parser.add_argument(
            "--register", action="store_true", help="the scans are raw: register them to the run's controls"
        )

    vaes = command(
        commands,
        "compare-vaes",
        "Train the 3D VAEs, and make the tables and figures of Hassanaly et al.",
        "--trainer.max_epochs 40",
        "compare_vaes",
    )
    vaes.add_argument("table", metavar="TABLE")
    vaes.add_argument("--out", required=True, metavar="DIR")
    vaes.add_argument("--models", nargs="+", action="extend", metavar="NAME", help="such as vae iwae (default: all)")
    vaes.add_argument("--config", metavar="PRESET_OR_YAML", help="settings for all the models, such as paper/vae3d")
    vaes.add_argument("--no-simulation", dest="simulate", action="store_false", help="only reconstruct the controls")
    vaes.add_argument("--jobs", type=int, metavar="N", help="models at once (default: 1 here, and any number on SLURM)")
    vaes.add_argument("--slurm", action="store_true", help="submit the runs as a SLURM array")

    for parser in (train, fit, evaluate, predict, vaes):
        add_trust(parser)
