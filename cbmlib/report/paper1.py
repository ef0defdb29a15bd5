"""The numbers and claims of Li, Yu and Jenssen, each with the rule that judges it.

On images, our data or backbone differs from the paper's in ways it does not let us remove, so a
number there is judged by the comparison it supports and not by its digits.
"""

from cbmlib.report.claims import Claim, Quantity, above, below, result, within
from cbmlib.scoring import METRIC_NAMES
from cbmlib.study import Factor, Variant, variant

BL = variant("static-cem-bl")  # StaticCEM with Benign Leakage, the paper's main model
ACCURACIES = ("task_accuracy", "concept_accuracy")
CLMS = ("clm_predictor", "clm_matrix")  # the two estimates of the paper's measure of leakage

DATASET_TITLES = {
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
    """Return a claim for each of a task's numbers, and that CEM leaks more than StaticCEM."""
    published = {
        model: dict(zip((*ACCURACIES, *CLMS), numbers, strict=False))  # the Hard CBM has no CLM
        for model, numbers in TABLE_1[dataset].items()
    }
    gaps = {clm: result(dataset, "cem", clm) - result(dataset, "static-cem", clm) for clm in CLMS}
    claims = []
    for model, numbers in published.items():
        for metric, number in numbers.items():
            quantity = result(dataset, model, metric)
            if metric == "clm_matrix":  # its digits depend on kernel widths that are not published
                rule = above(gaps[metric], 0, "CEM minus StaticCEM")
            else:
                rule = within(quantity, margin=3 if metric in ACCURACIES else 0.1, centre=number)
            claims.append(Claim("Table 1", _text(quantity), number, quantity, rules=(rule,)))
    for clm, gap in gaps.items():
        number = published["cem"][clm] - published["static-cem"][clm]
        text = f"{DATASET_TITLES[dataset]}: {METRIC_NAMES[clm]} of CEM minus StaticCEM"
        rules = (above(gap, 0),)
        headline = clm == "clm_predictor"
        claims.append(Claim("Table 1", text, number, gap, rules=rules, headline=headline))
    return claims


def theorem_1(dataset: str) -> list[Claim]:
    """Return the claims that StaticCEM does not leak, even with straight-through gradients."""
    claims = []
    for model in ("static-cem", variant("static-cem", straight_through=True)):
        leak = result(dataset, model, "leakage")
        rules = (below(leak, 0.05),)
        headline = dataset == "trig"
        claims.append(Claim("Theorem 1", _text(leak), None, leak, rules=rules, headline=headline))
    return claims


def table_2(dataset: str) -> list[Claim]:
    """Return the claims that StaticCEM+BL is less than a point behind the dataset's baseline."""
    return _against_baseline("Table 2", dataset, bound=-1)


def table_3(dataset: str) -> list[Claim]:
    """Return the claims that StaticCEM+BL holds up under a shift, and beats the majority."""
    _, (published, _), _ = TABLES_2_AND_3[dataset]
    accuracy = result(dataset, BL, "task_accuracy")
    lead = accuracy - result(dataset, "majority", "task_accuracy")
    text = f"{DATASET_TITLES[dataset]}: StaticCEM+BL beats the majority class"
    rules = (above(lead, 0, "StaticCEM+BL minus majority"),)
    return [
        *_against_baseline("Table 3", dataset, bound=-2),
        Claim("Table 3", text, published, accuracy, rules=rules, headline=True),
    ]


def table_4(dataset: str) -> list[Claim]:
    """Return the claims that interventions help, even on a dataset that the table leaves out."""
    after = result(dataset, BL, "intervened_accuracy")
    gain = after - result(dataset, BL, "task_accuracy")
    where = "Section 3.3" if dataset == "mnist-shift" else "Table 4"
    published_after, published_gain = TABLE_4.get(dataset, (None, None))
    text = f"{DATASET_TITLES[dataset]}: StaticCEM+BL gain from corrections"
    return [
        Claim(where, _text(after), published_after, after, rules=(above(gain, 0, "gain"),)),
        Claim(where, text, published_gain, gain, rules=(above(gain, 0),), headline=True),
    ]


def figure_3() -> list[Claim]:
    """Return the claim that switching digit 1 on moves odd digits towards their prototype."""
    prototype, off, on = FIGURE_3
    drop = result("mnist", BL, "prototype_distance_drop")
    published = (off - prototype) ** 2 - (on - prototype) ** 2
    return [Claim("Figure 3", _text(drop), published, drop, rules=(above(drop, 0),))]


def table_8() -> list[Claim]:
    """Return the claims that both bottlenecks together beat one alone, and beat having none."""
    ablations = [model for model in TABLE_8 if model != BL]
    claims = []
    for model, numbers in TABLE_8.items():
        rivals = ablations if model == BL else [model]
        tested = f"both bottlenecks minus {'each other' if model == BL else 'this'} setting"
        for metric, number in zip(ACCURACIES, numbers, strict=True):
            ours = result("mnist", model, metric)
            both = result("mnist", BL, metric)
            rules = tuple(
                above(both - result("mnist", rival, metric), 0, tested) for rival in rivals
            )
            headline = model == BL and metric == "task_accuracy"
            claims.append(
                Claim("Table 8", _text(ours), number, ours, rules=rules, headline=headline)
            )
    return claims


def section_2_2(dataset: str, betas: tuple[float, ...]) -> list[Claim]:
    """Return the claims that leakage falls from beta 0 to the paper's beta, and to the largest."""

    def leakage_at(beta: float) -> Quantity:
        return result(dataset, variant(BL, beta_cib=beta, beta_lib=beta), "leakage")

    claims = []
    for beta in (0.25, max(betas)):
        fall = leakage_at(0) - leakage_at(beta)
        text = f"{DATASET_TITLES[dataset]}: fall in leakage from beta 0 to {beta:g}"
        claims.append(
            Claim("Section 2.2", text, None, fall, rules=(above(fall, 0),), headline=True)
        )
    return claims


def factors() -> list[Factor]:
    """Return the experiments, of one change each, for a claim on images that is not reproduced."""

    def straight_through(model: Variant) -> Variant:
        return variant(model, straight_through=True) if model.recipe == BL.recipe else model

    def compressed(model: Variant) -> Variant:
        betas = {"beta_cib": 8, "beta_lib": 8} | dict(model.changes)  # one that is off stays off
        return variant(model, **betas) if model.recipe == BL.recipe else model

    return [
        Factor("straight-through gradients", straight_through, seeds=3),
        Factor("a beta of 8", compressed, seeds=3),
        Factor("a concept weight of 25", {"concept_weight": 25}, seeds=3),
    ]


def _against_baseline(where: str, dataset: str, bound: float) -> list[Claim]:
    """Return a claim for each accuracy of StaticCEM+BL and its baseline in `TABLES_2_AND_3`.

    Each holds if StaticCEM+BL's accuracy minus the baseline's is above `bound`, in points.
    """
    baseline, of_bl, of_baseline = TABLES_2_AND_3[dataset]
    claims = []
    for metric, bl_number, baseline_number in zip(ACCURACIES, of_bl, of_baseline, strict=True):
        bl = result(dataset, BL, metric)
        rival = result(dataset, baseline, metric)
        rules = (above(bl - rival, bound, f"StaticCEM+BL minus {rival.model.title}"),)
        headline = metric == "task_accuracy" or where == "Table 2"
        claims.append(Claim(where, _text(bl), bl_number, bl, rules=rules, headline=headline))
        if baseline_number is not None:
            claims.append(Claim(where, _text(rival), baseline_number, rival, rules=rules))
    return claims


def _text(quantity: Quantity) -> str:
    """Name a quantity for claims.csv, as in "MNIST: StaticCEM+BL task accuracy (beta_cib=0)"."""
    model = quantity.model
    setting = f" ({model.setting.replace(',', ', ')})" if model.changes else ""
    title = variant(model.model).title
    return f"{DATASET_TITLES[quantity.dataset]}: {title} {METRIC_NAMES[quantity.metric]}{setting}"
