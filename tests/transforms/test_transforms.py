from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from uad_lightning.core.channels import channel_contrast
from uad_lightning.models.segmenter.examples import Examples
from uad_lightning.transforms import scanner
from uad_lightning.transforms.anatomy import RandAtrophy, RandDeformation
from uad_lightning.transforms.crops import ControlMaps, Crops
from uad_lightning.transforms.diseases import RandDiseases
from uad_lightning.transforms.draws import Draws, blur
from uad_lightning.transforms.lesions import RandLesions

LEVELS = {"t1": (0.57, 0.15), "flair": (0.47, 0.1), "t2": (0.45, 1.2), "other": (0.5, 0.5)}
"""White matter and fluid."""


def crops(contrasts, count=200, side=14, mm=3.0):
    """White matter around a block of fluid, which lies where the right ventricle does."""
    axis = (torch.arange(side) - (side - 1) / 2) * mm
    position = torch.stack(torch.meshgrid(axis + 10, axis, axis + 12, indexing="ij")).expand(count, -1, -1, -1, -1)
    fluid = torch.zeros(side, side, side, dtype=torch.bool)
    fluid[5:9, 3:11, 5:9] = True
    images = torch.stack([torch.where(fluid, *LEVELS[one][::-1]) for one in contrasts]).expand(count, -1, -1, -1, -1)
    ones = torch.ones_like(images[:, :1])
    return Crops(images, ControlMaps(images, images * 0, ones, ones), position, [mm] * 3, contrasts), fluid


def plant(transform, healthy):
    torch.manual_seed(0)
    changed, labels = transform.paint(healthy, transform.place(healthy))
    assert 0 <= labels.min() < labels.max() <= 1
    return changed - healthy.images, labels


def test_blur_agrees_with_scipy():
    volume = torch.rand(2, 2, 5, 9, 7)
    total, weight = (ndimage.gaussian_filter(v, (0, 0, 1, 1, 1), mode="constant") for v in (volume, volume * 0 + 1))
    np.testing.assert_allclose(blur(volume, 1), total / weight, atol=2e-4)


def test_fields_have_unit_variance_and_their_width_in_millimetres():
    torch.manual_seed(0)
    field = Draws(torch.empty(400, 1, 12, 12, 12), [1, 2, 3]).field(torch.full((400,), 6.0))
    assert field.var() == pytest.approx(1, abs=0.1)
    for axis, mm in enumerate([1, 2, 3], start=2):
        product = (field.narrow(axis, 0, 9) * field.narrow(axis, 3, 9)).mean() / field.var()
        assert product == pytest.approx(np.exp(-((3 * mm) ** 2) / (4 * 6**2)), abs=0.04)


def test_lesions_favour_no_sign_and_no_side_and_are_labelled():
    change, labels = plant(RandLesions(("any",)), crops(["other"], 300)[0])
    darker, brighter = ((sign * change > 0.05).flatten(1).sum(1).gt(10).sum() for sign in (-1, 1))
    assert darker / brighter == pytest.approx(1, abs=0.25)
    assert labels[..., :7].sum() / labels.sum() == pytest.approx(0.5, abs=0.05)
    assert labels[change.abs() > 0.15].mean() > 0.85 > 0.05 > labels[change.abs() < 1e-3].mean()


@pytest.mark.parametrize(("direction", "sign"), [("darker", -1), ("brighter", 1)])
def test_a_stated_direction_labels_only_that_sign(direction, sign):
    change, labels = plant(RandLesions((direction,)), crops(["other"], 300)[0])
    assert labels[sign * change > 0.15].mean() > 0.85 > 0.1 > labels[sign * change < -0.15].mean()


@pytest.mark.parametrize(
    ("name", "contrast"),
    [("T1w", "t1"), ("T2w", "t2"), ("3DT2FLAIR", "flair"), ("T2_FLAIR", "flair"), ("T1map", "t2"), ("pet", "other")],
)
def test_a_channels_name_gives_its_contrast(name, contrast):
    assert channel_contrast(name) == contrast


@pytest.mark.parametrize("contrasts", [["t1"], ["t2"], ["t2", "t1"], ["t2", "flair"]])
def test_fluid_is_told_from_tissue_in_any_order_of_channels(contrasts):
    healthy, fluid = crops(contrasts)
    np.testing.assert_array_equal(healthy.fluid[0, 0] > 0.5, fluid)
    _, labels = plant(RandLesions(("any",) * len(contrasts)), healthy)
    assert labels[..., 6:8, 5:9, 6:8].mean() < 0.5 * labels[..., ~fluid].mean()
    beside = (
        RandAtrophy(prob=1, amount=(0.9, 0.9))(healthy.images, healthy)[0, :, 4, 7, 7] - healthy.images[0, :, 4, 7, 7]
    )
    assert beside.sign().tolist() == [1 if contrast == "t2" else -1 for contrast in contrasts]


