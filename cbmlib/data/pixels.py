"""From an image file's bytes to its pixels: frames, transparency and more than 8 bits."""

import io
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps, ImageSequence

SUBFILE_TYPE = 254  # a tag of TIFF
PREVIEW_OR_MASK = 0b101  # two of its bits
USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
Range = tuple[float, float]  # the values of black and of white


def decoded(content: bytes) -> Image.Image | np.ndarray:
    """Return the upright image, or an array of floats if its pixels have more than 8 bits."""
    image: Any = Image.open(io.BytesIO(content))
    if image.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(image), float)
    if not any("RGB;16" in str(tile.args) for tile in image.tile):
        return ImageOps.exif_transpose(image)
    # Pillow keeps only the high byte of a 16-bit colour. In the other byte order, that is the low.
    swapped: Any = Image.open(io.BytesIO(content))
    swapped.tile = [tile._replace(args=_in_other_byte_order(tile.args)) for tile in swapped.tile]
    high_bytes = np.asarray(ImageOps.exif_transpose(image), float)
    low_bytes = np.asarray(ImageOps.exif_transpose(swapped), float)
    return 256 * high_bytes + low_bytes


def _in_other_byte_order(arguments: Any) -> Any:
    """Return the arguments of a Pillow decoder, with a mode such as "RGB;16B" as "RGB;16L".

    They are the mode, or a tuple that starts with it. It ends in B (big-endian), L or N (native).
    """
    if not isinstance(arguments, str):
        return _in_other_byte_order(arguments[0]), *arguments[1:]
    order = sys.byteorder[0].upper() if arguments.endswith("N") else arguments[-1]
    return arguments[:-1] + ("B" if order == "L" else "L")


def count_frames(content: bytes) -> int:
    """Count a file's pictures. Previews, masks and layers belong to the main one."""
    image: Any = Image.open(io.BytesIO(content))
    if image.format in ("MPO", "PSD"):  # a camera's JPEG with a preview, and Photoshop's layers
        return 1
    if image.format == "TIFF":
        pages: Any = ImageSequence.Iterator(image)
        return sum(not page.tag_v2.get(SUBFILE_TYPE, 0) & PREVIEW_OR_MASK for page in pages)
    return getattr(image, "n_frames", 1)


def background_for(image: Image.Image) -> str:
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


def extremes(pixels: np.ndarray) -> Range:
    """Return the darkest and the brightest value, apart from a few dead or hot pixels."""
    finite = pixels[np.isfinite(pixels)]
    if not finite.size:
        return 0, 0
    low, high = np.quantile(finite, [0.001, 0.999], method="nearest")
    return (low, high) if low < high else (finite.min(), finite.max())


def range_holding(ranges: list[Range]) -> Range:
    """Return the smallest usual range that holds these, or their own if they fill little of it."""
    low = float(np.min(ranges))
    high = float(np.max(ranges))
    white = next((value for value in USUAL_WHITES if high <= value), 0)
    is_bytes = white == 255 and low.is_integer() and high.is_integer()
    if white and low >= 0 and (is_bytes or high == low or high - low >= white / 4):
        return 0.0, float(white)
    return low, high if high > low else low + 1
