"""What tells patients from controls, scan by scan."""

from typing import Any

from uad_lightning.cli.parser import add_trust, command


def add(commands: Any) -> None:
    study = command(
        commands,
        "scan-study",
        "Tell patients from controls by their abnormal share of each brain region.",
        function="scan_study",
    )
    study.add_argument("runs", metavar="RUN", nargs="+", help="the folder of a study, a run or an evaluation")
    study.add_argument("--out", required=True, metavar="DIR")
    study.add_argument("--share", type=float, help="of the controls' voxels that the threshold marks (default: 0.02)")
    study.add_argument("--controls", choices=["train", "val", "calibration"], help="that set it (default: train)")
    study.add_argument("--atlas", metavar="NAME_OR_IMAGE", help="lobes (default), aal3, none, or an image of labels")
    study.add_argument("--region-names", metavar="TABLE", help="for an image: a table with index and name columns")
    add_trust(study)
