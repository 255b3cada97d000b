import numpy as np
import pytest
import torch

from uad_lightning.config.run import load_config
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan, ScanRecord
from uad_lightning.detectors import DirectedResidual, ResidualZScore, ScanView
from uad_lightning.scoring.fitting import pairing_faults

GRID = Grid((4, 5, 30), np.diag([4.0, 4, 4, 1]))
MASK = np.ones(GRID.shape, bool)


class Ones:
    def reconstruct(self, image, region):
        return torch.ones(int(region.mask.sum()), len(image))


@pytest.mark.parametrize(
    ("channel", "darker", "brighter", "smooth"),
    [("pet", 4, 2, True), ("FDG", 4, 2, True), ("amyloid", 2, 4, True), ("AV1451", 2, 4, True), ("T1w", 4, 4, False)],
)
def test_the_channel_s_name_gives_the_direction(channel, darker, brighter, smooth):
    """The controls' deviation is 0.1, and the scan's halves lie four of them below and above."""
    images = np.float32([0.9, 1, 1.1]).reshape(3, 1, 1, 1, 1) * MASK
    image = np.where(np.arange(30) < 15, 0.6, 1.4).astype(np.float32) * MASK[None]
    detector = DirectedResidual()
    (fit,) = detector.shards(Ones(), Cohort(images, MASK * 3, GRID, (channel,)), 0)
    scores = detector.score(ScanView(Scan("a", image, MASK, GRID, GRID), Ones(), 0), [fit()]).reshape(GRID.shape)[2, 2]
    assert scores[[0, -1]] == pytest.approx([darker, brighter], rel=1e-4)
    assert (2.5 < scores[14] < 3.5) == smooth


def test_the_short_presets_use_it_even_without_val_controls_and_the_paper_s_does_not():
    short, paper = (load_config(name, {"data.subjects": "t.tsv"}).detectors for name in ("vae3d/ae", "paper/vae3d"))
    assert short["default"].kind is DirectedResidual
    assert not issubclass(paper["default"].kind, ResidualZScore)
    assert paper["default"].settings == {"residual": "absolute"}
    records = [ScanRecord(name, {}, split="train", group="control") for name in "abc"]
    assert pairing_faults(short, Ones(), records) == []


@pytest.mark.parametrize(("channel", "expected"), [("T1w", [2, 1]), ("FLAIR", [1, 2]), ("SWI", [2, 2])])
def test_directed_mri_halves_a_change_against_the_usual_direction_of_lesions(channel, expected):
    class Blank:
        def reconstruct(self, image, region):
            return torch.zeros(2, 1)

    grid, brain, detector = Grid((1, 1, 2), np.eye(4)), np.ones((1, 1, 2), bool), DirectedResidual(directed_mri=True)
    controls = Cohort(np.float32([4, 5, 6]).reshape(3, 1, 1, 1, 1) * brain, 3 * brain, grid, (channel,))
    view = ScanView(Scan("s", np.float32([[[[3, 7]]]]), brain, grid, grid), Blank(), 0)
    assert detector.score(view, [fit() for fit in detector.shards(Blank(), controls, 0)]) == pytest.approx(expected)
