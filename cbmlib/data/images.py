"""Image collections, read lazily as RGB, and the square arrays that a backbone reads."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cbmlib.errors import CbmlibError

RESAMPLING = Image.Resampling.BILINEAR


class Images:
    """Images as the `x` of a `Split`. A file is read only when it is needed.

    Parameters
    ----------
    items : sequence of paths, or uint8 array of shape (rows, height, width[, channels])

    Examples
    --------
    >>> images = Images(np.zeros((5, 8, 8), np.uint8))
    >>> len(images), images.open(0).mode
    (5, 'RGB')
    """

    def __init__(self, items: Sequence[str | Path] | np.ndarray) -> None:
        in_memory = isinstance(items, np.ndarray) and items.dtype.kind not in "OU"
        self._items = np.asarray(items) if in_memory else np.array([*map(Path, items)], object)
        if in_memory and (self._items.dtype != np.uint8 or self._items.ndim not in (3, 4)):
            raise CbmlibError(
                "Images in memory must be uint8 of shape (rows, height, width[, channels]), "
                f"not {self._items.dtype} of shape {self._items.shape}."
            )

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, rows: np.ndarray | slice) -> "Images":
        return Images(self._items[rows])

    @property
    def paths(self) -> list[Path]:
        """The files, or none for images in memory."""
        return [item for item in self._items if isinstance(item, Path)]

    def open(self, row: int) -> Image.Image:
        """One image in RGB: upright, and on white where it is transparent."""
        item = self._items[row]
        if not isinstance(item, Path):
            return _to_rgb(Image.fromarray(item))
        try:
            with Image.open(item) as image:
                return _to_rgb(ImageOps.exif_transpose(image))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise _unreadable(item, error) from error

    def digest(self) -> str:
        """A hash of the content, so that moving the folder keeps it and editing a file does not."""
        digest = hashlib.sha256(str(self._items.shape).encode())
        for item in self._items:
            try:
                digest.update(item.read_bytes() if isinstance(item, Path) else item.tobytes())
            except OSError as error:
                raise _unreadable(item, error) from error
        return digest.hexdigest()


def existing_images(paths: Sequence[Path], listed_in: Path) -> Images:
    """Check that every file is there before any slow work starts."""
    missing = [path for path in paths if not path.is_file()]
    if missing:
        raise CbmlibError(
            f"{len(missing)} of the {len(paths)} images listed in {listed_in} are missing: "
            f"{', '.join(map(str, missing[:3]))}{' and more' if len(missing) > 3 else ''}. "
            "Restore them from the dataset's archive."
        )
    return Images(paths)


def _unreadable(path: Path, error: Exception) -> CbmlibError:
    return CbmlibError(
        f"The image {path} is missing or corrupt ({type(error).__name__}). "
        "Restore it from where you got it."
    )


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # convert() would clip 16-bit grey at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # hidden pixels may hold any colour
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def whole(images: Images, size: int) -> np.ndarray:
    """Each image resized without cropping, as uint8 of shape (rows, size, size, 3)."""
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
