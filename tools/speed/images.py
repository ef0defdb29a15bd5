"""Feature extraction on all cores, against a plain float32 DataLoader loop."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from cbmlib.backbones import RESNET50
from cbmlib.backbones.inputs import MEAN, STD
from cbmlib.backbones.timm_networks import pretrained
from cbmlib.data import ConceptData, Images, Split
from cbmlib.data.backbone import IMAGE_BACKBONE
from cbmlib.device import has_bfloat16
from cbmlib.features import extract
from cbmlib.measures import Sample

from .timing import Row, compared, in_turn

TIMED_IMAGES = 256
DIGIT_SIZE = 64  # pixels
MARGIN = 0.5  # points of accuracy, by which our features may differ from the plain loop's


def features() -> Iterator[Row]:
    """Yield the rows on the features' accuracy, and then the one on their speed."""
    digits = load_digits()
    pictures = [Image.fromarray((image * 15).astype(np.uint8)) for image in digits.images]
    with tempfile.TemporaryDirectory() as photographs, tempfile.TemporaryDirectory() as small:
        large = [picture.resize((500, 375)).convert("RGB") for picture in pictures[:TIMED_IMAGES]]
        _write(large, photographs, "jpg")
        _write(pictures, small, "png")
        yield from _accuracies(small, digits.target)
        yield _speed(photographs)


def _speed(folder: str) -> Row:
    """Time both sides, each of which loads the network and reads and resizes the files."""
    calls = {
        "ours": lambda: _ours(folder, RESNET50, 224, "auto"),
        "plain": lambda: _plain(folder, RESNET50, 224),
    }
    times = in_turn(calls, rounds=3)
    halved = has_bfloat16(torch.device("cpu"))
    precision = "bfloat16" if halved else "float32"
    note = f"{TIMED_IMAGES} JPEG files, ResNet-50 at 224 px, ours in {precision}"
    return compared("features", times["ours"], times["plain"], "s", 2 if halved else 1, note)


def _accuracies(folder: str, labels: np.ndarray) -> Iterator[Row]:
    """Compare a linear probe's accuracy on each side's features. bfloat16 may be emulated."""

    def accuracy(x: np.ndarray) -> Sample:
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        return Sample(100.0 * (cross_val_predict(probe, x, labels) == labels))

    majority = 100 * np.bincount(labels).max() / len(labels)
    plain = accuracy(_plain(folder, IMAGE_BACKBONE, DIGIT_SIZE))
    for precision in ("float32", "bfloat16"):
        ours = accuracy(_ours(folder, IMAGE_BACKBONE, DIGIT_SIZE, precision))
        gap = ours - plain
        yield {
            "case": f"features-accuracy-{precision}",
            "ours": ours.mean,
            "reference": plain.mean,
            "ratio": plain.mean / ours.mean,
            "unit": "%",
            "met": abs(gap.mean) <= MARGIN,
            "rounds": 1,
            "note": f"difference {gap:+.2f} points; "
            f"majority {majority:.1f}%; digits through ResNet-18 at {DIGIT_SIZE} px",
        }


def _write(pictures: list[Image.Image], folder: str, suffix: str) -> None:
    """Save the pictures in order, as the one class of an `ImageFolder`."""
    Path(folder, "all").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(Path(folder, "all", f"{number:05}.{suffix}"))


def _ours(folder: str, backbone: str, size: int, precision: str) -> np.ndarray:
    """Return the features of the folder's images by `extract`, with an empty cache."""
    paths = sorted(Path(folder, "all").iterdir())
    rows = Split(Images(paths), np.zeros((len(paths), 1)), np.zeros(len(paths), int))
    unused = Split(np.zeros((1, 1)), rows.c[:1], rows.y[:1])
    data = ConceptData("benchmark", {"train": rows, "val": unused, "test": unused}, ["c"], ["y"])
    with (
        tempfile.TemporaryDirectory() as empty,
        patch.dict(os.environ, CBMLIB_CACHE=empty, CBMLIB_PRECISION=precision),
    ):
        return extract(data, backbone, size, device="cpu")["train"].features


@torch.no_grad()
def _plain(folder: str, backbone: str, size: int) -> np.ndarray:
    """Return the features of the folder's images by torchvision and a DataLoader."""
    steps = [
        transforms.Resize((size, size)),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    images = ImageFolder(folder, transforms.Compose(steps))
    network = pretrained(backbone, None)
    loader = DataLoader(images, batch_size=32, num_workers=min(cpu_count(), 4))
    return torch.cat([network(batch) for batch, _ in loader]).numpy()
