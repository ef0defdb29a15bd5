"""The one trainer, which runs any recipe's stages."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.backbones import LastBlock
from cbmlib.data import ConceptData
from cbmlib.data.base import random_share
from cbmlib.device import choose_device, provenance, seeded
from cbmlib.environment import progress
from cbmlib.errors import CbmlibError, Note
from cbmlib.features import frozen
from cbmlib.models import RECIPES, ConceptModel, Settings, Stage
from cbmlib.models.recipes import lineage
from cbmlib.training.anchoring import anchor_for
from cbmlib.training.batches import Rows, rows_of
from cbmlib.training.building import check_inputs, continued_model, new_model
from cbmlib.training.checkpoints import Checkpoint, data_key, run_key
from cbmlib.training.defaults import completed
from cbmlib.training.descent import Descent

PROBE_SHARE = 0.2


def train(
    model: str,
    data: ConceptData,
    settings: Settings | None = None,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    weights: str | Path | None = None,
) -> ConceptModel:
    """Train a model on the `train` split. Each stage keeps its best epoch on `val`.

    Parameters
    ----------
    model : str
        A name in `RECIPES`.
    data : ConceptData
        Features; or images or texts from `from_table`, which go through its frozen backbone. If
        the settings name a `backbone`, that network is fine-tuned on the images instead, and an
        interrupted call continues from a checkpoint in the cache. With the setting `last_block`,
        only the last block of the data's own backbone is fine-tuned.
    settings : Settings, optional
        On your own data, the default is the first that `cbmlib train` tries. That also fills in
        whatever the settings leave out, unless they state `epochs`.
    seed : int
        Fixes the starting weights, the batches and the noise. PyTorch's own seed is left alone.
    device : str
        "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one.
    weights : path, optional
        A state dict of the backbone, in place of the download.

    Returns
    -------
    ConceptModel, in evaluation mode
        It carries its anchor for `interventions.what_if`, if it needs one.

    Examples
    --------
    >>> from cbmlib.data import load
    >>> train("static-cem", load("xor"), Settings(epochs=1)).spec.concepts
    2
    """
    if (plain := str(model).removesuffix("+lint")) != model and plain in RECIPES:
        raise CbmlibError(
            f"Only a Study knows {model!r}. Give {plain!r} and the setting lint_weight."
        )
    names, target, settings = lineage(model), choose_device(device), settings or Settings()
    data = data if settings.backbone else frozen(data, device, settings.last_block)
    settings = completed(settings, data)
    check_inputs(data, settings, weights)
    rows = data_key(data, weights) if settings.backbone else None
    network, checkpoints = None, []
    for name in names:
        own = settings if name == model else settings.plain()
        checkpoints.append(Checkpoint(rows and run_key(name, rows, own, seed, target)))
        with progress(None, f"{name}, seed {seed}", unit=" steps") as bar:
            given = name, data, own, seed, target, weights, checkpoints[-1]
            network = train_from(network, *given, on_step=bar.update)
    for checkpoint in checkpoints:
        checkpoint.remove()
    assert network
    network.anchor = anchor_for(network, data, seed)
    for fault in faults_of(network, data):
        warnings.warn(fault, Note, stacklevel=2)
    return network


@torch.no_grad()
def faults_of(model: ConceptModel, data: ConceptData) -> list[str]:
    """On a user's own data, with the inputs that `model.encode` takes."""
    if data.origin or model.spec.settings.max_steps:
        return []
    faults, rows = [], rows_of(data["val"], model.spec.backbone, model.device)
    if (blank := np.array(data.concept_names)[np.isnan(data["train"].c).all(0)]).size:
        faults.append(f"The concepts {blank.tolist()} are blank in every training row.")
    named = torch.cat([model(batch.x).argmax(1) for batch in rows.in_order()]).unique()
    if len(named) == 1 < len(rows.y.unique()):
        faults.append(
            f"{model.spec.recipe} names the class {data.class_names[named[0]]!r} for every "
            "validation row. Try a higher learning_rate, more epochs or hidden layers."
        )
    return faults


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
                groups = data.all_groups if stage.by_group else model.spec.categories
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
