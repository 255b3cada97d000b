"""deepbet's brain mask (Fisch et al. 2024): one network finds the brain's box, and another the brain within it."""

import numpy as np
import torch

from uad_lightning.processes.threads import torch_threads
from uad_lightning.registration import extras
from uad_lightning.registration.linknet import LinkNet

COARSE, FINE = (128,) * 3, (256,) * 3
BOX_MARGIN = 0.1
WINDOW = (0.005, 0.995)
MEAN, DEVIATION = 0.449, 0.226


def brain_mask(head: np.ndarray) -> np.ndarray:
    """What deepbet's `run_model` and `postprocess` give for `head` `[z, y, x]`. It is empty if they find nothing."""
    deepbet = extras.load("deepbet")
    extractor = deepbet.BrainExtraction(no_gpu=True)
    coarse, fine = (LinkNet(one.state_dict()) for one in (extractor.bbox_model, extractor.model))
    largest = deepbet.utils.keep_largest_connected_component
    mask, small = np.zeros(head.shape, bool), _resized(head, COARSE)
    low, high = np.quantile(small, WINDOW).tolist()
    if low == high:
        return mask
    try:
        with torch_threads(1):  # so that the mask does not depend on the number of cores
            found = torch.from_numpy(largest(coarse(_normalised(small, low, high)))).float()
            box = extractor.bbox = extractor.get_bbox_with_margin(found, head.shape, BOX_MARGIN)
            brain = fine(_normalised(_resized(head[box], FINE), low, high))
        mask[box] = _resized(brain, head[box].shape)
        return np.asarray(extractor.postprocess(mask))
    except (AssertionError, ValueError):  # its two ways of finding nothing
        return np.zeros_like(mask)


def _resized(data: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A copy, from the nearest voxels."""
    for axis in reversed(range(3)):
        scale = np.float32(data.shape[axis] / shape[axis])
        data = data.take(((np.arange(shape[axis], dtype=np.float32) + 0.5) * scale).astype(int), axis)
    return data


def _normalised(data: np.ndarray, low: float, high: float) -> np.ndarray:
    """In place."""
    values = torch.from_numpy(data).clamp_(low, high).sub_(low).div_(high - low)
    values.sub_(values.mean()).mul_(DEVIATION / values.std()).add_(MEAN)
    return data
