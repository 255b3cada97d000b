"""A small set of lopsided photographs in the MVTec AD layout, written with Pillow alone."""

import numpy as np
from PIL import Image

SIZES = ((40, 56), (61, 37), (30, 44))
DEFECTS = {"stain": (1.0, 0.1, 0.1), "hole": (0.0, 0.0, 0.0)}


def texture(seed, size, grey=False):
    """`[rows, columns, 3]`, from 0 to 1."""
    noise = np.random.default_rng(seed).normal(0, 0.02, (*size, 1))
    return (0.5 if grey else np.array([0.45, 0.5, 0.55])) + noise * np.ones(3)


def defect_mask(size):
    """Towards the top right, with a second spot that touches the first only at a corner."""
    rows, columns = size
    mask = np.zeros(size, bool)
    mask[rows // 8 : rows // 3, columns // 2 : 3 * columns // 4] = True
    mask[rows // 3 : rows // 3 + 2, 3 * columns // 4 : 3 * columns // 4 + 2] = True
    return mask


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(np.clip(values, 0, 1) * 255).astype(np.uint8)).save(path, **options)
    return path


def write_set(folder):
    """Eight training pictures, of which the first is grey, three good test pictures, and two of each defect."""
    for index in range(8):
        save(folder / "train/good" / f"{index}.png", texture(index, SIZES[index % 3], grey=index == 0))
    for index, size in enumerate(SIZES):
        save(folder / "test/good" / f"{index}.jpg", texture(10 + index, size), quality=95)
    for number, (kind, colour) in enumerate(DEFECTS.items()):
        for index, size in enumerate(SIZES[number : number + 2]):
            image, mask = texture([20, number, index], size), defect_mask(size)
            image[mask] = colour
            save(folder / "test" / kind / f"{index}.png", image)
            save(folder / "ground_truth" / kind / f"{index}_mask.png", mask)
    return folder
