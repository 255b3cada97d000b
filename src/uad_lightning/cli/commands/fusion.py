"""The command that fuses runs."""

from typing import Any

from uad_lightning.cli.parser import add_trust, command


def add(commands: Any) -> None:
    fuse = command(
        commands,
        "fuse",
        "Evaluate the mean of several runs' calibrated maps, such as those of two modalities.",
        "--evaluation.false_alarm_rate 0.1 or --data.lesion_labels 1,2",
    )
    fuse.add_argument("runs", metavar="RUN", nargs="+", help="the first gives the images that are shown, and the masks")
    fuse.add_argument("--out", required=True, metavar="DIR")
    each: dict[str, Any] = {"nargs": "+", "action": "extend"}
    fuse.add_argument(
        "--detector", metavar="NAME", help="one for all runs, or one each (default: the calibrated one)", **each
    )
    fuse.add_argument("--subjects", metavar="TABLE", help="one for all runs, or one each (default: their own)", **each)
    fuse.add_argument("--split", choices=["test", "val"], help="the rows to score (default: test)")
    add_trust(fuse)
