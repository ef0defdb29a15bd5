"""The numbers and claims of Li, Yu and Jenssen, each with the rule that judges it.

On images, our data or backbone differs from the paper's in ways it does not let us remove, so a
number there is judged by the comparison it supports and not by its digits.
"""

from typing import Any

from cbmlib.report.claims import Claim, Quantity, above, below, within
from cbmlib.scoring import METRIC_NAMES
from cbmlib.study import Factor, Variant, variant

STATIC, BL, CEM = variant("static-cem"), variant("static-cem-bl"), variant("cem")
STRAIGHT_THROUGH = variant(STATIC, straight_through=True)
TASK, CONCEPT = ACCURACIES = ("task_accuracy", "concept_accuracy")
CLMS = ("clm_predictor", "clm_matrix")

NAMES = {
    "xor": "XOR",
    "dot": "Dot",
    "trig": "Trig",
    "mnist": "MNIST",
    "mnist-shift": "MNIST shift",
    "cub": "CUB",
    "chexpert": "CheXpert",
    "mimic": "MIMIC-CXR",
    "nih": "NIH stand-in",
    "nih-shift": "NIH stand-in, shift",
}

# Task accuracy, concept accuracy, predictor CLM, matrix CLM.
TABLE_1: dict[str, dict[str, tuple[float, ...]]] = {
    "xor": {
        "hard-cbm": (74.17, 99.17),
        "static-cem": (73.17, 99.58, -0.0046, 0.0183),
        "cem": (99.33, 99.67, 0.0147, 0.0205),
    },
    "dot": {
        "hard-cbm": (64.83, 99.67),
        "static-cem": (60.67, 98.42, -0.0011, -0.0583),
        "cem": (97.33, 99.00, 0.5019, 0.3468),
    },
    "trig": {
        "hard-cbm": (82.33, 99.33),
        "static-cem": (84.33, 97.72, 0.0258, -0.6794),
        "cem": (98.00, 99.39, 0.3608, 0.0994),
    },
}
# The baseline, then task and concept accuracy: of StaticCEM+BL, and of the baseline.
TABLES_2_AND_3: dict[str, tuple[str, tuple[float | None, ...], tuple[float | None, ...]]] = {
    "mnist": ("probcbm", (89.67, 93.42), (86.67, 93.80)),
    "chexpert": ("beyond-cbm", (85.04, 79.55), (84.19, None)),
    "cub": ("cem", (53.57, 87.55), (43.51, 71.15)),
    "mnist-shift": ("probcbm", (52.19, 61.49), (52.10, 55.40)),
    "mimic": ("beyond-cbm", (64.24, 89.42), (65.80, None)),
    "nih": ("beyond-cbm", (None, None), (None, None)),
    "nih-shift": ("beyond-cbm", (None, None), (None, None)),
}
# Accuracy after an intervention on every concept, and the gain.
TABLE_4 = {
    "mnist": (94.42, 4.75),
    "cub": (61.79, 8.22),
    "chexpert": (85.04, 0.00),
    "mimic": (65.80, 1.56),
}
# The prototype's entry for digit 1, then that concept's value when off and when on.
FIGURE_3 = (-14.1131, 2.2124, 1.0443)
# Task and concept accuracy. The main configuration has both bottlenecks.
TABLE_8 = {
    variant(BL, beta_cib=0, beta_lib=0): (87.92, 93.06),
    variant(BL, beta_cib=0): (88.42, 92.60),
    variant(BL, beta_lib=0): (76.67, 92.88),
    BL: (89.67, 93.42),
}


def table_1(dataset: str) -> list[Claim]:
    gaps = {
        metric: Quantity(dataset, CEM, metric) - Quantity(dataset, STATIC, metric)
        for metric in CLMS
    }
    claims = []
    for model, numbers in TABLE_1[dataset].items():
        for metric, published in zip((*ACCURACIES, *CLMS), numbers, strict=False):
            quantity = Quantity(dataset, variant(model), metric)
            if metric == "clm_matrix":  # its digits depend on kernel widths that are not published
                rule = above(gaps[metric], 0, "CEM minus StaticCEM")
            else:
                rule = within(quantity, 3 if metric in ACCURACIES else 0.1, published)
            claims.append(Claim("Table 1", _name(quantity), published, quantity, (rule,)))
    for column, (metric, gap) in enumerate(gaps.items(), start=len(ACCURACIES)):
        published = TABLE_1[dataset]["cem"][column] - TABLE_1[dataset]["static-cem"][column]
        text = f"{NAMES[dataset]}: {METRIC_NAMES[metric]} of CEM minus StaticCEM"
        headline = metric == "clm_predictor"
        claims.append(Claim("Table 1", text, published, gap, (above(gap, 0),), headline))
    return claims


def theorem_1(dataset: str) -> list[Claim]:
    leaks = [Quantity(dataset, model, "leakage") for model in (STATIC, STRAIGHT_THROUGH)]
    return [
        Claim("Theorem 1", _name(leak), None, leak, (below(leak, 0.05),), dataset == "trig")
        for leak in leaks
    ]


