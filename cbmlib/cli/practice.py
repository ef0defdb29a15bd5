"""A practice folder for the manual's first page: drawn apples, in which it is known what leaks.

An apple is likelier to rot if it is red, bruised or spotted, and its picture shows all three.
Apples that rotted were mostly taken with camera B, whose backdrop is bluer. They also came mostly
from the north orchard, which no picture shows.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from cbmlib.errors import CbmlibError

LABELLED = 3000
UNLABELLED = 5
SIZE = 96  # pixels
SKINS = {"green": (130, 185, 60), "red": (205, 55, 45)}
BACKDROPS = {"A": (230, 220, 200), "B": (190, 210, 240)}
BROWN = (105, 70, 35)
NOTICE = "These apples were drawn by `cbmlib data example`, for practice. Nothing here is real.\n"


def write_practice_folder(folder: Path) -> None:
    """Write labels.csv with its pictures in photos/, and a few more pictures in new/."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CbmlibError(f"{folder} exists. Name a new folder.")
    for name in ("photos", "new"):
        (folder / name).mkdir(parents=True)
    (folder / "README.txt").write_text(NOTICE)

    rng = np.random.default_rng(0)
    labelled = _apples("photos", LABELLED, rng)
    unlabelled = _apples("new", UNLABELLED, rng)
    for apple in pd.concat([labelled, unlabelled]).to_dict("records"):
        picture = _picture(apple["colour"], apple["bruised"], apple["spots"], apple["camera"], rng)
        picture.save(folder / apple["photo"], quality=90)
    labelled.to_csv(folder / "labels.csv", index=False)


def _apples(subfolder: str, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a table of that many random apples."""
    is_red, is_bruised, has_spots = rng.random((3, count)) < 0.5
    log_odds = -3.5 + 1.3 * is_red + 1.7 * is_bruised + 4 * has_spots
    rots = rng.logistic(size=count) < log_odds
    is_camera_b, is_north = rots ^ (rng.random((2, count)) < 1 / 6)
    return pd.DataFrame(
        {
            "photo": [f"{subfolder}/{number:04}.jpg" for number in range(1, count + 1)],
            "outcome": np.where(rots, "rots", "keeps"),
            "colour": np.where(is_red, "red", "green"),
            "bruised": np.where(is_bruised, "yes", "no"),
            "spots": np.where(has_spots, "yes", "no"),
            "camera": np.where(is_camera_b, "B", "A"),
            "orchard": np.where(is_north, "north", "south"),
        }
    )


def _picture(
    colour: str, bruised: str, spots: str, camera: str, rng: np.random.Generator
) -> Image.Image:
    """Draw one apple. Its place, size and shades vary, so that no two pictures are copies."""

    def shade_of(rgb: tuple[int, int, int]) -> tuple[int, ...]:
        return tuple((rgb + rng.integers(-15, 16, size=3)).tolist())

    picture = Image.new("RGB", (SIZE, SIZE), shade_of(BACKDROPS[camera]))
    pen = ImageDraw.Draw(picture)
    centre = rng.uniform(0.42, 0.58, size=2) * SIZE
    radius = rng.uniform(0.3, 0.38) * SIZE

    def point_on_apple(reach: float) -> list[float]:
        return (centre + radius * rng.uniform(-reach, reach, size=2)).tolist()

    x, y = centre
    pen.line([x, y, x + 4, y - 1.25 * radius], BROWN, width=3)  # the stalk
    pen.circle((x, y), radius, shade_of(SKINS[colour]))
    if bruised == "yes":
        pen.circle(point_on_apple(0.4), 0.4 * radius, shade_of(BROWN))
    if spots == "yes":
        for _ in range(12):
            pen.circle(point_on_apple(0.62), 0.08 * radius, "white")
    return picture
