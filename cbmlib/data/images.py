"""Image collections, read lazily and always as RGB."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cbmlib.errors import CbmlibError


class Images:
    """Files on disk, or a uint8 array of shape (rows, height, width[, channels])."""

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
