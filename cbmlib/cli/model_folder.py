"""A model and its layout in a folder, tied together by one checksum."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cbmlib.cli.output import LAYOUT, METRICS, MODEL
from cbmlib.data.backbone import old_backbone
from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, load, save
from cbmlib.models.storage import stored_checksum, with_weights
from cbmlib.tables.columns import Column
from cbmlib.tables.files import WESTERN
from cbmlib.tables.layout import Layout

# Version 1 had no checksum, and named the backbone, as the model now does. Up to version 2, all
# text but Unicode was Windows-1252, Parquet's classes were numbers, and no states were hidden.
FORMAT_VERSION = 3


def save_folder(folder: Path, model: ConceptModel, layout: Layout) -> str:
    """Returns the checksum."""
    save(model, folder / MODEL)
    stored = {"format_version": FORMAT_VERSION, **asdict(layout)}
    checksum = _checksum(stored, folder)
    (folder / LAYOUT).write_text(json.dumps(stored | {"checksum": checksum}, indent=1) + "\n")
    return checksum


def _checksum(stored: dict[str, Any], folder: Path) -> str:
    both = [stored, stored_checksum(folder / MODEL)]
    return hashlib.sha256(json.dumps(both, sort_keys=True).encode()).hexdigest()


def load_folder(folder: Path, device: str, weights: Path | None) -> tuple[ConceptModel, Layout]:
    if not (path := folder / LAYOUT).is_file():
        raise CbmlibError(f"There is no {path}. Give a folder that `cbmlib train` wrote.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise CbmlibError(f"{path} was written by a newer cbmlib. Upgrade cbmlib.")
        checksum, model = stored.pop("checksum", None), load(folder / MODEL, device)
        columns: Any = {
            key: [Column(**column) for column in stored[key]] for key in ("concepts", "features")
        }
        if stored["format_version"] == 1:
            layout = _from_version_1(Layout(stored["label"], **columns), stored, model)
            belong = stored_checksum(folder / MODEL) is None
        else:
            layout = Layout(**{k: v for k, v in stored.items() if k != "format_version"} | columns)
            belong = checksum == _checksum(stored, folder)
        if stored["format_version"] <= 2:
            layout = replace(layout, encoding=WESTERN, names_classes=False)
    except CbmlibError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CbmlibError(f"{path} is damaged. Restore it, or train again.") from error
    with suppress(OSError, ValueError, AttributeError):  # a prediction needs no scores
        belong &= json.loads((folder / METRICS).read_bytes()).get("checksum") == checksum
    if not belong or layout.concept_names != model.spec.concept_names:
        raise CbmlibError(
            f"The files in {folder} are from different runs, or were edited. Restore them, or "
            "train again."
        )
    return with_weights(model, weights), layout


def _from_version_1(layout: Layout, stored: dict[str, Any], model: ConceptModel) -> Layout:
    """The model gets its backbone, and a blank feature the training mean."""
    if stored["image"] and not model.spec.settings.backbone:
        backbone = old_backbone(stored["backbone"], stored["image_size"], stored["weights"])
        model.spec = replace(model.spec, backbone=backbone)
    means = dict(
        zip((column.name for column in layout.numbers), model.centre.tolist(), strict=False)
    )
    features = [replace(column, fill=means.get(column.name, 0.0)) for column in layout.features]
    return replace(layout, features=features, image=stored["image"])
