"""A model, its layout and its `Novelty` in a folder, tied together by one checksum.

The layout, in layout.json, says which columns of a table are the label, the concepts and the
inputs, and how their cells become numbers. A backbone is the pretrained network that turns images
or texts into features. The `Novelty` marks inputs that are unlike the training rows.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from cbmlib.cli.output import LAYOUT, METRICS, MODEL, NOVELTY
from cbmlib.data.backbone import old_backbone
from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, load, save
from cbmlib.models.storage import stored_checksum, with_weights
from cbmlib.novelty import Novelty, fit_novelty, load_novelty, save_novelty
from cbmlib.tables.columns import Column
from cbmlib.tables.dataset import TableData
from cbmlib.tables.files import WESTERN
from cbmlib.tables.layout import Layout

# Version 1 had no checksum, and named the backbone, as the model now does. Up to version 2, all
# text but Unicode was Windows-1252, Parquet's classes were numbers, and no states were hidden.
# A folder of any version may lack a `Novelty`, and its layout.json then has no entry "novelty".
FORMAT_VERSION = 3


def save_folder(folder: Path, model: ConceptModel, data: TableData) -> str:
    """Write the model, its layout and its `Novelty`, and return the checksum of all three."""
    save(model, folder / MODEL)
    try:
        novelty = fit_novelty(model, data)
    except CbmlibError:  # too few rows must not cost the model
        novelty = None
    save_novelty(novelty, folder / NOVELTY)
    stored = {"format_version": FORMAT_VERSION, **asdict(data.layout)}
    stored["novelty"] = _digest(folder / NOVELTY)
    checksum = _checksum(stored, folder)
    (folder / LAYOUT).write_text(json.dumps(stored | {"checksum": checksum}, indent=1) + "\n")
    return checksum


def _digest(path: Path) -> str:
    """Return the SHA-256 of a file."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _checksum(stored: dict[str, Any], folder: Path) -> str:
    """Return one hash of a layout's fields and of the folder's model.

    `stored` is the content of layout.json, without its checksum. The model enters by the checksum
    in its own file's header, so a change to either gives another hash.
    """
    both = [stored, stored_checksum(folder / MODEL)]
    return hashlib.sha256(json.dumps(both, sort_keys=True).encode()).hexdigest()


def load_folder(folder: Path, device: str, weights: Path | None) -> tuple[ConceptModel, Layout]:
    """Return the model and the layout that `cbmlib train` saved, if they belong together."""
    path = folder / LAYOUT
    if not path.is_file():
        raise CbmlibError(f"There is no {path}. Give a folder that `cbmlib train` wrote.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise CbmlibError(f"{path} was written by a newer cbmlib. Upgrade cbmlib.")
        checksum = stored.pop("checksum", None)
        model = load(folder / MODEL, device)
        layout = _layout_of(stored)
        if stored["format_version"] == 1:
            layout = _upgrade_version_1(layout, stored, model)
            is_one_run = stored_checksum(folder / MODEL) is None
        else:
            is_one_run = checksum == _checksum(stored, folder)
    except CbmlibError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CbmlibError(f"{path} is damaged. Restore it, or train again.") from error
    with suppress(OSError, ValueError, AttributeError):  # a prediction needs no scores
        is_one_run &= json.loads((folder / METRICS).read_bytes()).get("checksum") == checksum
    if not is_one_run or layout.concept_names != model.spec.concept_names:
        raise _mixed_up(folder)
    return with_weights(model, weights), layout


def novelty_of(folder: Path, notes: list[str]) -> Novelty | None:
    """Return the `Novelty` of a folder that `load_folder` accepted, or add a note on its lack."""
    digest = json.loads((folder / LAYOUT).read_bytes()).get("novelty")
    path = folder / NOVELTY
    if digest is None:
        cause = "it is from an earlier release. Train it again for that"
    elif not path.is_file():
        cause = f"{path} is missing"
    elif _digest(path) != digest:
        raise _mixed_up(folder)
    elif novelty := load_novelty(path):
        return novelty
    else:
        cause = "it was trained and validated on too few rows or groups"
    notes.append(f"This model cannot mark inputs that are unlike its training data, since {cause}.")
    return None


def _mixed_up(folder: Path) -> CbmlibError:
    """Return the error for a folder whose files do not belong together."""
    return CbmlibError(
        f"The files in {folder} are from different runs, or were edited. Restore them, or "
        "train again."
    )


def _layout_of(stored: dict[str, Any]) -> Layout:
    """Return the layout that the content of layout.json describes, in any of its versions."""
    values = {field.name: stored[field.name] for field in fields(Layout) if field.name in stored}
    for role in ("concepts", "features"):
        values[role] = [Column(**column) for column in stored[role]]
    if stored["format_version"] <= 2:
        values |= {"encoding": WESTERN, "names_classes": False}
    return Layout(**values)


def _upgrade_version_1(layout: Layout, stored: dict[str, Any], model: ConceptModel) -> Layout:
    """Return the layout of a folder of version 1 in today's form, and change `model` to match.

    That version named an image model's frozen backbone in layout.json, whose content is `stored`,
    so the backbone is put into `model.spec`. A model with `settings.backbone` was fine-tuned, and
    has its own. That version also stored no fill, the value that stands in for a blank number. Each
    numeric feature gets its mean in the training rows, which the model keeps as `centre`.
    """
    if stored["image"] and not model.spec.settings.backbone:
        backbone = old_backbone(stored["backbone"], stored["image_size"], stored["weights"])
        model.spec = replace(model.spec, backbone=backbone)
    names = [column.name for column in layout.numbers]
    means = dict(zip(names, model.centre.tolist(), strict=False))
    features = [replace(column, fill=means.get(column.name, 0.0)) for column in layout.features]
    return replace(layout, features=features)
