"""One training step on one thread in float32: forward, losses, backward and AdamW's update.

Inputs are not standardised, on either side.
"""

from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch
from torch.nn import functional

from cbmlib.measures.information import cs_qmi, gram
from cbmlib.models import RECIPES, ConceptModel, Settings, static_cem
from cbmlib.models.base import Batch, Spec
from cbmlib.models.recipes import build
from cbmlib.training.batches import Rows
from cbmlib.training.descent import Descent

from .generated import numbered
from .timing import Row, compared, in_turn

CLASSES = 200
BATCH = 128
ROUNDS = 15
STEPS = 8  # in each round
SHAPES = ((2048, 112), (512, 112), (512, 22))  # features and concepts
Call = Callable[[], object]


def cem_steps() -> Iterator[Row]:
    """Time our CEM's step against that of PyTorch Concepts."""
    for features, concepts in SHAPES:
        batch = _random_batch(features, concepts)
        model = _model("cem", batch)
        theirs, note = _pytorch_concepts(batch, _parameter_count(model))
        times = in_turn({"ours": _our_step(model, batch), "theirs": theirs}, ROUNDS, STEPS)
        case = f"cem-step-{features}x{concepts}"
        yield compared(case, times["ours"], times["theirs"], "ms", 1.5, note)


def fused_cs_qmi() -> Iterator[Row]:
    """Time Eq. 22's two forms. The fast one is kept only while it saves a fifth of a step."""
    batch = _random_batch(*SHAPES[0])
    step = _our_step(_model("static-cem-bl", batch), batch)

    def plain_step() -> None:
        with patch.object(static_cem, "fused_cs_qmi", lambda x, q, w: cs_qmi(gram(x, w), q)):
            step()

    times = in_turn({"fused": step, "plain": plain_step}, ROUNDS, STEPS)
    note = "a StaticCEM+BL step at 2,048 features and 112 concepts, the first paper's CUB"
    yield compared("fused-cs-qmi", times["fused"], times["plain"], "ms", 1.25, note)


def _random_batch(features: int, concepts: int) -> Batch:
    """Draw one batch of random features, concepts and labels, the same each time."""
    torch.manual_seed(0)
    c = (torch.rand(BATCH, concepts) < 0.2).float()
    return Batch(torch.randn(BATCH, features), c, torch.randint(CLASSES, [BATCH]))


def _model(recipe: str, batch: Batch) -> ConceptModel:
    """Build an untrained model that fits the batch."""
    # At the usual rate the one batch is soon learned, and subnormal gradients slow every side.
    settings = Settings(standardise=False, learning_rate=1e-6)
    concept_names = numbered(batch.c.shape[1])
    spec = Spec(recipe, batch.x.shape[1], concept_names, numbered(CLASSES), settings=settings)
    return build(spec).train()


def _parameter_count(model: torch.nn.Module) -> int:
    """Count the numbers in the model's parameters."""
    return sum(parameter.numel() for parameter in model.parameters())


def _our_step(model: ConceptModel, batch: Batch) -> Call:
    """Return a function that trains the model for one step on the batch."""
    (stage,) = RECIPES[model.spec.recipe].gradient_stages
    descent = Descent(model, stage, Rows(batch.x, torch.arange(BATCH), batch.c, batch.y))
    return lambda: descent.step(batch)


def _pytorch_concepts(batch: Batch, our_size: int) -> tuple[Call, str]:
    """Return a step of PyTorch Concepts' CEM, and a note on the two models' sizes.

    Its embedding size comes nearest to our number of parameters. It gets the fused optimiser too,
    and does without the RandInt that our step includes.
    """
    from torch_concepts import Annotations
    from torch_concepts.nn import ConceptEmbeddingModel

    features = batch.x.shape[1]
    k = batch.c.shape[1]
    names = [*numbered(k), "y"]
    size = round(our_size / (k * (features + 1 + CLASSES)))
    annotations = Annotations(labels=names, cardinalities=[1] * k + [CLASSES])
    model = ConceptEmbeddingModel(features, annotations, ["y"], embedding_size=size).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def their_step() -> None:
        concepts, classes = model(query=names, input=batch.x).logits.tensor.split([k, CLASSES], 1)
        loss = functional.binary_cross_entropy_with_logits(concepts, batch.c)
        optimiser.zero_grad()
        (loss + functional.cross_entropy(classes, batch.y)).backward()
        optimiser.step()

    their_size = _parameter_count(model)
    note = f"parameters: ours {our_size:,}, theirs {their_size:,} with embeddings of {size}"
    return their_step, note
