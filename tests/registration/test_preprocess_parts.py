import json
import subprocess
import sys

import deepbet
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from uad_lightning import UserError
from uad_lightning.core.channels import has_bias_field
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.images import write_volume
from uad_lightning.processes.threads import torch_threads
from uad_lightning.registration import Recipe, anchor_channel
from uad_lightning.registration.brain import begin_extraction, extract_brain, stripped_brain
from uad_lightning.registration.quality import Quality, correlation_ratio, dice
from uad_lightning.registration.recipe import ReferenceRegion
from uad_lightning.registration.sampling import Image, Warp
from uad_lightning.simulation import CohortSimulator


def grid(shape, size):
    return Grid(shape, np.diag([size, size, size, 1.0])[:, [2, 1, 0, 3]])


@pytest.fixture(scope="module")
def brain():
    return np.pad(CohortSimulator(["t1"], 4).subject(0, False).images["T1w"], 5)


def head(brain, skull):
    depth = ndimage.distance_transform_edt(brain == 0)
    return brain + np.select([depth == 0, depth < 2.5, depth < 4.5], [0, skull, 160]).astype(np.float32)


def test_importing_the_package_needs_no_extra():
    code = "import sys, uad_lightning.registration; assert not {'ants', 'deepbet', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_names_choose_the_anchor_and_bias_correction():
    assert anchor_channel(["pet", "T1map", "FLAIR", "t1"]) == "t1"
    assert anchor_channel(["pet", "FLAIR", "T2w"]) == "FLAIR"
    assert anchor_channel(["FA", "MD"]) == "FA"
    assert all(map(has_bias_field, ["T1w", "T1", "t2_flair", "PDw"]))
    assert not any(map(has_bias_field, ["pet", "FDG_PET", "FA", "T1map", "T1_map", "dwi_ADC", "image"]))


def test_a_stripped_brain_is_its_own_mask_with_holes_filled(brain):
    holed = brain.copy()
    holed[25:28, 30:33, 25:28] = 0
    np.testing.assert_array_equal(stripped_brain(Image(holed, grid(brain.shape, 4))), brain > 0)


@pytest.mark.parametrize("size", [4, 3], ids=["adult", "as small as a brain"])
@pytest.mark.parametrize("skull", [0, 15])
def test_a_head_on_a_zero_background_is_not_stripped(brain, size, skull):
    assert stripped_brain(Image(head(brain, skull), grid(brain.shape, size))) is None


def test_the_brain_in_a_head_is_the_one_that_deepbet_finds(brain):
    extractor = deepbet.BrainExtraction(no_gpu=True)
    image = np.pad(head(brain, 15), ((0, 3), (6, 0), (9, 0)))
    found = extract_brain(Image(image, grid(image.shape, 4)))
    assert dice(found, np.pad(brain > 0, ((0, 3), (6, 0), (9, 0)))) > 0.85
    assert dice(found, extractor.postprocess(extractor.run_model(image.T.copy()) > 0.5).T) > 0.9995


def test_a_mask_that_was_begun_early_serves_only_its_own_head(brain, tmp_path, monkeypatch):
    image, asked = Image(head(brain, 15), grid(brain.shape, 4)), []
    write_volume(tmp_path / "head.nii", image.data, image.grid)
    monkeypatch.setattr("uad_lightning.registration.deepbet.brain_mask", lambda data: asked.append(1) or brain > 0)
    for file, factor, calls in (("head.nii", 1, 1), ("head.nii", 2, 2), ("missing.nii", 1, 1)):
        asked.clear()
        with torch_threads(2):
            begin_extraction(tmp_path / file)
        np.testing.assert_array_equal(extract_brain(Image(factor * image.data, image.grid)), brain > 0)
        assert len(asked) == calls


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from([(1, "f4"), (0, "f4"), (0, "i4"), (0, "?")]), st.sampled_from([0, 1]))
def test_sampling_and_blurring_agree_with_scipy_on_the_whole_grid(seed, kind, fill):
    rng, (order, dtype) = np.random.default_rng(seed), kind
    data = np.pad(rng.uniform(0, 9, (5, 6, 7)), rng.integers(0, 8, (3, 2)), constant_values=fill).astype(dtype)
    image, matrix = Image(data, Grid(data.shape, np.eye(4))), np.eye(4)
    matrix[:3] += rng.normal(0, (0.2, 0.2, 0.2, 2), (3, 4))
    expected = ndimage.affine_transform(data, matrix, 0, (9, 12, 14), order=order, mode="grid-constant", cval=fill)
    found = image.sample(Grid((9, 12, 14), np.eye(4)), [matrix], order, fill)
    assert found.dtype == data.dtype
    np.testing.assert_allclose(found, expected, atol=1e-5)
    blurred = ndimage.gaussian_filter(data.astype(np.float32), np.sqrt(8) / 2.355, truncate=3)
    np.testing.assert_array_equal(image.blurred(3).data, blurred)


def test_stripes_do_not_alias_on_a_coarser_grid():
    stripes = np.broadcast_to(np.arange(40) % 2, (40, 40, 40)).astype(np.float32)
    coarse = Image(stripes, grid(stripes.shape, 1)).resample(grid((10, 10, 10), 4))
    np.testing.assert_allclose(coarse[1:, 1:, 1:], 0.5, atol=0.02)


def test_labels_are_never_averaged():
    labels = np.ones((8, 8, 8), np.int32)
    labels[..., 4:] = 3
    assert set(np.unique(Image(labels, grid(labels.shape, 2)).resample_labels(grid((9, 9, 9), 1.4)))) == {1, 3}


def test_a_warp_moves_points_in_world_millimetres_and_fills_beyond():
    lattice = grid((4, 5, 6), 2)
    ramp = np.broadcast_to(np.arange(6, dtype=np.float32), lattice.shape)
    field = np.zeros((3, *lattice.shape), np.float32)
    field[0] = 4
    moved = Image(ramp, lattice).sample(lattice, [Warp(field, lattice)], fill=-1)
    np.testing.assert_allclose(moved[2, 2], [2, 3, 4, 5, -1, -1])


def test_the_correlation_ratio_is_r_for_a_line_and_ignores_contrast():
    x, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    assert correlation_ratio(x + noise, -np.exp(x)) == pytest.approx(0.5**0.5, abs=0.02)
    assert correlation_ratio(noise, x) < 0.05


def test_a_recipe_carries_its_reference_region_through_json():
    mask = np.random.default_rng(0).random((3, 5, 7)) > 0.5
    recipe = Recipe("nonlinear", True, ReferenceRegion.of(Image(mask, grid(mask.shape, 2))))
    again = Recipe.from_json(json.loads(json.dumps(recipe.to_json())))
    assert again == recipe
    np.testing.assert_array_equal(again.suvr_region.mask().data, mask)


@pytest.mark.parametrize("stored", [[], {}, {"suvr_region": None, "new": 1}, {"suvr_region": {"shape": [1]}}])
def test_a_damaged_recipe_is_refused(stored):
    with pytest.raises(UserError, match="recipe is damaged"):
        Recipe.from_json(stored)


def test_a_cohort_from_elsewhere_gets_the_default_recipe(tmp_path):
    assert Recipe.of([ScanRecord("a", {"T1w": tmp_path / "a.nii"})]) == Recipe("affine", bias_correction=False)


def test_a_score_just_under_its_limit_is_not_shown_as_equal_to_it():
    assert "is 0.39 where at least 0.4 is" in str(Quality(similarity=0.398, overlap=0.9, stretch=1))
