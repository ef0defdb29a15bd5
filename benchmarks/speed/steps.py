"""One training step on one thread in float32: forward, losses, backward and AdamW's update.

Inputs are not standardised, on either side.
"""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.model import Spec
from cbmlib.models.recipes import build
from cbmlib.training import Rows
from cbmlib.training.optimisers import Optimiser
from cbmlib.training.trainer import step

from .timing import Row, compared, in_turn

CLASSES, BATCH, ROUNDS, STEPS = 200, 128, 15, 8
# Features and concepts, and how many times its matrix products a step may take.
SHAPES = {(2048, 112): 1.2, (512, 112): 1.5, (512, 22): None}
Call = Callable[[], object]


def cem_steps() -> Iterator[Row]:
    for (features, concepts), allowed in SHAPES.items():
        shape, batch = f"{features}x{concepts}", _batch(features, concepts)
        model = _model("cem", batch)
        theirs, note = _pytorch_concepts(batch, _size(model))
        products, update = _products(model, batch), _update(_model("cem", batch))
        calls = {"ours": _our_step(model, batch), "theirs": theirs, "products": products}
        times = in_turn(calls | {"update": update}, ROUNDS, STEPS)
        ours, floor = times["ours"], times["products"]
        yield compared(f"cem-step-{shape}", ours, times["theirs"], "ms", 1.5, note)
        yield compared(f"cem-floor-{shape}", ours, floor, "ms", allowed and 1 / allowed)
        note = "the reference adds AdamW's fused update to the products"
        yield compared(f"cem-profile-{shape}", ours, floor + times["update"], "ms", None, note)


def information_terms() -> Iterator[Row]:
    for index, (features, concepts) in enumerate(SHAPES):
        batch = _batch(features, concepts)
        full, plain = (_model("static-cem-bl", batch, beta_cib=b, beta_lib=b) for b in (0.25, 0))
        times = in_turn(
            {"with": _our_step(full, batch), "without": _our_step(plain, batch)}, ROUNDS, STEPS
        )
        name = "information-terms" + f"-{features}x{concepts}" * bool(index)
        note = "" if index else "2,048 features and 112 concepts, the first paper's CUB"
        yield compared(name, times["with"], times["without"], "ms", 1 / 1.5, note)


def _batch(features: int, concepts: int) -> Rows:
    torch.manual_seed(0)
    c = (torch.rand(BATCH, concepts) < 0.2).float()
    return Rows(torch.randn(BATCH, features), c, torch.randint(CLASSES, [BATCH]))


def _model(recipe: str, batch: Rows, **changes: float) -> ConceptModel:
    names = ([*map(str, range(count))] for count in (batch.c.shape[1], CLASSES))
    # At the usual rate the one batch is soon learned, and subnormal gradients slow every side.
    settings = Settings(standardise=False, learning_rate=1e-6).changed(**changes)
    model = build(Spec(recipe, batch.x.shape[1], next(names), next(names), settings))
    model.in_trainer = True
    return model.train()


def _size(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _our_step(model: ConceptModel, batch: Rows) -> Call:
    (stage,) = RECIPES[model.spec.recipe].stages
    optimiser = Optimiser(model.parameters(), stage, model.spec.settings)
    return lambda: step(model, stage, batch, optimiser)


def _products(model: ConceptModel, batch: Rows) -> Call:
    """The step's five large products, laid out as the step lays them out, into ready memory."""
    project, head = (
        model.get_parameter(f"{n}.weight").data for n in ("bottleneck.project", "head.linear")
    )
    x, embeddings = batch.x.T.contiguous(), torch.randn(len(project), BATCH)
    read, logits = torch.randn(head.shape[1], BATCH), torch.randn(BATCH, CLASSES)
    pairs = [
        (project, x),
        (embeddings, x.T),
        (read.T, head.T),
        (logits.T, read.T),
        (head.T, logits.T),
    ]
    ready = [left @ right for left, right in pairs]
    return lambda: [torch.mm(*pair, out=out) for pair, out in zip(pairs, ready, strict=True)]


def _update(model: ConceptModel) -> Call:
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.AdamW(model.parameters(), fused=True).step


def _pytorch_concepts(batch: Rows, our_size: int) -> tuple[Call, str]:
    """Its CEM with the embedding size that comes nearest to our number of parameters.

    It gets the fused optimiser too, and does without the RandInt that our step includes.
    """
    from torch_concepts import Annotations
    from torch_concepts.nn import ConceptEmbeddingModel

    features, k = batch.x.shape[1], batch.c.shape[1]
    names, size = [*map(str, range(k)), "y"], round(our_size / (k * (features + 1 + CLASSES)))
    annotations = Annotations(labels=names, cardinalities=[1] * k + [CLASSES])
    model = ConceptEmbeddingModel(features, annotations, ["y"], embedding_size=size).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def their_step() -> None:
        concepts, classes = model(query=names, input=batch.x).logits.tensor.split([k, CLASSES], 1)
        loss = functional.binary_cross_entropy_with_logits(concepts, batch.c)
        optimiser.zero_grad()
        (loss + functional.cross_entropy(classes, batch.y)).backward()
        optimiser.step()

    note = f"parameters: ours {our_size:,}, theirs {_size(model):,} with embeddings of {size}"
    return their_step, note
