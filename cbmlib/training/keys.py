"""What makes two training runs the same: the keys of their data, settings and code.

A key is a hash, under which the cache keeps a trained model. A `Recipe` says how a kind of model is
built and trained, and its `options` are the settings that it declares for itself. A recipe may
start from another's trained model, and its lineage lists them all.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData, Split
from cbmlib.data.backbone import Backbone
from cbmlib.data.base import Raw
from cbmlib.device import small_fits
from cbmlib.environment import precision
from cbmlib.models import RECIPES, Recipe, Settings, load, save
from cbmlib.models.recipes import lineage
from cbmlib.training.stages import train_from

# Of a recipe. Its options count by their values.
UNKEYED_FIELDS = ("title", "colour", "marker", "most_concepts_by_classes", "options")


def run_key(recipe: str, data: str, settings: Settings, seed: int, device: torch.device) -> str:
    """Return a hash of all that decides a trained model. `data` is the slow `data_key`.

    It holds the code that the trainer and this recipe can reach, and no other model's.
    """
    recipes = [RECIPES[name] for name in lineage(recipe)]
    code = [train_from, save, load, small_fits, *map(_mathematics_of, recipes)]
    values = _deciding_settings(settings, recipes, cache.attributes_read("settings", code))
    software = {name: cache.versions()[name] for name in ("torch", "numpy")}
    if settings.backbone or settings.last_block:
        software |= {name: cache.versions()[name] for name in ("timm", "torchvision")}
        software["precision"] = precision()
    run = recipe, sorted(values.items()), int(seed), device.type
    return cache.key_with_code(run, data, code, software, _folder_stamps(settings.backbone))


def _mathematics_of(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's fields that say how it is built and trained.

    The title, colour and marker only change figures, so editing them leaves the cache valid.
    """
    return {name: value for name, value in vars(recipe).items() if name not in UNKEYED_FIELDS}


def _deciding_settings(
    settings: Settings, recipes: list[Recipe], names_read: set[str]
) -> dict[str, Any]:
    """Return the settings that differ from the papers' values, or that the recipes read or declare.

    Leaving out the rest means that a new model's options change no other model's key. `names_read`
    holds each name that follows `settings.` in the run's code: a recipe that borrows another's
    bottleneck reads that one's options, even if it declares none. `recipe.filled` gives the
    recipe's own default to each of its options that has no value.
    """
    values = {name: value for name, value in settings.as_dict().items() if name in names_read}
    values |= settings.departures()
    for recipe in recipes:
        filled = recipe.filled(settings)
        values |= {name: getattr(filled, name) for name in recipe.options}
    return values


def _folder_stamps(backbone: str | None) -> list[tuple[str, int]]:
    """Return the paths and times of the files in a backbone's folder, if its name is a folder's.

    `backbone` names the pretrained network to fine-tune. With the times in the key, replacing the
    weights in that folder trains the model again.
    """
    folder = backbone and Backbone(backbone).located().folder
    if not folder:
        return []
    return [(str(file), file.stat().st_mtime_ns) for file in sorted(Path(folder).glob("*.*"))]


def data_key(data: ConceptData, weights: str | Path | None = None) -> str:
    """Return a hash of what training reads: two splits, and any file of a backbone's `weights`."""
    weights_digest = None
    if weights:
        with Path(weights).expanduser().open("rb") as file:
            weights_digest = hashlib.file_digest(file, "sha256").hexdigest()
    names = list(data.concept_names), list(data.class_names)
    concept_groups = [np.asarray(group).tolist() for group in data.concept_groups.values()]
    concepts = concept_groups, data.categories, data.states_compete
    backbone = data.backbone and data.backbone.portable()
    rows = rows_key([data["train"], data["val"]])
    return cache.key_of(names, concepts, backbone, rows, weights_digest)


def rows_key(splits: Iterable[Split]) -> str:
    """Return a hash of the splits' inputs, concepts, labels and groups."""
    contents = []
    for split in splits:
        x = split.x.digest() if isinstance(split.x, Raw) else split.x
        contents.append((x, split.c, split.y, split.groups))
    return cache.key_of(contents)
