"""Image collections, read lazily as RGB, and the square arrays that a backbone reads."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from cbmlib.data.foreign_images import refuse_foreign_image
from cbmlib.data.pixels import Range, background_for, count_frames, decoded, extremes, range_holding
from cbmlib.errors import CbmlibError

BILINEAR = Image.Resampling.BILINEAR
CHANNELS = ((), (1,), (2,), (3,), (4,))  # what may follow (rows, height, width) in a shape
MEASURED = 256  # images, for the range of a collection's pixels of more than 8 bits
DECODING_ERRORS = (
    EOFError,
    OSError,
    SyntaxError,
    TypeError,
    ValueError,
    Image.DecompressionBombError,
)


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
            files = [item if isinstance(item, bytes) else Path(item) for item in items]
            self._items = np.array(files, object)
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
            black, white = pixel_range or self.pixel_range or range_holding([extremes(image)])
            levels = (np.nan_to_num(image, nan=black) - black) * 255 / (white - black)
            image = Image.fromarray((levels + 1e-3).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:  # hidden pixels may hold any colour
            image = image.convert("RGBA")
            colour = "white" if first_frame_on_white else background_for(image)
            image = Image.alpha_composite(Image.new("RGBA", image.size, colour), image)
        return image.convert("RGB")

    @cached_property
    def pixel_range(self) -> Range | None:
        """The black and white of any images with more than 8 bits, or else None.

        They all share it, so that a dark one stays dark.
        """

        def extremes_of(row: int) -> Range | None:
            image = self._read(row)
            return extremes(image) if isinstance(image, np.ndarray) else None

        rows = range(0, len(self), 1 + len(self) // MEASURED)
        with ThreadPoolExecutor() as pool:
            ranges = list(filter(None, pool.map(extremes_of, rows)))
        return range_holding(ranges) if ranges else None

    def digest(self) -> str:
        """Return a hash of the content. Moving the folder keeps it, and editing a file does not."""
        digest = hashlib.sha256(str(self._items.shape).encode())
        for item in self._items:
            try:
                digest.update(item.read_bytes() if isinstance(item, Path) else bytes(item))
            except OSError as error:
                raise _unreadable(item, error) from error
        return digest.hexdigest()

    def _read(self, row: int, allow_frames: bool = False) -> Image.Image | np.ndarray:
        """Return one image as its file has it, or as floats if it has more than 8 bits.

        A file's image is turned upright, as its metadata says. A file of several pages or frames is
        an error, unless `allow_frames` is set, and then it gives its first.
        """
        item = self._items[row]
        if isinstance(item, np.ndarray):
            return Image.fromarray(item)
        name = str(item) if isinstance(item, Path) else "An image in the table"
        content = b""
        try:
            content = item.read_bytes() if isinstance(item, Path) else item
            frames = 1 if allow_frames else count_frames(content)
            image = decoded(content)
        except DECODING_ERRORS as error:
            # A known format that cannot be read here, such as DICOM, gets an error of its own.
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
    """Return the files as `Images`, after checking that none is missing."""
    missing = [path for path in paths if not path.is_file()]
    if missing:
        raise CbmlibError(
            f"{len(missing)} of the {len(paths)} images listed in {listed_in} are missing: "
            f"{', '.join(map(str, missing[:3]))}{' and more' if len(missing) > 3 else ''}. "
            "Restore them from the dataset's archive."
        )
    return Images(paths)


def _unreadable(item: Path | bytes, error: Exception) -> CbmlibError:
    """Return the error for a file, or a file's bytes, that cannot be read or decoded."""
    subject = (
        f"The image {item} is missing or" if isinstance(item, Path) else "An image's bytes are"
    )
    return CbmlibError(
        f"{subject} corrupt ({type(error).__name__}). Restore it from where you got it."
    )


def whole(
    images: Images,
    size: int,
    resampling: int = BILINEAR,
    pixel_range: Range | None = None,
    first_frame_on_white: bool = False,
) -> np.ndarray:
    """Return each image resized without cropping, as uint8 of shape (rows, size, size, 3)."""

    def pixels(row: int) -> np.ndarray:
        image = images.open(row, pixel_range, first_frame_on_white)
        return np.asarray(image.resize((size, size), resampling))

    with ThreadPoolExecutor() as pool:  # Pillow decodes and resizes outside the GIL
        return np.stack([*pool.map(pixels, range(len(images)))])
