"""A dataset as a scale wants it: real or a stand-in, and as features."""

from dataclasses import replace
from pathlib import Path

import torch

from cbmlib.data import ConceptData, Images, keep_groups, load
from cbmlib.data.base import CUB_INCOMPLETE
from cbmlib.data.catalog import SOURCES
from cbmlib.data.synthetic import STAND_INS
from cbmlib.errors import require_known
from cbmlib.features import extract
from cbmlib.folders import data_folder
from cbmlib.runs.scales import Scale

XRAY_SOURCES = {"nih": "nih", "chexpert": "chexpert+mimic"}


def xray_dataset(source: str | None, scale: Scale) -> str:
    source = source or scale.xray_source
    require_known("source", source, XRAY_SOURCES)
    return XRAY_SOURCES[source]


def _is_replaced(name: str, scale: Scale) -> bool:
    return scale.stand_ins and name in STAND_INS


def absent(name: str, scale: Scale) -> list[str]:
    """The real datasets that `read` would look for and not find."""
    if _is_replaced(name, scale):
        return []
    return [part for part in name.split("+") if not SOURCES[part].find(data_folder())]


def read(name: str, scale: Scale, max_rows: int | None = None) -> ConceptData:
    if name == "cub-incomplete":
        complete, groups, seed = CUB_INCOMPLETE
        return keep_groups(read(complete, scale, max_rows), groups, seed)
    data = STAND_INS[name]() if _is_replaced(name, scale) else load(name)
    if max_rows is None:
        return data
    description = f"{data.description}, at most {max_rows} rows a split"
    return replace(data.subsample(max_rows), description=description)


def as_features(
    data: ConceptData, scale: Scale, weights: str | Path | None, device: torch.device
) -> ConceptData:
    if scale.fine_tunes or not any(isinstance(split.x, Images) for split in data.splits.values()):
        return data
    size = scale.mnist_size if data.name == "mnist" else scale.image_size
    if scale.paper != 1 and not scale.stand_ins:  # a departure from both papers
        data = replace(data, description=f"{data.title}, frozen ResNet-18")
    return extract(data, scale.backbone, size, views=scale.views, weights=weights, device=device)
