"""Image collections, read lazily as RGB, and the square arrays that a backbone reads."""

import hashlib
import io
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps, ImageSequence

from cbmlib.data.foreign_images import refuse_foreign_image
from cbmlib.errors import CbmlibError

BILINEAR = Image.Resampling.BILINEAR
CHANNELS = ((), (1,), (2,), (3,), (4,))
MEASURED = 256  # images, for the range of a collection's deep pixels
DECODING_ERRORS = (
    EOFError,
    OSError,
    SyntaxError,
    TypeError,
    ValueError,
    Image.DecompressionBombError,
)
SUBFILE_TYPE, PREVIEW_OR_MASK = 254, 0b101  # a tag of TIFF, and two of its bits
Range = tuple[float, float]  # the values of black and of white


class Images:
    """Images as the `x` of a `Split`. A file is read only when it is needed.

    Parameters
    ----------
    items : paths, files' bytes, or a uint8 array of shape (rows, height, width[, channels])

    Examples
    --------
    >>> images = Images(np.zeros((5, 8, 8), np.uint8))
    >>> len(images), images.open(0).mode
    (5, 'RGB')
    """

    def __init__(self, items: Sequence[str | Path | bytes] | np.ndarray) -> None:
        if not isinstance(items, np.ndarray) or items.dtype.kind in "OU":
            self._items = np.array([i if isinstance(i, bytes) else Path(i) for i in items], object)
        elif items.dtype != np.uint8 or items.ndim < 3 or items.shape[3:] not in CHANNELS:
            raise CbmlibError(
                "Images in memory must be uint8 of shape (rows, height, width[, channels]), "
                f"not {items.dtype} of shape {items.shape}."
            )
        else:
            self._items = np.asarray(items[..., 0] if items.shape[3:] == (1,) else items)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, rows: np.ndarray | slice) -> "Images":
        return Images(self._items[rows])

    @property
    def paths(self) -> list[Path]:
        """The files, or none for images in memory."""
        return [item for item in self._items if isinstance(item, Path)]

    def open(
        self, row: int, pixel_range: Range | None = None, first_frame_on_white: bool = False
    ) -> Image.Image:
        """Return one image in RGB: upright, and on a plain background where it is transparent.

        Pixels of more than 8 bits are scaled by `pixel_range`, or else by this collection's. A file
        of several frames is refused. With `first_frame_on_white`, it gives its first, and every
        background is white: the models of earlier releases were trained so.
        """
        image = self._read(row, first_frame_on_white)
        if isinstance(image, np.ndarray):
            black, white = pixel_range or self.pixel_range or _range_of([_extremes(image)])
            levels = (np.nan_to_num(image, nan=black) - black) * 255 / (white - black)
            image = Image.fromarray((levels + 1e-3).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:  # hidden pixels may hold any colour
            image = image.convert("RGBA")
            colour = "white" if first_frame_on_white else _background(image)
            image = Image.alpha_composite(Image.new("RGBA", image.size, colour), image)
        return image.convert("RGB")

    @cached_property
    def pixel_range(self) -> Range | None:
        """Of the deep images, if there are any. They share it, so that a dark one stays dark."""

        def extremes(row: int) -> Range | None:
            return _extremes(image) if isinstance(image := self._read(row), np.ndarray) else None

        with ThreadPoolExecutor() as pool:
            ranges = [
                *filter(None, pool.map(extremes, range(0, len(self), 1 + len(self) // MEASURED)))
            ]
        return _range_of(ranges) if ranges else None

    def digest(self) -> str:
        """A hash of the content, so that moving the folder keeps it and editing a file does not."""
        digest = hashlib.sha256(str(self._items.shape).encode())
        for item in self._items:
            try:
                digest.update(item.read_bytes() if isinstance(item, Path) else bytes(item))
            except OSError as error:
                raise _unreadable(item, error) from error
        return digest.hexdigest()

    def _read(self, row: int, allow_frames: bool = False) -> Image.Image | np.ndarray:
        """An array of floats if its pixels are deep."""
        item = self._items[row]
        if isinstance(item, np.ndarray):
            return Image.fromarray(item)
        name, content = (str(item) if isinstance(item, Path) else "An image in the table"), b""
        try:
            content = item.read_bytes() if isinstance(item, Path) else item
            frames = 1 if allow_frames else _count_frames(content)
            image = _decoded(content)
        except DECODING_ERRORS as error:
            if content:
                refuse_foreign_image(name, content)
            raise _unreadable(item, error) from error
        if frames > 1:
            raise CbmlibError(
                f"{name} has {frames} pages or frames, and a model reads one image for each row. "
                "Save the one that you mean, and name the new files in the table: "
                "image = PIL.Image.open(path); image.seek(PAGE); image.save(path + '.tif')"
            )
        return image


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


def _unreadable(item: Path | bytes, error: Exception) -> CbmlibError:
    which = f"The image {item} is missing or" if isinstance(item, Path) else "An image's bytes are"
    return CbmlibError(
        f"{which} corrupt ({type(error).__name__}). Restore it from where you got it."
    )


def _count_frames(content: bytes) -> int:
    """Count a file's pictures. Previews, masks and layers belong to the main one."""
    image: Any = Image.open(io.BytesIO(content))
    if image.format in ("MPO", "PSD"):  # a camera's JPEG with a preview, and Photoshop's layers
        return 1
    if image.format == "TIFF":
        pages: Any = ImageSequence.Iterator(image)
        return sum(not page.tag_v2.get(SUBFILE_TYPE, 0) & PREVIEW_OR_MASK for page in pages)
    return getattr(image, "n_frames", 1)


def _background(image: Image.Image) -> str:
    """Choose black, which adds no light to a scan, unless the image is a drawing in dark ink.

    A drawing's shape is in its transparency: it has thin strokes, or else one flat colour.
    """
    grey, opacity = np.moveaxis(np.asarray(image.convert("LA")), 2, 0)
    if not opacity.any():
        return "white"
    is_solid = opacity > opacity.max() / 2
    shades = grey[is_solid]
    if shades.mean() >= 128:
        return "black"
    # Parts that were cut out of a scan are broad, and have many shades.
    inner = Image.fromarray(is_solid.astype(np.uint8)).filter(ImageFilter.MinFilter(5))
    is_broad = np.count_nonzero(np.asarray(inner)) > len(shades) / 4
    if is_broad and np.sort(np.bincount(shades))[-4:].sum() < len(shades) / 2:
        return "black"
    extent = is_solid.any(0).sum() * is_solid.any(1).sum()
    has_strokes = len(shades) < extent / 2
    # A flat grey that fills most of the frame is a dim scan, and still shows on black.
    is_silhouette = shades.std() < 2 and (shades.mean() < 8 or is_solid.mean() < 0.5)
    return "white" if has_strokes or is_silhouette else "black"


def _decoded(content: bytes) -> Image.Image | np.ndarray:
    image: Any = Image.open(io.BytesIO(content))
    if image.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(image), float)
    modes = [tile.args if isinstance(tile.args, str) else str(tile.args) for tile in image.tile]
    if not any("RGB;16" in mode for mode in modes):
        return ImageOps.exif_transpose(image)
    # Pillow keeps only the high byte of a 16-bit colour. In the other byte order, that is the low.
    low: Any = Image.open(io.BytesIO(content))
    low.tile = [tile._replace(args=_other_order(tile.args)) for tile in low.tile]
    upper, lower = (np.asarray(ImageOps.exif_transpose(part), float) for part in (image, low))
    return 256 * upper + lower


def _other_order(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return _other_order(arguments[0]), *arguments[1:]
    order = sys.byteorder[0].upper() if arguments.endswith("N") else arguments[-1]
    return arguments[:-1] + ("B" if order == "L" else "L")


def _extremes(pixels: np.ndarray) -> Range:
    """Without a few dead or hot pixels."""
    finite = pixels[np.isfinite(pixels)]
    low, high = np.quantile(finite if finite.size else 0, [0.001, 0.999], method="nearest")
    return (low, high) if low < high or not finite.size else (finite.min(), finite.max())


def _range_of(extremes: list[Range]) -> Range:
    """The smallest usual range that holds them, or their own if they fill under a quarter."""
    low, high = float(np.min(extremes)), float(np.max(extremes))
    white = next((top for top in (1, 255, 1023, 4095, 16383, 65535) if high <= top), 0)
    is_bytes = white == 255 and low.is_integer() and high.is_integer()
    if white and low >= 0 and (is_bytes or high == low or high - low >= white / 4):
        return 0.0, float(white)
    return low, high if high > low else low + 1


def whole(
    images: Images,
    size: int,
    resampling: int = BILINEAR,
    pixel_range: Range | None = None,
    first_frame_on_white: bool = False,
) -> np.ndarray:
    """Each image resized without cropping, as uint8 of shape (rows, size, size, 3)."""

    def pixels(row: int) -> np.ndarray:
        image = images.open(row, pixel_range, first_frame_on_white)
        return np.asarray(image.resize((size, size), resampling))

    with ThreadPoolExecutor() as pool:  # Pillow decodes and resizes outside the GIL
        return np.stack([*pool.map(pixels, range(len(images)))])
