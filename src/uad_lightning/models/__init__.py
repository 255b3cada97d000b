"""The LightningModules, and the parts of their losses. Stored configs name them by these short paths."""

from uad_lightning.models.base import Losses, Model
from uad_lightning.models.jeanzad import JeanZAD
from uad_lightning.models.patch import PatchAutoEncoder
from uad_lightning.models.siamese import SiameseAutoEncoder
from uad_lightning.models.vae.adversaries import Adversary, FactorAdversary, PriorAdversary, VolumeAdversary
from uad_lightning.models.vae.distances import Distance, SquaredError, StructuralDissimilarity
from uad_lightning.models.vae.model import VolumeAutoEncoder
from uad_lightning.models.vae.parts import Code, Pass, Terms
from uad_lightning.models.vae.posteriors import (
    AutoregressivePosterior,
    GaussianPosterior,
    LinearFlowPosterior,
    PointPosterior,
    Posterior,
    QuantizedPosterior,
)
from uad_lightning.models.vae.priors import Prior, StandardPrior, VampPrior
from uad_lightning.models.vae.reductions import ImportanceWeighting, Reduction
from uad_lightning.models.vae.regularisers import (
    DecoderGradientPenalty,
    DecoderWeightPenalty,
    InfoDivergence,
    KLDivergence,
    MeanDiscrepancy,
    NoRegulariser,
    Regulariser,
    TotalCorrelation,
)

__all__ = [
    "Adversary",
    "AutoregressivePosterior",
    "Code",
    "DecoderGradientPenalty",
    "DecoderWeightPenalty",
    "Distance",
    "FactorAdversary",
    "GaussianPosterior",
    "ImportanceWeighting",
    "InfoDivergence",
    "JeanZAD",
    "KLDivergence",
    "LinearFlowPosterior",
    "Losses",
    "MeanDiscrepancy",
    "Model",
    "NoRegulariser",
    "Pass",
    "PatchAutoEncoder",
    "PointPosterior",
    "Posterior",
    "Prior",
    "PriorAdversary",
    "QuantizedPosterior",
    "Reduction",
    "Regulariser",
    "SiameseAutoEncoder",
    "SquaredError",
    "StandardPrior",
    "StructuralDissimilarity",
    "Terms",
    "TotalCorrelation",
    "VampPrior",
    "VolumeAdversary",
    "VolumeAutoEncoder",
]
