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
from cbmlib.report.claims import Claim, Quantity, Rule, above, below, within
from cbmlib.scoring import METRIC_NAMES
from cbmlib.study import Factor, Study, Variant, variant

INCOMPLETE = "cub-incomplete"
BLACK_BOX, INDEPENDENT, JOINT, HYBRID = "black-box", "independent-cbm", "joint-cbm", "hybrid-cbm"
INTERVENABLE = ("cem", "probcbm", "small-hybrid-cbm")  # Figures 4 and 7, left
UNINTERVENABLE = (JOINT, "logit-cbm", HYBRID, "cem-no-randint", "pcbm", "residual-pcbm")  # right
FIGURE_6 = ("logit-cbm", HYBRID, "cem-no-randint")
# Appendix B.2 trains these too, and the text makes no claim about their curves.
OTHERS = ("sequential-cbm", "independent-logit-cbm", "sequential-logit-cbm")
ALL_MODELS = (BLACK_BOX, INDEPENDENT, *INTERVENABLE, *UNINTERVENABLE, *OTHERS)
UNBOUNDED = ("logit-cbm", "pcbm", "residual-pcbm")  # of UNINTERVENABLE
WITH_RESIDUAL = (HYBRID, "cem-no-randint")  # of FIGURE_6
HYBRID_RANDINT = variant(HYBRID, use_randint=True)
FINE_TUNED = (INDEPENDENT, HYBRID, HYBRID + LINT, "cem-no-randint", "cem-no-randint" + LINT)
# The last block is fine-tuned at a size and with the seeds that two cores can bear.
BLOCK_IMAGE_SIZE = 128
BLOCK_SEEDS = 3
UNWEIGHTED = {"weigh_by_rarity": False}
FIDELITIES = TASK, CONCEPT = "task_accuracy", "concept_auc"
AREA, OVERLAP = "intervention_auc", "top5_overlap"

_claim = partial(Claim, paper=2)


def figure_3(fewest: str) -> list[Claim]:
    """`fewest` names the dataset with the fewest concept groups."""
    independent, joint = (
        _of(model, TASK, "cub") - _of(model, TASK, fewest) for model in (INDEPENDENT, JOINT)
    )
    extra = independent - joint
    text = "From all groups to the fewest, the Independent CBM's loss minus the Joint CBM's"
    return [_claim("Figure 3", text, None, extra, (above(extra, 0),), True)]


def figure_4() -> list[Claim]:
    claims = []
    for model in INTERVENABLE:
        lead = _of(model, AREA) - _of(INDEPENDENT, AREA)
        text = f"{variant(model).title} stays intervenable: area minus the Independent CBM's"
        claims.append(_claim("Figure 4", text, None, lead, (above(lead, -1),), True))
    for unfit in (*map(variant, UNINTERVENABLE), *(fixed(model) for model in UNBOUNDED)):
        gain, text = _gain(unfit), f"{unfit.title} is not intervenable: gain from corrections"
        claims.append(_claim("Figure 4", text, None, gain, (below(gain, 3),), not unfit.changes))
    return claims


def figure_7() -> list[Claim]:
    gains = {model: _gain(model, "cub") for model in (INDEPENDENT, *INTERVENABLE, *UNINTERVENABLE)}
    text = "{} is intervenable on all concepts: gain from corrections"
    return [
        _claim(
            "Figure 7",
            text.format(variant(model).title),
            None,
            gain,
            (above(gain, 0),),
            model in UNINTERVENABLE,
        )
        for model, gain in gains.items()
    ]


def figure_5() -> list[Claim]:
    gain, auc = _gain(BLACK_BOX + LINT), _of(BLACK_BOX + LINT, CONCEPT)
    aligned = (above(auc - _of(BLACK_BOX, CONCEPT), 0, "with minus without L_int"),)
    return [
        _claim(
            "Figure 5",
            "Black box + L_int: gain from corrections",
            None,
            gain,
            (above(gain, 3),),
            True,
        ),
        _claim(
            "Figure 5", "Black box + L_int: its neurons' concept AUC", 80.79, auc, aligned, True
        ),
    ]


def figures_6_and_8() -> list[Claim]:
    """An unbounded model must beat itself without L_int under both conventions of intervention."""
    claims = []
    for where, models in (("Figure 6", FIGURE_6), ("Figure 8", UNINTERVENABLE)):
        for model in models:
            area = _of(model + LINT, AREA)
            rivals = {"with minus without L_int": variant(model)}
            if model in UNBOUNDED:
                rivals["with minus without L_int, both at -5 and +5,"] = fixed(model)
            rules = tuple(above(area - _of(one, AREA), 0, text) for text, one in rivals.items())
            text = f"{variant(model + LINT).title}: area under the curve"
            claims.append(
                _claim(where, text, None, area, rules, where == "Figure 6" or model not in FIGURE_6)
            )
    return claims


