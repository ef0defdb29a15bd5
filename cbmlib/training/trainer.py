"""`train`: from a model's name and a dataset to a trained model."""

import warnings
from pathlib import Path

import numpy as np
import torch

from cbmlib.data import ConceptData
from cbmlib.device import choose_device
from cbmlib.environment import progress
from cbmlib.errors import CbmlibError, Note
from cbmlib.features import frozen
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.recipes import lineage
from cbmlib.training.anchoring import anchor_for
from cbmlib.training.batches import rows_of
from cbmlib.training.building import check_inputs
from cbmlib.training.checkpoints import Checkpoint, data_key, run_key
from cbmlib.training.defaults import completed
from cbmlib.training.stages import train_from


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
