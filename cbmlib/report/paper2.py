"""The numbers and claims of Espinosa Zarlenga, each with the rule that judges it.

Our images and backbone differ from the paper's, so a number is judged by the comparison that it
supports and not by its digits. The models of each panel are inferred from the paper's text.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any

from cbmlib.data import ConceptData
from cbmlib.models.settings import LINT
from cbmlib.report.claims import Claim, Quantity, Rule, above, below, result, within
from cbmlib.scoring import METRIC_NAMES
from cbmlib.study import Factor, Study, Variant, variant

BLACK_BOX = "black-box"
INDEPENDENT = "independent-cbm"
JOINT = "joint-cbm"
HYBRID = "hybrid-cbm"
HYBRID_RANDINT = variant(HYBRID, use_randint=True)
INTERVENABLE = ("cem", "probcbm", "small-hybrid-cbm")  # Figures 4 and 7, left
UNINTERVENABLE = (JOINT, "logit-cbm", HYBRID, "cem-no-randint", "pcbm", "residual-pcbm")  # right
UNBOUNDED = ("logit-cbm", "pcbm", "residual-pcbm")  # those whose concepts are no probabilities
FIGURE_6 = ("logit-cbm", HYBRID, "cem-no-randint")
WITH_RESIDUAL = (HYBRID, "cem-no-randint")  # of FIGURE_6
# Appendix B.2 trains these too, and the text makes no claim about their curves.
WITHOUT_CLAIMS = ("sequential-cbm", "independent-logit-cbm", "sequential-logit-cbm")
ALL_MODELS = (BLACK_BOX, INDEPENDENT, *INTERVENABLE, *UNINTERVENABLE, *WITHOUT_CLAIMS)
FINE_TUNED = (INDEPENDENT, HYBRID, HYBRID + LINT, "cem-no-randint", "cem-no-randint" + LINT)
# The last block is fine-tuned at a size and with the seeds that two cores can bear.
BLOCK_IMAGE_SIZE = 128
BLOCK_SEEDS = 3
FIDELITIES = ("task_accuracy", "concept_auc")


def figure_3(fewest: str) -> list[Claim]:
    """Return the claim that losing concepts costs the Independent CBM more than the Joint CBM.

    `fewest` names the dataset with the fewest concept groups.
    """

    def loss(model: str) -> Quantity:
        return result("cub", model, "task_accuracy") - result(fewest, model, "task_accuracy")

    extra_loss = loss(INDEPENDENT) - loss(JOINT)
    text = "From all groups to the fewest, the Independent CBM's loss minus the Joint CBM's"
    return [_claim("Figure 3", text, above(extra_loss, 0))]


def figure_4() -> list[Claim]:
    """Return the claims on which models stay intervenable with incomplete concepts."""
    claims = []
    for model in INTERVENABLE:
        lead = _incomplete(model, "intervention_auc") - _incomplete(INDEPENDENT, "intervention_auc")
        text = f"{variant(model).title} stays intervenable: area minus the Independent CBM's"
        claims.append(_claim("Figure 4", text, above(lead, -1)))
    for unfit in (*map(variant, UNINTERVENABLE), *map(fixed, UNBOUNDED)):
        text = f"{unfit.title} is not intervenable: gain from corrections"
        claims.append(_claim("Figure 4", text, below(_gain(unfit), 3), headline=not unfit.changes))
    return claims


def figure_7() -> list[Claim]:
    """Return the claims that every model is intervenable when it has all of CUB's concepts."""
    claims = []
    for model in (INDEPENDENT, *INTERVENABLE, *UNINTERVENABLE):
        text = f"{variant(model).title} is intervenable on all concepts: gain from corrections"
        rule = above(_gain(model, "cub"), 0)
        claims.append(_claim("Figure 7", text, rule, headline=model in UNINTERVENABLE))
    return claims