def table_2(dataset: str) -> list[Claim]:
    return _against_baseline("Table 2", dataset, margin=-1)


def table_3(dataset: str) -> list[Claim]:
    accuracy = Quantity(dataset, BL, TASK)
    lead = accuracy - Quantity(dataset, variant("majority"), TASK)
    text = f"{NAMES[dataset]}: StaticCEM+BL beats the majority class"
    rule = above(lead, 0, "StaticCEM+BL minus majority")
    beats_majority = Claim("Table 3", text, TABLES_2_AND_3[dataset][1][0], accuracy, (rule,), True)
    return [*_against_baseline("Table 3", dataset, margin=-2), beats_majority]


def table_4(dataset: str) -> list[Claim]:
    """On a dataset that the table leaves out, this still tests that interventions help."""
    after = Quantity(dataset, BL, "intervened_accuracy")
    gain = after - Quantity(dataset, BL, TASK)
    where = "Section 3.3" if dataset == "mnist-shift" else "Table 4"
    published = TABLE_4.get(dataset, (None, None))
    text = f"{NAMES[dataset]}: StaticCEM+BL gain from corrections"
    return [
        Claim(where, _name(after), published[0], after, (above(gain, 0, "gain"),)),
        Claim(where, text, published[1], gain, (above(gain, 0),), headline=True),
    ]


def figure_3() -> list[Claim]:
    """Switching digit 1 on must bring images of 1, 3, 5 and 7 nearer to their class's prototype."""
    prototype, off, on = FIGURE_3
    drop = Quantity("mnist", BL, "prototype_distance_drop")
    published = (off - prototype) ** 2 - (on - prototype) ** 2
    return [Claim("Figure 3", _name(drop), published, drop, (above(drop, 0),))]


def table_8() -> list[Claim]:
    claims = []
    for model, numbers in TABLE_8.items():
        rivals = [rival for rival in TABLE_8 if rival != BL] if model == BL else [model]
        against = f"both bottlenecks minus {'each other' if model == BL else 'this'} setting"
        for metric, published in zip(ACCURACIES, numbers, strict=True):
            both, quantity = Quantity("mnist", BL, metric), Quantity("mnist", model, metric)
            rules = [above(both - Quantity("mnist", rival, metric), 0, against) for rival in rivals]
            headline = model == BL and metric == TASK
            claims.append(
                Claim("Table 8", _name(quantity), published, quantity, (*rules,), headline)
            )
    return claims


def factors() -> list[Factor]:
    """One change each, for the claims on images that were not reproduced."""

    def passed_through(model: Variant) -> Variant:
        return variant(model, straight_through=True) if model.recipe == BL.recipe else model

    def compressed(model: Variant) -> Variant:
        """A bottleneck that Table 8 switches off stays off."""
        betas = {"beta_cib": 8, "beta_lib": 8} | dict(model.changes)
        return variant(model, **betas) if model.recipe == BL.recipe else model

    changes: dict[str, Any] = {
        "straight-through gradients": passed_through,
        "a beta of 8": compressed,
        "a concept weight of 25": {"concept_weight": 25},
    }
    return [Factor(name, change, seeds=3) for name, change in changes.items()]


def _with_beta(beta: float) -> Variant:
    """StaticCEM+BL with both bottlenecks at this weight."""
    return variant(BL, beta_cib=beta, beta_lib=beta)


def section_2_2(dataset: str, betas: tuple[float, ...]) -> list[Claim]:
    """Leakage must fall from beta = 0 to the paper's beta, and to the largest that was tried."""
    claims = []
    for beta in (0.25, max(betas)):
        free, bound = (Quantity(dataset, _with_beta(b), "leakage") for b in (0, beta))
        text = f"{NAMES[dataset]}: fall in leakage from beta 0 to {beta:g}"
        claims.append(
            Claim("Section 2.2", text, None, free - bound, (above(free - bound, 0),), True)
        )
    return claims


def _against_baseline(where: str, dataset: str, margin: float) -> list[Claim]:
    name, *published = TABLES_2_AND_3[dataset]
    baseline, claims = variant(name), []
    for column, metric in enumerate(ACCURACIES):
        own, rival = Quantity(dataset, BL, metric), Quantity(dataset, baseline, metric)
        rules = (above(own - rival, margin, f"StaticCEM+BL minus {baseline.title}"),)
        headline = metric == TASK or where == "Table 2"
        claims.append(Claim(where, _name(own), published[0][column], own, rules, headline))
        if published[1][column] is not None:
            claims.append(Claim(where, _name(rival), published[1][column], rival, rules))
    return claims


def _name(quantity: Quantity) -> str:
    model = quantity.model
    setting = f" ({model.setting.replace(',', ', ')})" if model.changes else ""
    title = variant(model.model).title
    return f"{NAMES[quantity.dataset]}: {title} {METRIC_NAMES[quantity.metric]}{setting}"
