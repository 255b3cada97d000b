"""The command that looks inside one evaluated run."""

from typing import Any

from uad_lightning.cli.parser import add_trust, command


def add(commands: Any) -> None:
    analyse = command(commands, "analyse", "Plot lesions' scores against size and intensity, histograms, and latents.")
    analyse.add_argument("run", metavar="RUN", help="a run that has been evaluated")
    analyse.add_argument("--out", required=True, metavar="DIR")
    analyse.add_argument("--evaluation", metavar="DIR", help="default: RUN/evaluation")
    analyse.add_argument("--patient", metavar="ID[_SESSION]", help="whose latents to plot by label")
    analyse.add_argument("--no-umap", dest="umap", action="store_false", help="leave out the plots of latents")
    add_trust(analyse)
