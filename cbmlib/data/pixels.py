"""Images as square uint8 arrays: whole, or as the random views that training sees."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from cbmlib.data.images import Images

RESAMPLING = Image.Resampling.BILINEAR


def whole(images: Images, size: int) -> np.ndarray:
    """(rows, size, size, 3), resized without cropping."""

    def resized(row: int) -> np.ndarray:
        return np.asarray(images.open(row).resize((size, size), RESAMPLING))

    with ThreadPoolExecutor() as pool:
        return np.stack([*pool.map(resized, range(len(images)))])


def augmented(images: Images, size: int) -> np.ndarray:
    """A random crop of each image, mirrored half of the time. PyTorch's seed fixes them."""
    from torchvision.transforms import v2  # slow to import

    view = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()])
    with ThreadPoolExecutor() as pool:  # only the decoding: random draws must keep their order
        return np.stack([view(image) for image in pool.map(images.open, range(len(images)))])
