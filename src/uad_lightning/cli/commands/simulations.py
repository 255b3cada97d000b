"""Commands that make synthetic data."""

from typing import Any

from uad_lightning.cli.parser import command


def add(commands: Any) -> None:
    simulate = commands.add_parser("simulate", help="Make synthetic data.").add_subparsers(
        metavar="KIND", required=True
    )
    cohort = command(simulate, "cohort", "Simulate controls, and patients with lesions.", function="simulate_cohort")
    cohort.add_argument("--modality", required=True, nargs="+", action="extend", choices=["t1", "flair", "pet"])
    cohort.add_argument("--out", required=True, metavar="DIR")
    cohort.add_argument("--controls", type=int, metavar="N")
    cohort.add_argument("--patients", type=int, metavar="N")
    cohort.add_argument("--voxel-size", type=float, metavar="MM")
    cohort.add_argument("--seed", type=int)

    dementia = command(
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

    lesions = command(simulate, "lesions", "Plant lesions in a table's test controls.", function="simulate_lesions")
    lesions.add_argument("table", metavar="TABLE")
    lesions.add_argument("--out", required=True, metavar="DIR")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    lesions.add_argument("--masks", **several, metavar="FOLDER_OR_IMAGE", help="real outlines (default: random ones)")
    lesions.add_argument("--kind", **several, help="darker, brighter, texture or mass (default: all)")
    lesions.add_argument("--size", **several, help="small, medium or large (default: all)")
    lesions.add_argument("--contrast", **several, type=float, help="as shares (default: 0.2 0.35 0.6)")
    lesions.add_argument("--variants", type=int, metavar="N", help="patients per control and kind (default: 1)")
    lesions.add_argument("--no-scanner-changes", dest="scanner_changes", action="store_false")
    lesions.add_argument("--seed", type=int)
    lesions.add_argument("--split", choices=["test", "val"], help="whose controls get them (default: test)")
