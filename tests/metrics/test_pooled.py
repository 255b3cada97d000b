import math
import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from uad_lightning.metrics import Truth
from uad_lightning.metrics.pooled import pooled_metrics


def picture(seed, share, levels, shape=None):
    rng = np.random.default_rng(seed)
    lesion = rng.random(shape or rng.integers(5, 20, 2)) < share
    lesion[0, :2] = share > 0, False
    return lesion, np.rint((rng.normal(size=lesion.shape) + lesion) * levels).astype(np.float32)


def load(*arguments):
    lesion, scores = picture(*arguments)
    return Truth(lesion), scores


def region_weights(lesion):
    regions = ndimage.label(lesion, np.ones((3, 3)))[0]
    return np.where(lesion, 1 / np.bincount(regions.ravel())[regions], 1).ravel()


@given(st.integers(0, 999), st.integers(1, 4), st.integers(0, 3), st.sampled_from([1, 1e4]), st.integers(1, 200))
def test_it_agrees_with_scikit_learn_however_few_pixels_are_held(seed, marked, healthy, levels, held):
    specs = [([seed, index], 0.2 * (index < marked), levels) for index in range(marked + healthy)]
    lesions, maps = zip(*(picture(*spec) for spec in specs), strict=True)
    truth, scores = (np.concatenate([each.ravel() for each in arrays]) for arrays in (lesions, maps))
    precision, recall, _ = precision_recall_curve(truth, scores)
    expected = {
        "aupr": average_precision_score(truth, scores),
        "best_dice": np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12)),
        "prevalence": truth.mean(),
    }
    for name, weights in (("auroc", None), ("aupro", np.concatenate(list(map(region_weights, lesions))))):
        expected[name] = roc_auc_score(truth, scores, sample_weight=weights)
        expected[f"{name}30"] = 0.15 + 0.85 * (2 * roc_auc_score(truth, scores, sample_weight=weights, max_fpr=0.3) - 1)
    loaders = [partial(load, *spec) for spec in specs]
    assert pooled_metrics(loaders[:marked], loaders[marked:], held) == pytest.approx(expected)
    assert pooled_metrics(loaders, held=held) == pytest.approx(expected)


@pytest.mark.parametrize("lesion", [np.zeros((3, 4), bool), np.ones((3, 4), bool)])
def test_one_class_alone_is_undefined(lesion):
    assert all(map(math.isnan, pooled_metrics([lambda: (Truth(lesion), np.ones((3, 4)))]).values()))


def test_memory_does_not_grow_with_the_number_of_pictures():
    def peak(count):
        tracemalloc.start()
        pooled_metrics([partial(load, index, 0.1, 1e4, (100, 100)) for index in range(count)], held=3000)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(24) < 1.3 * peak(8)
