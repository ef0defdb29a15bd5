"""Running a recipe's stages, one after another.

A recipe says how a kind of model is built and trained. Each of its stages is either a `Stage` of
gradient descent, whose `learns` names the submodules that are not frozen, or a `Fit`: a function
that sets some of the model's tensors directly. `Rows` holds a split as tensors, with the inputs
`x`, the concepts `c` (rows, k) and the labels `y`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from cbmlib.backbones import LastBlock
from cbmlib.data import ConceptData
from cbmlib.device import provenance, seeded
from cbmlib.errors import CbmlibError
from cbmlib.models import RECIPES, ConceptModel, Settings, Stage
from cbmlib.models.recipes import Fit, TrainingRows
from cbmlib.training.batches import Rows, rows_of
from cbmlib.training.building import continued_model, new_model
from cbmlib.training.checkpoints import Checkpoint
from cbmlib.training.descent import Descent


def train_from(
    start: ConceptModel | None,
    recipe: str,
    data: ConceptData,
    settings: Settings,
    *,
    seed: int,
    device: torch.device,
    weights: str | Path | None,
    checkpoint: Checkpoint,
    on_step: Callable[[], object] = lambda: None,
) -> ConceptModel:
    """Build a model, from `start` if the recipe has one, and run its stages on checked inputs."""
    with seeded(seed, device):
        if start:
            model = continued_model(start, recipe, settings)
        else:
            model = new_model(recipe, data, settings, weights)
        model.to(device)
        model.provenance = provenance(device, int(seed))
        backbone = model.spec.backbone
        splits = {name: rows_of(data[name], backbone, device) for name in ("train", "val")}

        saved = checkpoint.load()
        for number, stage in enumerate(RECIPES[recipe].stages):
            if number < saved.get("stage", 0):
                continue
            if not isinstance(stage, Stage):
                _run_fit(stage, model, splits["train"])
                continue
            with _past_a_frozen_block(model, stage, splits) as stage_splits:
                rows = _rows_for(stage, stage_splits, data, recipe)
                descent = Descent(model, stage, rows, _leaders(stage.concept_groups(data), model))
                if saved.get("stage") == number:
                    descent.load_state_dict(saved)
                while descent.epoch(stage_splits["val"], on_step):
                    if checkpoint.is_due():
                        checkpoint.save(descent.state_dict() | {"stage": number})
                model.load_state_dict(descent.progress.best_weights)
                del descent  # frees the optimiser's memory for the next stage
    return model.requires_grad_().eval()


@torch.no_grad()
def _run_fit(fit: Fit, model: ConceptModel, rows: Rows) -> None:
    """Run a stage without gradient steps. The rows are encoded only if it asks for features.

    `fit` changes the model in place. The features are the output of the model's encoder, which is
    the first of the two tensors that `embed` returns.
    """

    def features() -> Tensor:
        # Filled in place, since joining the batches would take twice the memory.
        encoded = rows.c.new_empty(len(rows.y), model.spec.features)
        start = 0
        for batch in rows.in_order():
            encoded[start : start + len(batch.y)] = model.embed(batch.x)[0]
            start += len(batch.y)
        return encoded

    fit(model.eval(), TrainingRows(features, rows.c, rows.y))


@contextmanager
def _past_a_frozen_block(
    model: ConceptModel, stage: Stage, splits: dict[str, Rows]
) -> Iterator[dict[str, Rows]]:
    """Yield the splits that a stage reads, which skip a last block that it does not train.

    A `LastBlock` is the end of a ResNet, which a model may hold as its backbone, and which learns
    only when the encoder does. In any other stage its output never changes. So it is run once over
    all rows, its pooled output becomes their `x`, and it is taken out of the model until the stage
    ends.
    """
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
    """Return the rows that the stage learns from: a split, or a part of the training split.

    `stage.rows` is a split's name, or a function that gives a mask of the training rows. A batch
    needs two rows or more, so fewer are an error.
    """
    rows = splits["train"].only(stage.rows(data)) if callable(stage.rows) else splits[stage.rows]
    if len(rows.y) < 2:
        raise CbmlibError(f"A stage of {recipe} has too few rows to learn from. Give more data.")
    return rows


def _leaders(concept_groups: dict[str, list[int]], model: ConceptModel) -> Tensor | None:
    """Return, for each concept, the first concept of its concept group (k,), or None without any.

    `concept_groups` maps each group's name to its concepts' columns. In a random intervention
    during training a concept follows its leader's draw, so a whole group is set at once. A concept
    in no group leads itself.
    """
    if not concept_groups:
        return None
    leaders = torch.arange(model.spec.concepts)
    for columns in concept_groups.values():
        leaders[list(columns)] = int(min(columns))
    return leaders.to(model.device)
