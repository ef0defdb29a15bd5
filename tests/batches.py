"""A whole split as one batch, and a stage's loss on it."""

import torch

from cbmlib.models.base import Batch
from cbmlib.training.losses import total_loss


def batch_of(split, device="cpu"):
    return Batch(*(torch.tensor(array).to(device) for array in (split.x, split.c, split.y)))


def loss_on(model, stage, split, concept_weights=None):
    batch = batch_of(split, model.device)
    return total_loss(model, stage, model.encode(batch.x), batch, concept_weights=concept_weights)
