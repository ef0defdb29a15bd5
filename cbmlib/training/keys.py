"""What makes two training runs the same: their settings, seed, data, device and code."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from cbmlib import store
from cbmlib.data import ConceptData, Images, Split
from cbmlib.models import Settings
from cbmlib.models.recipes import added_token
from cbmlib.options import precision

TRAINING_CODE = ("models/*.py", "training/*.py", "backbones.py", "device.py", "data/base.py")
IMAGE_CODE = ("data/images.py",)
AFTER_TRAINING = ("__init__.py", "inference.py", "reasons.py", "residual.py", "storage.py")


def run_key(recipe: str, data: str, settings: Settings, seed: int, device: torch.device) -> str:
    """`data` is the `data_key`, which is slow to repeat."""
    code = store.code_key(*TRAINING_CODE, *IMAGE_CODE, but=AFTER_TRAINING)
    packages = ("torch", "numpy", *(("timm", "torchvision") if settings.backbone else ()))
    built_with = [store.versions()[name] for name in packages], settings.backbone and precision()
    return store.key_of(
        recipe, data, settings, seed, device.type, code, built_with, added_token(recipe)
    )


def data_key(data: ConceptData, weights: str | Path | None = None) -> str:
    """A hash of what training reads: two splits, and any file of a backbone's `weights`."""
    start = weights and hashlib.sha256(Path(weights).expanduser().read_bytes()).hexdigest()
    names = list(data.concept_names), list(data.class_names)
    groups = [np.asarray(group).tolist() for group in data.groups.values()]
    return store.key_of(names, groups, rows_key([data["train"], data["val"]]), start)


def rows_key(splits: Iterable[Split]) -> str:
    digest = hashlib.sha256()
    for split in splits:
        x = np.array(split.x.digest(), bytes) if isinstance(split.x, Images) else split.x
        for array in (x, split.c, split.y):
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        digest.update(repr(split.patients is None or split.patients.tolist()).encode())
    return digest.hexdigest()
