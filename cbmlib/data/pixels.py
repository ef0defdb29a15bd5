"""Images as square uint8 arrays: whole, or as the random views that training sees."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps

from cbmlib.data.images import Images

RESAMPLING = Image.Resampling.BILINEAR


def whole(images: Images, size: int) -> np.ndarray:
    """(rows, size, size, 3), resized without cropping."""
    return _stacked(lambda row: images.open(row).resize((size, size), RESAMPLING), len(images))


def augmented(images: Images, size: int, seed: int) -> np.ndarray:
    """A random crop of each image, mirrored half of the time.

    torchvision's transforms draw from one global generator, and so cannot be spread over threads.
    """

    def view(row: int) -> Image.Image:
        image, rng = images.open(row), np.random.default_rng([seed, row])
        crop = image.resize((size, size), RESAMPLING, _random_box(*image.size, rng))
        return ImageOps.mirror(crop) if rng.random() < 0.5 else crop

    return _stacked(view, len(images))


def _random_box(
    width: int, height: int, rng: np.random.Generator
) -> tuple[float, float, float, float]:
    """As in RandomResizedCrop: 8% to all of the area, with sides of at most 4 to 3."""
    for _ in range(10):
        area, ratio = width * height * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        across, down = (area * ratio) ** 0.5, (area / ratio) ** 0.5
        if across <= width and down <= height:
            left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
            break
    else:
        across, down = min(width, height * 4 / 3), min(height, width * 4 / 3)
        left, top = (width - across) / 2, (height - down) / 2
    return left, top, min(left + across, width), min(top + down, height)


def _stacked(picture: Callable[[int], Image.Image], rows: int) -> np.ndarray:
    with ThreadPoolExecutor() as pool:  # Pillow decodes and resizes outside the GIL
        return np.stack([*pool.map(lambda row: np.asarray(picture(row)), range(rows))])