def figure_5() -> list[Claim]:
    """Return the claims that L_int alone makes a black box intervenable, and aligns its neurons."""
    helps = above(_gain(BLACK_BOX + LINT), 3)
    auc = _incomplete(BLACK_BOX + LINT, "concept_auc")
    aligns = above(auc - _incomplete(BLACK_BOX, "concept_auc"), 0, "with minus without L_int")
    auc_text = "Black box + L_int: its neurons' concept AUC"
    return [
        _claim("Figure 5", "Black box + L_int: gain from corrections", helps),
        _claim("Figure 5", auc_text, aligns, shown=auc, published=80.79),
    ]


def figures_6_and_8() -> list[Claim]:
    """Return the claims that L_int raises each model's intervention AUC.

    An unbounded model must beat itself without L_int under both conventions of intervention.
    """
    claims = []
    for where, models in (("Figure 6", FIGURE_6), ("Figure 8", UNINTERVENABLE)):
        for model in models:
            auc = _incomplete(model + LINT, "intervention_auc")
            lead = auc - _incomplete(model, "intervention_auc")
            rules = [above(lead, 0, "with minus without L_int")]
            if model in UNBOUNDED:
                lead = auc - _incomplete(fixed(model), "intervention_auc")
                rules.append(above(lead, 0, "with minus without L_int, both at -5 and +5,"))
            text = f"{auc.model.title}: area under the curve"
            is_repeat = where == "Figure 8" and model in FIGURE_6
            claims.append(_claim(where, text, *rules, shown=auc, headline=not is_repeat))
    return claims


def section_6_1() -> list[Claim]:
    """Return the claims that L_int costs little fidelity, unlike RandInt.

    The paper says that it is free for the large Hybrid, and often free for the others.
    """
    claims = []
    for model, metric in product((*UNINTERVENABLE, BLACK_BOX), FIDELITIES):
        fall = _incomplete(model, metric) - _incomplete(model + LINT, metric)
        text = f"{variant(model).title}: fall in {METRIC_NAMES[metric]} from L_int"
        claims.append(_claim("Section 6.1", text, below(fall, 2), headline=model == HYBRID))
    # "Unlike RandInt" is the opposite of the rule above: one fall of 2 or more is enough.
    falls = [_incomplete(HYBRID, name) - _incomplete(HYBRID_RANDINT, name) for name in FIDELITIES]
    rules = [above(fall, 2, "this fall, or that in concept AUC,") for fall in falls]
    text = "Large Hybrid CBM: fall in task accuracy from RandInt"
    return [*claims, replace(_claim("Section 6.1", text, *rules), any_rule=True)]


def section_6_2() -> list[Claim]:
    """Return the claims that a Hybrid with L_int beats the Independent CBM, and weighs alike."""
    leaky = HYBRID + LINT

    def lead(metric: str, rival: str = INDEPENDENT) -> Quantity:
        return _incomplete(leaky, metric) - _incomplete(rival, metric)

    def claim(model: str, metric: str, published: float | None, *rules: Rule) -> Claim:
        shown = _incomplete(model, metric)
        headline = model == leaky and published is not None
        return _claim(
            "Section 6.2", str(shown), *rules, shown=shown, published=published, headline=headline
        )

    tested = "Hybrid + L_int minus Independent"
    more_accurate = above(lead("task_accuracy"), 0, tested)
    same_auc = within(lead("concept_auc"), 1, 0, tested)
    better_curve = above(lead("intervention_auc"), 0, tested)
    better_end = above(lead("intervened_accuracy"), 0, tested)
    # The Independent CBM's overlap is that between two of its seeds.
    same_weights = within(
        lead("top5_overlap"), 0.5, 0, "Hybrid + L_int minus two Independent seeds"
    )
    due_to_lint = above(lead("top5_overlap", rival=HYBRID), 0, "with minus without L_int")
    return [
        claim(leaky, "task_accuracy", 73.31, more_accurate),
        claim(INDEPENDENT, "task_accuracy", 47.61, more_accurate),
        claim(leaky, "concept_auc", 93.65, same_auc),
        claim(INDEPENDENT, "concept_auc", 93.90, same_auc),
        claim(leaky, "intervention_auc", None, better_curve),
        claim(leaky, "intervened_accuracy", None, better_end),
        claim(leaky, "top5_overlap", 4.31, same_weights, due_to_lint),
        claim(INDEPENDENT, "top5_overlap", 4.45, same_weights),
        claim(HYBRID, "top5_overlap", 2.01, due_to_lint),
    ]


