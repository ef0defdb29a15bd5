"""Standardising the inputs of a model."""

import numpy as np
import torch

from cbmlib.data import ConceptData
from cbmlib.data.base import blocks
from cbmlib.models import ConceptModel


def fit_scales(model: ConceptModel, data: ConceptData) -> None:
    """Set the centre and the spread of each input column from the training rows."""
    x = data["train"].features
    centre = x.mean(0, dtype=float)
    spread = np.sqrt(sum(np.square(block - centre).sum(0) for block in blocks(x)) / len(x))
    if data.origin or data.backbone:
        # A floor keeps features that are nearly constant in training from exploding later.
        spread = spread.clip(min=0.1 * float(np.median(spread)) or 1.0)
    else:  # each column of a table has a unit of its own
        spread[np.ptp(x, axis=0) == 0] = 1
    model.centre.copy_(torch.from_numpy(centre))
    model.spread.copy_(torch.from_numpy(spread))