@pytest.mark.parametrize("sides", [(30, 34), (12, 14, 16)])
def test_lesions_need_only_the_images_and_leave_the_background(sides):
    torch.manual_seed(0)
    images = torch.full((60, 2, *sides), 0.5)
    images[..., :4] = 0
    with torch.autocast("cpu"):
        changed, labels = RandLesions(("darker",))(images, (2, 2, 2), ["T1w", "FLAIR"])
    assert (changed.shape, labels.shape, labels.dtype) == (images.shape, (60, 1, *sides), torch.float32)
    assert not changed[..., :4].any() and not labels[..., :4].any()
    darkest = (changed - images).amin(1, keepdim=True)[..., 8:]
    assert labels[..., 8:][darkest < -0.15].mean() > 0.85 > 0.1 > labels[..., 8:][darkest > -1e-3].mean()


def test_ranks_that_split_a_batch_have_as_many_diseases_as_one_has(monkeypatch):
    counts, place = [], RandDiseases.place
    monkeypatch.setattr(RandDiseases, "place", lambda self, some: counts.append(len(some.images)) or place(self, some))
    for before in (0, 4):
        Examples.of(("any",), 0.625, 1, 0.3, 1)(crops(["t1"], 4)[0], before)
    assert sum(counts) == 5


def test_diseases_are_dark_on_t1_and_bright_on_flair_and_are_labelled():
    healthy, fluid = crops(["flair", "t1"])
    change, labels = plant(RandDiseases(infarct_share=0), healthy)
    flair, t1, labels = change[:, 0, ~fluid], change[:, 1, ~fluid], labels[:, 0, ~fluid]
    assert (t1[labels > 0.9] < -0.01).float().mean() > 0.9
    assert (flair[labels > 0.9] > 0.03).float().mean() > 0.9
    assert labels[flair > 0.2].mean() > 0.9 > 0.03 > labels[flair.abs() < 1e-3].mean()


def test_white_matter_lesions_gather_at_the_ventricles_and_spare_them():
    healthy, fluid = crops(["t1"], side=20)
    share = plant(RandDiseases(mass_prob=0), healthy)[1].mean(0)[0].numpy()
    distance = ndimage.distance_transform_edt(~fluid)
    assert share[fluid].max() == 0
    assert share[(distance > 0) & (distance < 2)].mean() > 1.5 * share[distance > 6].mean() > 0


def test_ventricles_grow_outwards():
    torch.manual_seed(0)
    healthy, fluid = crops(["t1"], 40)
    grown = RandDeformation(1, 1, (0, 0), 1, (0, 0), (5, 5), (0, 0))(healthy.images, healthy)
    assert replace(healthy, images=grown).fluid.sum() / 40 > 1.3 * fluid.sum()


@given(st.integers(0, 99), st.tuples(*[st.integers(2, 9)] * 3))
def test_thick_slices_keep_a_level_and_blur_one_axis(seed, shape):
    torch.manual_seed(seed)
    thicken = scanner.RandThickSlices(prob=1, thickness_mm=(4, 4))
    torch.testing.assert_close(thicken(torch.ones(3, 2, *shape)), torch.ones(3, 2, *shape))
    point = torch.zeros(1, 1, 9, 9, 9)
    point[..., 4, 4, 4] = 1
    spread = thicken(point)[0, 0].nonzero()
    assert sorted(len(axis.unique()) > 1 for axis in spread.T) == [False, False, True]


def test_changes_of_no_strength_change_nothing():
    healthy, _ = crops(["t1", "flair"], 4)
    examples = Examples.of(("any", "any"), 0.5, ageing=0, vessels=0, scanners=0)
    images = healthy.images
    for change in (examples.deformation, *examples.ageing, examples.vessels):
        images = change(images, healthy)
    for transform in examples.scanners:
        images = transform(images)
    torch.testing.assert_close(examples.rim(images, healthy), healthy.images, atol=1e-5, rtol=0)


@given(st.integers(0, 99), st.lists(st.sampled_from(list(LEVELS)), min_size=1, max_size=3), st.floats(0, 1))
def test_examples_are_finite_for_any_channels(seed, contrasts, disease_share):
    torch.manual_seed(seed)
    healthy, _ = crops(contrasts, 3)
    images, labels = Examples.of(("any",) * len(contrasts), disease_share, 2, 1, 2)(healthy)
    assert images.shape == healthy.images.shape and images.isfinite().all()
    assert 0 <= labels.min() <= labels.max() <= 1