def section_6_1() -> list[Claim]:
    """The paper says that L_int is free for the large Hybrid, and often free for the others."""
    claims = []
    for model in (*UNINTERVENABLE, BLACK_BOX):
        for metric in FIDELITIES:
            fall = _of(model, metric) - _of(model + LINT, metric)
            text = f"{variant(model).title}: fall in {METRIC_NAMES[metric]} from L_int"
            claims.append(
                _claim("Section 6.1", text, None, fall, (below(fall, 2),), model == HYBRID)
            )
    falls = [_of(HYBRID, metric) - _of(HYBRID_RANDINT, metric) for metric in FIDELITIES]
    # "Unlike RandInt" is the opposite of the rule above: one fall of 2 or more is enough.
    rules = tuple(above(fall, 2, "this fall, or that in concept AUC,") for fall in falls)
    text = "Large Hybrid CBM: fall in task accuracy from RandInt"
    return [*claims, _claim("Section 6.1", text, None, falls[0], rules, True, any_rule=True)]


def section_6_2() -> list[Claim]:
    def both(metric: str) -> tuple[Quantity, Quantity, Quantity]:
        hybrid, independent = _of(HYBRID + LINT, metric), _of(INDEPENDENT, metric)
        return hybrid, independent, hybrid - independent

    def claim(
        published: float | None, quantity: Quantity, rules: list[Rule], headline: bool = False
    ) -> Claim:
        return _claim("Section 6.2", str(quantity), published, quantity, tuple(rules), headline)

    versus = "Hybrid + L_int minus Independent"
    task, task_baseline, task_lead = both(TASK)
    auc, auc_baseline, auc_lead = both(CONCEPT)
    area, _, area_lead = both(AREA)
    after, _, after_lead = both("intervened_accuracy")
    overlap, between_seeds, overlap_lead = both(OVERLAP)
    without = _of(HYBRID, OVERLAP)
    more_accurate = above(task_lead, 0, versus)
    same_auc = within(auc_lead, 1, 0, versus)
    same_weights = within(overlap_lead, 0.5, 0, "Hybrid + L_int minus two Independent seeds")
    from_lint = above(overlap - without, 0, "with minus without L_int")
    return [
        claim(73.31, task, [more_accurate], True),
        claim(47.61, task_baseline, [more_accurate]),
        claim(93.65, auc, [same_auc], True),
        claim(93.90, auc_baseline, [same_auc]),
        claim(None, area, [above(area_lead, 0, versus)]),
        claim(None, after, [above(after_lead, 0, versus)]),
        claim(4.31, overlap, [same_weights, from_lint], True),
        claim(4.45, between_seeds, [same_weights]),
        claim(2.01, without, [from_lint]),
    ]


def theorem_a_1(weights: Sequence[float]) -> list[Claim]:
    """From one weight to the next, a growth below 0.02 nats is within the estimator's error."""
    claims = []
    for (dataset, title), model in product({"dot": "Dot", "trig": "Trig"}.items(), WITH_RESIDUAL):
        shortfalls = [
            _of(variant(model, lint_weight=w), "sufficiency_shortfall", dataset) for w in weights
        ]
        steps = [after - before for before, after in pairwise(shortfalls)]
        name, last, growth = (
            f"{title}: {variant(model).title}",
            shortfalls[-1],
            shortfalls[-1] - shortfalls[0],
        )
        rules = tuple(Rule(step, "each step's growth below 0.02", high=0.02) for step in steps)
        claims += [
            _claim(
                "Theorem A.1",
                f"{name}, shortfall at the largest weight",
                None,
                last,
                (below(last, 0.1),),
                True,
            ),
            _claim(
                "Theorem A.1",
                f"{name}, growth of the shortfall with the weight",
                None,
                growth,
                rules,
                True,
            ),
        ]
    return claims


def factors() -> list[Factor]:
    """One change each to the author's recipe, for the claims that were not reproduced."""

    def concept_loss(**changes: Any) -> Callable[[Variant], Variant]:
        """A PCBM has no such loss."""
        return lambda model: model if "pcbm" in model.recipe else variant(model, **changes)

    changes: dict[str, Any] = {
        "AdamW at 0.001 in place of SGD": {"optimiser": "adamw", "learning_rate": 0.001},
        "standardised features": {"standardise": "floored"},
        "no rarity weights": concept_loss(**UNWEIGHTED),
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
    """Without L_int, but an intervention writes -5 or +5, as it does with L_int."""
    return variant(model, fixed_logits=True)


def _of(model: str | Variant, metric: str, dataset: str = INCOMPLETE) -> Quantity:
    return Quantity(dataset, variant(model), metric)


def _gain(model: str | Variant, dataset: str = INCOMPLETE) -> Quantity:
    return _of(model, "intervened_accuracy", dataset) - _of(model, TASK, dataset)
