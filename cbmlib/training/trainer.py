"""`train`: from a model's name and a dataset to a trained model."""

import warnings
from pathlib import Path

import numpy as np
import torch

from cbmlib.data import ConceptData
from cbmlib.device import choose_device
from cbmlib.environment import progress
from cbmlib.errors import Note
from cbmlib.models import ConceptModel, Settings
from cbmlib.models.recipes import lineage, recipe_of
from cbmlib.training.anchoring import anchor_for
from cbmlib.training.batches import rows_of
from cbmlib.training.building import check_inputs, check_size, prepared
from cbmlib.training.checkpoints import Checkpoint
from cbmlib.training.defaults import completed
from cbmlib.training.keys import data_key, run_key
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
        A name in `RECIPES`. With "+lint" after it, L_int is added with the weight 5, unless the
        settings give another `lint_weight` above 0.
    data : ConceptData
        Features; or images or texts from `from_table`, which go through its frozen backbone. If
        the settings name a `backbone`, that network is fine-tuned on the images instead, and an
        interrupted call continues from a checkpoint in the cache. With the setting `last_block`,
        only the last block of the data's own backbone is fine-tuned.
    settings : Settings, optional
        The default is the first that `cbmlib train` tries on this data. That also fills in
        whatever the settings leave open, unless they state `epochs`: then the papers' values do.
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
    recipe = recipe_of(model)
    target = choose_device(device)
    settings = (settings or Settings()).for_model(model)
    check_size(recipe, data)
    data = prepared(data, settings, device)
    settings = completed(settings, data)
    check_inputs(data, settings, weights)

    # Only fine-tuning keeps checkpoints, so only it needs the data's key.
    key_of_data = data_key(data, weights) if settings.backbone else None
    network = None
    checkpoints = []
    for name in lineage(recipe):
        its_settings = settings if name == recipe else settings.plain()
        key = run_key(name, key_of_data, its_settings, seed, target) if key_of_data else None
        checkpoint = Checkpoint(key)
        checkpoints.append(checkpoint)
        with progress(None, f"{name}, seed {seed}", unit=" steps") as bar:
            network = train_from(
                network,
                name,
                data,
                its_settings,
                seed=seed,
                device=target,
                weights=weights,
                checkpoint=checkpoint,
                on_step=bar.update,
            )
    for checkpoint in checkpoints:
        checkpoint.remove()
    assert network
    network.anchor = anchor_for(network, data, seed)
    for fault in faults_of(network, data):
        warnings.warn(fault, Note, stacklevel=2)
    return network


@torch.no_grad()
def faults_of(model: ConceptModel, data: ConceptData) -> list[str]:
    """Return a sentence for each sign that the model could not learn from the prepared data."""
    if model.spec.settings.max_steps:  # a smoke run is not meant to learn
        return []
    faults = []
    is_blank = np.isnan(data["train"].c).all(0)
    if is_blank.any():
        blank_concepts = np.array(data.concept_names)[is_blank].tolist()
        faults.append(f"The concepts {blank_concepts} are blank in every training row.")
    rows = rows_of(data["val"], model.spec.backbone, model.device)
    batches = rows.in_order(model.spec)
    predicted = torch.cat([model(batch.x).argmax(1) for batch in batches]).unique()
    if len(predicted) == 1 and len(rows.y.unique()) > 1:
        faults.append(
            f"{model.spec.recipe} names the class {data.class_names[predicted[0]]!r} for every "
            "validation row. Try a higher learning_rate, more epochs or hidden layers."
        )
    return faults
