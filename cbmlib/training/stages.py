"""Running a recipe's stages, one after another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from cbmlib.backbones import LastBlock
from cbmlib.data import ConceptData
from cbmlib.data.base import random_share
from cbmlib.device import provenance, seeded
from cbmlib.errors import CbmlibError
from cbmlib.models import RECIPES, ConceptModel, Settings, Stage
from cbmlib.training.batches import Rows, rows_of
from cbmlib.training.building import continued_model, new_model
from cbmlib.training.checkpoints import Checkpoint
from cbmlib.training.descent import Descent

PROBE_SHARE = 0.2


def train_from(
    start: ConceptModel | None,
    recipe: str,
    data: ConceptData,
    settings: Settings,
    seed: int,
    device: torch.device,
    weights: str | Path | None,
    checkpoint: Checkpoint,
    on_step: Callable[[], object] = lambda: None,
) -> ConceptModel:
    """`train`, given checked inputs and any model that the recipe starts from."""
    with seeded(seed, device):
        if start:
            model = continued_model(start, recipe, settings)
        else:
            model = new_model(recipe, data, settings, weights)
        model.to(device).provenance = provenance(device, int(seed))
        splits = {
            name: rows_of(data[name], model.spec.backbone, device) for name in ("train", "val")
        }
        saved = checkpoint.load()
        for number, stage in enumerate(RECIPES[recipe].stages):
            if number < saved.get("stage", 0) or (
                stage.when and not stage.when(model.spec.settings)
            ):
                continue
            if stage.fit or stage.count:
                _fit(model, stage, _rows_for(stage, splits, data, recipe))
                continue
            with _past_a_frozen_block(model, stage, splits) as inputs:
                rows = _rows_for(stage, inputs, data, recipe)
                groups = data.all_concept_groups if stage.by_group else model.spec.categories
                descent = Descent(model, stage, rows, _leaders(groups, model))
                if saved.get("stage") == number:
                    descent.load_state_dict(saved)
                while descent.epoch(inputs["val"], on_step):
                    if checkpoint.is_due():
                        checkpoint.save(descent.state_dict() | {"stage": number})
                model.load_state_dict(descent.progress.best_weights)
                del descent
    return model.requires_grad_().eval()


@torch.no_grad()
def _fit(model: ConceptModel, stage: Stage, rows: Rows) -> None:
    """A stage without gradient steps."""
    if stage.fit:
        features, start = rows.c.new_empty(len(rows.y), model.spec.features), 0
        for batch in rows.in_order():
            features[start : start + len(batch.y)] = model.eval().embed(batch.x)[0]
            start += len(batch.y)
        stage.fit(model, features, rows.c)
    elif stage.count:
        stage.count(model.requires_grad_(False), rows.c, rows.y)


@contextmanager
def _past_a_frozen_block(
    model: ConceptModel, stage: Stage, splits: dict[str, Rows]
) -> Iterator[dict[str, Rows]]:
    """A last block that the stage does not train is run once, and left out meanwhile."""
    block = model.backbone
    if "encoder" in stage.learns or not isinstance(block, LastBlock):
        yield splits
        return
    with torch.no_grad():
        pooled = {
            name: replace(rows, x=torch.cat([block.eval()(batch.x) for batch in rows.in_order()]))
            for name, rows in splits.items()
        }
    model.backbone = nn.Identity()
    yield pooled
    model.backbone = block


def _rows_for(stage: Stage, splits: dict[str, Rows], data: ConceptData, recipe: str) -> Rows:
    rows = splits["val" if stage.rows == "val" else "train"]
    if stage.rows in ("probe", "non-probe"):
        rows = rows.only(random_share(data["train"].units, PROBE_SHARE) == (stage.rows == "probe"))
    if len(rows.y) < 2:
        raise CbmlibError(f"{recipe} has too few {stage.rows} rows. Give more data.")
    return rows


def _leaders(groups: dict[str, list[int]], model: ConceptModel) -> Tensor | None:
    """The first concept of each concept's group."""
    leader = {int(i): int(min(group)) for group in groups.values() for i in group}
    found = [leader.get(i, i) for i in range(model.spec.concepts)]
    return torch.tensor(found, device=model.device) if groups else None
