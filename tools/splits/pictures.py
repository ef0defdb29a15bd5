"""Generated images, and the changes that turn an image into a copy of itself."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageDraw

Picture = Image.Image


def encoded(image: Picture, kind: str = "PNG", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def resized(image: Picture, factor: float) -> Picture:
    return image.resize((round(factor * image.width), round(factor * image.height)))


CHANGES: dict[str, Callable[[Picture], bytes]] = {
    "JPEG at quality 75": partial(encoded, kind="JPEG", quality=75),
    "JPEG at quality 30": partial(encoded, kind="JPEG", quality=30),
    "half the size": lambda image: encoded(resized(image, 0.5)),
    "1.5 times the size": lambda image: encoded(resized(image, 1.5)),
    "0.7 times the size, and JPEG at quality 50": lambda image: encoded(
        resized(image, 0.7), "JPEG", quality=50
    ),
}


def shape(rng: np.random.Generator) -> Picture:
    """Draw a disc or a square on white. Many such images differ only in colour."""
    image = Image.new("RGB", (96, 96), "white")
    x, y = rng.integers(30, 66, size=2)
    radius = rng.integers(10, 30)
    pen = ImageDraw.Draw(image)
    draw = pen.ellipse if rng.random() < 0.5 else pen.rectangle
    colour = tuple(rng.integers(256, size=3).tolist())
    draw([x - radius, y - radius, x + radius, y + radius], fill=colour)
    return image
