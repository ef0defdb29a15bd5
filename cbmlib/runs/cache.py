"""Trained models, stored under a key of their settings, their data and the training code."""

import ast
import hashlib
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch

from cbmlib.data import ConceptData, Images
from cbmlib.errors import CbmlibError
from cbmlib.folders import cache_folder
from cbmlib.models import RECIPES, ConceptModel, Settings, load, save
from cbmlib.training.trainer import train_from

TRAINING_CODE = ("models/*.py", "training/*.py", "backbones.py", "data/pixels.py")
AFTER_TRAINING = ("__init__.py", "inference.py", "reasons.py", "storage.py")


def data_key(data: ConceptData, weights: str | Path | None = None) -> str:
    """A hash of what training reads: two splits, and any file of a backbone's `weights`."""
    digest = hashlib.sha256(repr((data.concept_names, data.class_names)).encode())
    for split in (data["train"], data["val"]):
        x = np.array(split.x.digest(), bytes) if isinstance(split.x, Images) else split.x
        for array in (x, split.c, split.y):
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        digest.update(repr(split.patients is None or split.patients.tolist()).encode())
    if weights is not None:
        digest.update(Path(weights).expanduser().read_bytes())
    return digest.hexdigest()


def trained(
    model: str,
    data: ConceptData,
    key: str,
    settings: Settings,
    seed: int,
    device: torch.device,
    weights: str | Path | None = None,
) -> ConceptModel:
    """Load the model, or train and store it. `key` is the `data_key`, which is slow to repeat."""
    code = code_key(*TRAINING_CODE, but=AFTER_TRAINING)
    run = (model, key, settings, seed, device.type, str(torch.__version__), code)
    name = f"{data.name}-{model}-{hashlib.sha256(repr(run).encode()).hexdigest()[:24]}"
    path = cache_folder() / "models" / f"{name}.safetensors"
    if path.exists():
        try:
            return load(path, device)
        except CbmlibError:
            warnings.warn(f"Training again: the cache entry {path.name} is damaged.", stacklevel=2)
    earlier = RECIPES[model].starts_from
    start = (
        trained(earlier, data, key, settings.plain(), seed, device, weights) if earlier else None
    )
    network = train_from(start, model, data, settings, seed, device, weights)
    save(network, path)
    return network


@cache
def code_key(*patterns: str, but: tuple[str, ...] = ()) -> str:
    """A hash of the package's files that match. Comments and docstrings do not count."""
    package = Path(__file__).parent.parent
    files = [file for pattern in patterns for file in package.glob(pattern) if file.name not in but]
    trees = [ast.parse(file.read_bytes()) for file in sorted(files)]
    for node in [node for tree in trees for node in ast.walk(tree)]:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return hashlib.sha256("".join(map(ast.dump, trees)).encode()).hexdigest()
