"""Concept embedding models (Espinosa Zarlenga et al., 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.base import Bottleneck, Code, Spec
from cbmlib.models.recipes import RECIPES, Recipe, Stage, randint


class EmbeddingBottleneck(Bottleneck):
    """Two embeddings of the input for each concept, on and off, mixed by its probability."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.concepts = spec.concepts
        m = spec.settings.embedding_size
        self.project = nn.Linear(spec.features, spec.concepts * 2 * m)
        self.score = nn.Linear(2 * m, 1)  # shared by all concepts

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        pairs = functional.leaky_relu(self.project(features)).unflatten(1, (self.concepts, -1))
        on, off = pairs.chunk(2, dim=2)  # each (rows, k, m)
        logits = self.competing(self.score(pairs).squeeze(2))  # (rows, k)
        p = logits.sigmoid()[..., None]
        mixed = torch.lerp(off, on, p)  # p * on + (1 - p) * off
        return Code(logits, mixed, on, off, aligned=p, residual=pairs)


RECIPES["cem"] = Recipe(
    "CEM", EmbeddingBottleneck, (Stage(interventions=randint),), colour="#D55E00"
)
RECIPES["cem-no-randint"] = Recipe(
    "CEM without RandInt", EmbeddingBottleneck, colour="#CC3311", marker="X"
)
