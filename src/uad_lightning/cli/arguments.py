"""The commands and their flags. A flag's name is that of the Python function's argument, which holds the default."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from uad_lightning.core.errors import UserError

SETTINGS_HELP = "Any setting can be given as a dotted flag, such as {}."
NAMES: dict[str, Any] = {"nargs": "+", "metavar": "NAME", "help": "default: all"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _command(commands: Any, name: str, summary: str, settings: str = "", function: str = "") -> _Parser:
    """`settings` are examples of dotted flags, for a command that takes them."""
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=settings and SETTINGS_HELP.format(settings)
    )
    parser.set_defaults(function=function or name)
    if settings:
        parser.set_defaults(overrides={})
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="uad", description="Unsupervised anomaly detection in brain MRI and PET.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    demo = _command(commands, "demo", "Simulate a cohort, train, evaluate and write a report.")
    demo.add_argument("--out", required=True, metavar="DIR")

    presets = _command(commands, "presets", "List the presets.")
    presets.add_argument("--detectors", action="store_true", help="list the detectors that `uad fit` takes")

    _add_data_commands(commands)
    _add_run_commands(commands)
    _add_simulations(commands)
    return parser


def _add_data_commands(commands: Any) -> None:
    index = _command(commands, "index", "Make a subjects table from a BIDS, CAPS, WMH, MVTec or plain folder.")
    index.add_argument("folder", metavar="FOLDER")
    index.add_argument("--out", required=True, metavar="TABLE")
    index.add_argument("--layout", help="default: detected")
    index.add_argument("--channels", **NAMES)
    index.add_argument("--group", choices=["control", "patient"], help="the group of scans whose group is not recorded")
    index.add_argument("--space", help="the space to take, where derivatives come in several")
    index.add_argument("--table", help="a participants or ClinicaDL table to join")

    split = _command(commands, "split", "Split a table by participant, balanced on age, sex and site.")
    split.add_argument("table", metavar="TABLE")
    split.add_argument("--out", required=True, metavar="TABLE")
    split.add_argument("--folds", type=int, metavar="N", help="write one table per fold")
    split.add_argument("--shares", type=float, nargs="+", help="of train, val, calibration and, without folds, test")
    split.add_argument("--seed", type=int)

    check = _command(commands, "check", "List every fault in a table, and draw a contact sheet.", "--data.channels T1w")
    check.add_argument("table", metavar="TABLE")
    check.add_argument("--out", metavar="SHEET", help="default: beside the table")

    preprocess = _command(commands, "preprocess", "Correct, mask and register raw scans to MNI space.")
    preprocess.add_argument("table", metavar="TABLE")
    preprocess.add_argument("--out", required=True, metavar="DIR")
    preprocess.add_argument("--registration", choices=["affine", "nonlinear"], help="default: affine")
    preprocess.add_argument("--voxel-size", type=float, metavar="MM", help="default: 2")
    preprocess.add_argument("--template", metavar="IMAGE", help="a brain-only image to register to (default: MNI)")
    preprocess.add_argument("--no-bias-correction", dest="bias_correction", action="store_false")
    preprocess.add_argument("--suvr-region", metavar="NAME_OR_MASK", help="the reference region for PET")
    preprocess.add_argument("--channels", **NAMES)
    preprocess.add_argument("--jobs", type=int, metavar="N", help="scans at a time (default: one per core)")

    resample = _command(commands, "resample", "Change the voxel size of scans that are already aligned.")
    resample.add_argument("table", metavar="TABLE")
    resample.add_argument("--out", required=True, metavar="DIR")
    resample.add_argument("--voxel-size", type=float, metavar="MM")
    resample.add_argument("--shape", type=int, nargs=3, metavar=("X", "Y", "Z"), help="instead of a voxel size")
    resample.add_argument("--mask", metavar="MNI_OR_IMAGE", help="one brain mask for all: mni, or an image")
    resample.add_argument("--channels", **NAMES)


def _add_run_commands(commands: Any) -> None:
    train = _command(
        commands,
        "train",
        "Train on healthy controls and fit the detectors. Repeat the command to resume.",
        "--data.subjects TABLE (required), --trainer.devices 4, --trainer.max_time 00:00:05:00 or --seed 1",
    )
    train.add_argument("--config", required=True, metavar="PRESET_OR_YAML")
    train.add_argument("--out", required=True, metavar="RUN", help="the run folder")

    fit = _command(commands, "fit", "Add a detector to a run, without training again.", "--detector.estimator.nu 0.1")
    fit.add_argument("run", metavar="RUN")
    fit.add_argument("--detector", required=True, metavar="NAME_OR_YAML", help="see `uad presets --detectors`")
    fit.add_argument("--name", help="what to call it (default: the preset's or file's name)")

    evaluate = _command(
        commands,
        "evaluate",
        "Write anomaly maps, metrics and a report.",
        "--trainer.devices 4 or --data.lesion_labels 1,2",
    )
    evaluate.add_argument("run", metavar="RUN_OR_CHECKPOINT")
    evaluate.add_argument("--subjects", metavar="TABLE", help="default: the run's own table")
    evaluate.add_argument("--out", metavar="DIR", help="default: RUN/evaluation")
    evaluate.add_argument("--split", choices=["test", "val"], help="the rows to score (default: test)")

    predict = _command(
        commands, "predict", "Write maps, clusters and reports for new scans.", "--evaluation.false_alarm_rate 0.1"
    )
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("scans", metavar="SCAN", nargs="*")
    predict.add_argument("--subjects", metavar="TABLE", help="instead of SCAN, for several channels")
    predict.add_argument("--out", required=True, metavar="DIR")
    predict.add_argument(
        "--register", action="store_true", help="the scans are raw: register them to the run's controls"
    )

    vaes = _command(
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

    for parser in (train, fit, evaluate, predict, vaes):
        parser.add_argument("--trust", action="store_true", help="allow class paths from other packages, and run them")


def _add_simulations(commands: Any) -> None:
    simulate = commands.add_parser("simulate", help="Make synthetic data.").add_subparsers(
        metavar="KIND", required=True
    )
    cohort = _command(simulate, "cohort", "Simulate controls, and patients with lesions.", function="simulate_cohort")
    cohort.add_argument("--modality", required=True, nargs="+", action="extend", choices=["t1", "flair", "pet"])
    cohort.add_argument("--out", required=True, metavar="DIR")
    cohort.add_argument("--controls", type=int, metavar="N")
    cohort.add_argument("--patients", type=int, metavar="N")
    cohort.add_argument("--voxel-size", type=float, metavar="MM")
    cohort.add_argument("--seed", type=int)

    dementia = _command(
        simulate, "hypometabolism", "Add dementias to a table's test controls.", function="simulate_hypometabolism"
    )
    dementia.add_argument("table", metavar="TABLE")
    dementia.add_argument("--out", required=True, metavar="DIR")
    dementia.add_argument("--disease", nargs="+", action="extend", help="AD (default), bvFTD, lvPPA, svPPA or PCA")
    dementia.add_argument("--severity", nargs="+", action="extend", type=float, help="the share lost (default: 0.3)")
    dementia.add_argument("--atlas", metavar="IMAGE", help="your own atlas, with --regions")
    dementia.add_argument("--regions", nargs="+", type=int, metavar="LABEL")
    dementia.add_argument("--mask", metavar="IMAGE", help="your own disease mask")
    dementia.add_argument("--sigma-mm", type=float, metavar="MM", help="the blur of the mask's edge (default: 5)")
    dementia.add_argument("--channel", help="the column to change, if there are several")


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The name of the function to call, and its arguments."""
    plain, overrides = _split_settings(argv)
    parsed, rest = build_parser().parse_known_args(plain)
    arguments = vars(parsed)
    if arguments["function"] == "predict" and not any(word.startswith("-") for word in rest):
        arguments["scans"] = [*arguments.get("scans", []), *rest]  # argparse misses those that follow a flag.
    elif rest:
        raise UserError(f"`uad {argv[0]}` does not take {' '.join(rest)}. See `uad {argv[0]} --help`.")
    function = arguments.pop("function")
    if "channels" in arguments:
        arguments["channels"] = ",".join(arguments["channels"]).split(",")
    if "overrides" in arguments:
        arguments["overrides"] = overrides
    elif overrides:
        raise UserError(f"`uad {argv[0]}` has no flag --{next(iter(overrides))}. See `uad {argv[0]} --help`.")
    return function, arguments


def _split_settings(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Take out `--a.b VALUE` and `--a.b=VALUE`, and where models are trained the setting `--seed`."""
    plain, overrides, words = [], {}, iter(argv)
    for word in words:
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not ("." in name or (name == "seed" and argv[0] in ("train", "compare-vaes"))):
            plain.append(word)
            continue
        overrides[name] = value if equals else next(words, "--")
        if not equals and overrides[name].startswith("--"):
            raise UserError(f"--{name} needs a value.")
    return plain, overrides
