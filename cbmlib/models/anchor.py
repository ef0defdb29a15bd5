"""The anchor, which makes any model answer a what-if.

With c for a row's concepts and l for the model's class logits:

    b(c)    = log p(y | c)             the rule, fitted on true concepts alone
    h       = v b(c) + w l             the best prediction from the rule and the model together
    u       = h - b(c) A - intercept   the residual: what a regression on the rule leaves of h
    g(c, u) = b(c) A + intercept + u

A what-if replaces c and keeps u. The step that g then takes is applied to the model's own
probabilities, so a change that leaves g alone leaves the prediction alone. With a `keep` below 1,
that answer is mixed with the rule's own, at the new concepts.

The slopes A enlarge the rule where the residual matters. The rule averages over the residual, and
such log odds are smaller than those with the residual held fixed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# A class that is ruled out needs a finite logit. The bound is low, since a sure model's residual
# lies in how sure it is.
LEAST_LOG_PROBABILITY = -100.0


@dataclass(frozen=True)
class ConceptRule:
    """b(c): a logistic regression of the label on the concepts, and on some products of them."""

    base_rates: Tensor  # (k,)
    products: Tensor  # (products, k), True for the concepts that each one multiplies
    weights: Tensor  # (1 + k + products, classes)

    def design(self, concepts: Tensor) -> Tensor:
        """Return the regression's inputs: a constant, the centred concepts and their products."""
        centred = 2 * (concepts - self.base_rates).nan_to_num()  # a blank is at its base rate
        products = [centred[:, members].prod(1, keepdim=True) for members in self.products]
        return torch.cat([torch.ones_like(centred[:, :1]), centred, *products], 1)

    def __call__(self, concepts: Tensor) -> Tensor:
        """Return b(c) (rows, classes)."""
        return centred_logits(self.design(concepts) @ self.weights)


@dataclass(frozen=True)
class Anchor:
    """A rule, joined to one model's residual. All its tensors stay on the CPU."""

    rule: ConceptRule
    rule_weight: Tensor  # v
    model_weight: Tensor  # w
    slopes: Tensor  # A (classes, classes)
    intercept: Tensor  # (classes,), which gives u the mean 0
    # For a model that predicts no concepts: a logistic regression of them on what its head reads.
    reader: Tensor | None = None  # (1 + width, k)

    def residual(self, logits: Tensor, concepts: Tensor) -> Tensor:
        """Return u (rows, classes)."""
        b = self.rule(concepts)
        h = self.rule_weight * b + self.model_weight * centred_logits(logits)
        return h - b @ self.slopes - self.intercept

    def logits(self, concepts: Tensor, residual: Tensor) -> Tensor:
        """Return g(c, u) (rows, classes)."""
        return self.rule(concepts) @ self.slopes + self.intercept + residual

    def what_if(
        self, logits: Tensor, residual: Tensor, before: Tensor, after: Tensor, keep: float
    ) -> Tensor:
        """Return the class probabilities, had the concepts been `after` in place of `before`.

        `logits` are the model's with any known concepts set, and `residual` is the row's u. That
        outlasts the change with the chance `kept_share`. Otherwise the rule alone answers.
        """
        with_residual = moved(
            logits.double().softmax(1),
            start=self.logits(before, residual).double().softmax(1),
            end=self.logits(after, residual).double().softmax(1),
        )
        by_rule = self.rule(after).double().softmax(1)
        return by_rule.lerp(with_residual, kept_share(before, after, keep).double())

    def read_concepts(self, head_input: Tensor) -> Tensor:
        """Return the concepts' probabilities (rows, k), for a model that has none of its own."""
        assert self.reader is not None
        return (self.reader[0] + head_input @ self.reader[1:]).sigmoid()

    def tensors(self) -> dict[str, Tensor]:
        """Return all that a saved model stores of its anchor."""
        fields = vars(self) | vars(self.rule)
        return {name: value for name, value in fields.items() if isinstance(value, Tensor)}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Anchor":
        """Return the anchor that `tensors` stored."""
        rest = dict(tensors)
        rule = ConceptRule(rest.pop("base_rates"), rest.pop("products"), rest.pop("weights"))
        return cls(rule, **rest)


def centred_logits(logits: Tensor) -> Tensor:
    """Return log probabilities that are bounded below, less their mean over the classes."""
    bounded = logits.log_softmax(1).clamp(min=LEAST_LOG_PROBABILITY)
    return bounded - bounded.mean(1, keepdim=True)


def moved(probabilities: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Return `probabilities`, after the step that takes the probabilities `start` to `end`.

    A class that shrinks in that step loses the same share here. The classes that grow divide what
    was lost as they do there. Adding the step to the logits instead would fail on a very sure
    model, whose logits can lie further apart than any step.
    """
    tiny = torch.finfo(start.dtype).tiny
    lost = probabilities * (start - end).clamp(min=0) / start.clamp(min=tiny)
    growth = (end - start).clamp(min=0)
    shares = growth / growth.sum(1, keepdim=True).clamp(min=tiny)
    result = probabilities - lost + shares * lost.sum(1, keepdim=True)
    return result / result.sum(1, keepdim=True)


def kept_share(before: Tensor, after: Tensor, keep: float) -> Tensor:
    """Return the share of each row's residual that outlasts a what-if.

    It falls from 1 with no change to `keep` for a concept that flips. Where an edit rewrites more
    than the concept, part of the residual is how strongly the old value showed.
    """
    return 1 - (1 - keep) * (after - before).abs().amax(1, keepdim=True)
