import numpy as np
import pytest
from scipy.spatial import Delaunay

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Scan
from uad_lightning.postprocess import Postprocess
from uad_lightning.postprocess.morphology import convex_hull

T1, FLAIR = (0, 0.15, 0.45, 0.65), (0, 0.1, 0.6, 0.48)


def anatomy():
    """A box of white matter in grey matter, with a ventricle and a sulcus one voxel wide."""
    tissue = np.zeros((18, 24, 28), np.uint8)
    tissue[1:-1, 1:-1, 1:-1] = 2
    tissue[4:-4, 4:-4, 4:-4] = 3
    tissue[5:12, 6:14, 6:15] = 1
    tissue[3:-3, 3:-3, 20] = 1
    return tissue


def kept(images, channels, tissue=None):
    mask = images[0] > 0
    grid = Grid(mask.shape, np.diag([2.0, 2, 2, 1]))
    image = (np.stack(images) + np.random.default_rng(0).normal(0, 0.02, mask.shape)) * mask
    scores = np.arange(mask.size, dtype=np.float32).reshape(mask.shape) + 5
    found = Postprocess(exclude_csf=True).filter(scores, Scan("sub-1", image, mask, grid, grid), channels, tissue)
    assert set(found[found != scores]) == {scores[mask].min()}
    return (found == scores) & (found > found.min())


@pytest.mark.parametrize(
    ("channel", "levels", "given"), [("T1w", T1, False), ("flair", FLAIR, False), ("pet", T1, True), ("T1w", T1, True)]
)
def test_the_ventricle_and_the_rim_go_and_a_thin_sulcus_stays(channel, levels, given):
    found = kept([np.take(levels, anatomy())], [channel], anatomy() if given else None)
    assert not found[6:11, 7:13, 7:14].any()
    expected = np.zeros(found.shape, bool)
    expected[2:-2, 2:-2, 2:-2] = True
    expected[5:12, 6:14, 6:15] = found[5:12, 6:14, 6:15]
    np.testing.assert_array_equal(found, expected)


def test_a_lesion_that_is_dark_on_t1_is_saved_by_flair():
    t1, flair = np.take(T1, anatomy()), np.take(FLAIR, anatomy())
    t1[6:11, 16:21, 6:11], flair[6:11, 16:21, 6:11] = 0.15, 1.2
    assert not kept([t1], ["T1w"])[8, 18, 8]
    both = kept([t1, flair], ["T1w", "FLAIR"])
    assert both[8, 18, 8]
    assert not both[8, 10, 10]


def test_one_slice_is_not_worn_away():
    found = kept([np.take(T1, anatomy())[8:9]], ["T1w"])
    assert found[0, [18, 10, 1], 10].tolist() == [True, False, False]


def test_what_cannot_work_is_explained():
    image = np.take(T1, anatomy())
    with pytest.raises(UserError, match=r"needs a T1 or FLAIR channel.*sub-1 has only T2w, pet.*tissue column"):
        kept([image, image], ["T2w", "pet"])
    with pytest.raises(UserError, match="label 3 is the darkest class, but 1 must be CSF"):
        kept([image], ["T1w"], np.take([0, 3, 1, 2], anatomy()))
    with pytest.raises(UserError, match="leaves nothing of sub-1"):
        kept([image], ["pet"], anatomy() * 0)


@pytest.mark.parametrize("seed", range(4))
def test_the_hull_agrees_with_a_triangulation(seed):
    mask = np.random.default_rng(seed).random((7, 8, 9)) < 0.04
    inside = Delaunay(np.argwhere(mask)).find_simplex(np.argwhere(mask | ~mask), tol=1e-9) >= 0
    np.testing.assert_array_equal(convex_hull(mask).ravel(), inside)