def theorem_a_1(weights: Sequence[float]) -> list[Claim]:
    """Return the claims that the shortfall from sufficiency vanishes as L_int's weight grows.

    From one weight to the next, a growth below 0.02 nats is within the estimator's error.
    """
    claims = []
    for dataset, model in product(("dot", "trig"), WITH_RESIDUAL):
        shortfalls = [
            result(dataset, variant(model, lint_weight=weight), "sufficiency_shortfall")
            for weight in weights
        ]
        name = f"{dataset.capitalize()}: {variant(model).title}"
        text = f"{name}, shortfall at the largest weight"
        claims.append(_claim("Theorem A.1", text, below(shortfalls[-1], 0.1)))

        rules = [
            Rule(after - before, "each step's growth below 0.02", high=0.02)
            for before, after in pairwise(shortfalls)
        ]
        text = f"{name}, growth of the shortfall with the weight"
        claims.append(_claim("Theorem A.1", text, *rules, shown=shortfalls[-1] - shortfalls[0]))
    return claims


def factors() -> list[Factor]:
    """Return the experiments, of one change to the author's recipe each, for a failed claim."""

    def concept_loss(**changes: Any) -> Callable[[Variant], Variant]:
        """Return a function that makes these changes to any model but a PCBM, which has none."""
        return lambda model: model if "pcbm" in model.recipe else variant(model, **changes)

    changes: dict[str, Any] = {
        "AdamW at 0.001 in place of SGD": {"optimiser": "adamw", "learning_rate": 0.001},
        "standardised features": {"standardise": "floored"},
        "no rarity weights": concept_loss(weigh_by_rarity=False),
        "a concept weight of 0.1": concept_loss(concept_weight=0.1),
        "a concept weight of 25": concept_loss(concept_weight=25),
    }
    return [Factor(name, change, seeds=3) for name, change in changes.items()]


def backbone_factors(study: Study, images: ConceptData) -> list[Factor]:
    """Return smaller images as a control, and then the backbone's last block fine-tuned on them.

    There are none in a quick or capped run, or where the scale fine-tunes already.
    """
    if study.scale.is_small or study.scale.fine_tunes:
        return []
    scale = replace(study.scale, image_size=BLOCK_IMAGE_SIZE)

    def smaller(kind: str, last_block: bool) -> ConceptData:
        title = f"{images.title}, {scale.image_size} px"
        data = replace(images, name=f"{images.name}-{kind}", description=title)
        return scale.features(data, study.device, last_block)

    factor = partial(Factor, only=FINE_TUNED, seeds=BLOCK_SEEDS)
    return [
        factor("smaller images", {}, partial(smaller, "small", False)),
        factor(
            "a fine-tuned last block", {"last_block": True}, partial(smaller, "last-block", True)
        ),
    ]


def fixed(model: str) -> Variant:
    """Return the model without L_int, but with interventions that write -5 or +5, as with it."""
    return variant(model, fixed_logits=True)


def _claim(
    where: str,
    text: str,
    *rules: Rule,
    shown: Quantity | None = None,
    published: float | None = None,
    headline: bool = True,
) -> Claim:
    """Return a claim of this paper. Its number is `shown`, or else what its first rule tests."""
    shown = shown or rules[0].quantity
    return Claim(where, text, published, shown, rules=rules, headline=headline, paper=2)


def _incomplete(model: str | Variant, metric: str) -> Quantity:
    """Return the model's metric on CUB-Incomplete."""
    return result("cub-incomplete", model, metric)


def _gain(model: str | Variant, dataset: str = "cub-incomplete") -> Quantity:
    """Return the accuracy that the model gains from an intervention on every concept."""
    return result(dataset, model, "intervened_accuracy") - result(dataset, model, "task_accuracy")
