"""Fitting an anchor, which lets any model say what it would predict had the concepts been others.

With c for a row's k true concepts and l for the model's class logits, an anchor has these parts:

- The rule b(c) is a logistic regression of the label on the concepts, which gives centred class
  logits. Its inputs, `rule.design(c)`, are a constant, the k concepts (each less its base rate,
  times 2), and then some products of those. `rule.weights` is (1 + k + products, classes).
- h = v b(c) + w l, with two fitted numbers v and w, predicts from the rule and the model together.
- The slopes A and an intercept are a regression of h on b(c). What that leaves of h is the
  residual, which a what-if keeps while it replaces c.
- The reader predicts the concepts for a model that has no predictions of them.

A `Split` holds the inputs `x` of some rows, their concepts `c` with NaN for a blank, and their
labels `y`. `small_fits` runs a function on one thread. `cbmlib.models.anchor` applies an anchor.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.data import ConceptData, Split
from cbmlib.device import small_fits
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.models.anchor import Anchor, ConceptRule, centred_logits
from cbmlib.models.base import Code
from cbmlib.models.inference import in_batches
from cbmlib.models.inputs import by_name, encoded
from cbmlib.models.residual import reads_a_residual

RULE_ROWS = 20_000  # the most that fit the rule
MODEL_ROWS = 5000  # the most that pass through a model
STEPS = 100  # of L-BFGS, in each fit
RULE_PENALTY = 0.1  # weak, since it only keeps the weights finite where the concepts fix the label
MOST_PRODUCTS = 30
MOST_STEMS = 256  # the products that are tried with one more concept; this bounds the time
SEARCHED_CLASSES = 5
FALSE_PRODUCT = 0.05  # the chance that a round of the search takes a product that does nothing
LEAST_INFORMATION = 25  # to call a weight chance; its standard error is then at most 0.2
WORTH_AN_ANCHOR = 0.03  # nats of validation loss


def anchor_for(model: ConceptModel, data: ConceptData, seed: int = 0) -> Anchor | None:
    """Return the anchor that a newly trained model carries, or None if its own head serves.

    A model without a residual can still leak through its concepts' scores. So it goes without an
    anchor only if, given the true concepts, it predicts the validation rows about as well as one.
    """
    rows = sample_of(data["val"], seed)

    def both_logits(code: Code, concepts: Tensor | None) -> list[Tensor]:
        return [model.decode(code), model.decode(code, concepts)]

    logits = in_batches(model, rows.x, by_name(model.spec, rows.c), both_logits)
    unaided, intervened = map(torch.tensor, logits)
    anchor = _fit_weights(fit_rule(data, seed), unaided, rows)
    if not reads_a_residual(model):
        concepts = torch.tensor(rows.c)
        labels = torch.tensor(rows.y)
        anchored = anchor.logits(concepts, anchor.residual(unaided, concepts))
        anchored_loss = functional.cross_entropy(anchored, labels)
        if functional.cross_entropy(intervened, labels) <= anchored_loss + WORTH_AN_ANCHOR:
            return None
    return replace(anchor, reader=_fit_reader(model, data, seed))


@torch.no_grad()
def joined_to(model: ConceptModel, rule: ConceptRule, data: ConceptData, seed: int) -> Anchor:
    """Return the anchor that joins the rule to a model, whether that model needs one or not."""
    rows = sample_of(data["val"], seed)
    logits = [model.classify(model.head_input(code)).cpu() for _, code in encoded(model, rows.x)]
    anchor = _fit_weights(rule, torch.cat(logits), rows)
    return replace(anchor, reader=_fit_reader(model, data, seed))


@small_fits()
def fit_rule(data: ConceptData, seed: int = 0, device: torch.device | str = "cpu") -> ConceptRule:
    """Fit b(c) on the training and validation rows. Products join it while the labels need them."""
    splits = data["train"], data["val"]
    all_concepts = np.vstack([split.c for split in splits])
    all_labels = np.concatenate([split.y for split in splits])
    drawn = np.random.default_rng(seed).permutation(len(all_labels))[:RULE_ROWS]
    concepts = torch.tensor(all_concepts[drawn], device=device)
    labels = torch.tensor(all_labels[drawn], device=device)

    k = len(data.concept_names)
    classes = len(data.class_names)
    base_rates = (concepts.nansum(0) + 0.5) / ((~concepts.isnan()).sum(0) + 1)
    no_products = concepts.new_zeros(0, k, dtype=torch.bool)
    rule = ConceptRule(base_rates, no_products, concepts.new_zeros(1 + k, classes))
    rule = _refitted(rule, concepts, labels)
    while len(rule.products) < MOST_PRODUCTS:
        product = _missing_product(rule, concepts, labels)
        if product is None:
            break
        products = torch.vstack([rule.products, product])
        weights = torch.vstack([rule.weights, concepts.new_zeros(classes)])
        rule = _refitted(ConceptRule(base_rates, products, weights), concepts, labels)
    weights = _without_chance_effects(rule, concepts, labels)
    return ConceptRule(base_rates.cpu(), rule.products.cpu(), weights.cpu())


def _without_chance_effects(rule: ConceptRule, concepts: Tensor, labels: Tensor) -> Tensor:
    """Return the rule's weights, with 0 for each concept whose effect chance would explain.

    Even a small weight flips the close decisions. A weight must earn its price by Schwarz's
    criterion, which is half the log of what the rows can tell of it. So it stays where they tell
    little, as they do of a rare concept, or of any concept if the others fix the label.

    What they tell is `information`, the Fisher information of the concept's weight. With two
    classes, `row_variances` is the usual p (1 - p). The concepts are tried in turn, without
    refitting the others, and the constant and the products are never dropped.
    """
    design = rule.design(concepts)
    weights = rule.weights.clone()
    logits = design @ weights
    row_variances = (1 - logits.softmax(1).square().sum(1)) / 2
    loss = functional.cross_entropy(logits, labels, reduction="sum")
    for column in range(1, 1 + concepts.shape[1]):
        information = row_variances @ design[:, column].square()
        logits_without = logits - design[:, column, None] * weights[column]
        loss_without = functional.cross_entropy(logits_without, labels, reduction="sum")
        if information > LEAST_INFORMATION and loss_without - loss < information.log() / 2:
            weights[column] = 0
            logits = logits_without
            loss = loss_without
    return weights


def _refitted(rule: ConceptRule, concepts: Tensor, labels: Tensor) -> ConceptRule:
    """Return the rule with the weights that best predict the labels, under a weak penalty."""
    design = rule.design(concepts)

    def loss(weights: Tensor) -> Tensor:
        misfit = functional.cross_entropy(design @ weights, labels, reduction="sum")
        return (misfit + RULE_PENALTY * weights.square().sum()) / len(labels)

    return replace(rule, weights=_minimised(loss, rule.weights))


def _missing_product(rule: ConceptRule, concepts: Tensor, labels: Tensor) -> Tensor | None:
    """Return the product of concepts that goes most with the rule's errors, unless by chance.

    The product is a mask (k,) of its concepts. Each candidate is a shorter product, its stem, times
    one further concept. All get a score test, for the classes with most errors: z is the loss's
    slope in the weight that the candidate would have, over that slope's standard error. The best
    must pass a two-sided test at the level `FALSE_PRODUCT`, divided by the number of candidates
    (Bonferroni). Otherwise the result is None.
    """
    k = concepts.shape[1]
    design = rule.design(concepts)
    centred = design[:, 1 : 1 + k]
    stems = _stems(rule)
    stem_values = torch.stack([centred[:, members].prod(1) for members in stems], 1)
    chances = (design @ rule.weights).softmax(1)
    errors = functional.one_hot(labels, chances.shape[1]) - chances

    squared_z = design.new_zeros(len(stems), k)
    for label in errors.square().sum(0).argsort(descending=True)[:SEARCHED_CLASSES]:
        score = (stem_values * errors[:, label, None]).T @ centred
        row_variances = chances[:, label, None] * (1 - chances[:, label, None])
        variance = (stem_values.square() * row_variances).T @ centred.square()
        # One is added, since a few rare rows would otherwise look like strong evidence.
        squared_z = squared_z.maximum(score.square() / (variance + 1))
    squared_z[stems] = 0  # a concept is never multiplied by itself

    threshold = NormalDist().inv_cdf(FALSE_PRODUCT / 2 / squared_z.numel())
    if squared_z.max() < threshold**2:
        return None
    stem, concept = divmod(int(squared_z.argmax()), k)
    product = stems[stem].clone()
    product[concept] = True
    return product


def _stems(rule: ConceptRule) -> Tensor:
    """Return masks (stems, k) of the rule's products, then of single concepts, then of pairs.

    Pairs are there for parity, where three concepts matter and no two of them do.
    """
    k = len(rule.base_rates)
    strongest_first = rule.weights[1 : 1 + k].norm(dim=1).argsort(descending=True)
    singles = functional.one_hot(strongest_first[:MOST_STEMS], k).bool()
    pairs = [first | second for first, second in combinations(singles[:20], 2)]
    return torch.vstack([rule.products, singles, *pairs])[:MOST_STEMS]


@small_fits()
def _fit_weights(rule: ConceptRule, logits: Tensor, rows: Split) -> Anchor:
    """Join a rule to a model's `logits`, on `rows` that the model has not learned by heart.

    It fits v and w of h = v b(c) + w l to the labels, and then regresses h on b(c). w is set to 0
    unless it lowers the summed loss by half the log of the number of rows, which is the price of
    one more parameter. The anchor that it returns has no reader yet.
    """
    labels = torch.tensor(rows.y)
    b = rule(torch.tensor(rows.c))
    both = torch.stack([b, centred_logits(logits.float())], 2)  # (rows, classes, 2)
    rule_alone = torch.tensor([1.0, 0.0])  # the v and w that stand where the rows say little

    def loss(weights: Tensor) -> Tensor:
        misfit = functional.cross_entropy(both @ weights, labels, reduction="sum")
        return (misfit + 0.5 * (weights - rule_alone).square().sum()) / len(labels)

    weights = _minimised(loss, rule_alone)
    scale = _minimised(lambda scale: loss(scale * rule_alone), torch.tensor(1.0))
    gain = len(labels) * (loss(scale * rule_alone) - loss(weights))
    if gain < math.log(len(labels)) / 2:  # by Schwarz's criterion, the model knows nothing more
        weights = scale * rule_alone
    h = both @ weights
    slopes = _slopes(b, h)
    return Anchor(
        rule,
        rule_weight=weights[0].clone(),
        model_weight=weights[1].clone(),
        slopes=slopes,
        intercept=(h - b @ slopes).mean(0),
    )


def _slopes(b: Tensor, h: Tensor) -> Tensor:
    """Return A (classes, classes), from a ridge regression of the logits h on the rule's logits b.

    Both are (rows, classes). The penalty, which is about one row's squared length, draws A towards
    the identity times `shared_slope`, the best single slope. So where the rows say little, as of a
    class that they lack, all classes share that slope. The added ones keep it defined if b is
    constant.
    """
    b = (b - b.mean(0)).double()
    h = h.double()
    shared_slope = ((b * h).sum() + 1) / (b.square().sum() + 1)
    penalty = (b.square().sum(1).mean() + 1) * torch.eye(b.shape[1])
    slopes = torch.linalg.solve(b.T @ b + penalty, b.T @ h + shared_slope * penalty)
    return slopes.float().contiguous()


def _fit_reader(model: ConceptModel, data: ConceptData, seed: int) -> Tensor | None:
    """Return weights (1 + width, k) that read the concepts off the input of the model's head.

    The head is the model's last part, which turns `width` numbers into class logits. The result is
    None if the model's recipe trains it to predict the concepts, or if the model is opaque: a
    user's function, of which only the class logits can be seen.
    """
    if model.is_opaque or RECIPES[model.spec.recipe].learns_concepts:
        return None
    rows = sample_of(data["train"], seed)
    head_input = predict(model, rows.x).representation
    return _logistic_regressions(torch.tensor(head_input), torch.tensor(rows.c))


@small_fits()
def _logistic_regressions(inputs: Tensor, concepts: Tensor) -> Tensor:
    """Return the intercept and slopes (1 + width, k) that predict each concept from `inputs`.

    `inputs` is (rows, width). Blank concepts get no weight in the loss. The fit has a ridge
    penalty, on inputs that are centred and divided by one common spread, and the result is
    converted back to the inputs' own units.
    """
    centre = inputs.mean(0)
    spread = (inputs - centre).square().mean().sqrt().clamp(min=1e-6)
    scaled = (inputs - centre) / spread
    is_known = ~concepts.isnan()

    def loss(weights: Tensor) -> Tensor:
        misfit = functional.binary_cross_entropy_with_logits(
            weights[0] + scaled @ weights[1:], concepts.nan_to_num(), is_known, reduction="sum"
        )
        return (misfit + 0.5 * weights.square().sum()) / len(inputs)

    weights = _minimised(loss, torch.zeros(1 + len(centre), concepts.shape[1]))
    slopes = weights[1:] / spread
    return torch.vstack([weights[0] - centre @ slopes, slopes])


@torch.enable_grad()
def _minimised(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Return the weights at which a smooth loss is lowest."""
    weights = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS(
        [weights], max_iter=STEPS, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        value = loss(weights)
        value.backward()
        return value.detach()

    optimiser.step(evaluate)
    return weights.detach()


def sample_of(rows: Split, seed: int) -> Split:
    """Return all the rows, or `MODEL_ROWS` random ones if there are more."""
    if len(rows) <= MODEL_ROWS:
        return rows
    return rows[np.sort(np.random.default_rng(seed).permutation(len(rows))[:MODEL_ROWS])]
