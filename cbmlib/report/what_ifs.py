"""Notebook 12's rules, tables and figures: what-ifs against edits, and ChainCBM's targets."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from cbmlib.measures import Estimate, Sample
from cbmlib.plotting import GREY
from cbmlib.report.claims import NOT_RUN, Claim, Quantity, above, result
from cbmlib.report.edits import ANCHORED, VERDICTS
from cbmlib.report.figures import colour_of, cross, marker_style
from cbmlib.report.scorecard import BASELINES, CONTROL, OUR_MODELS, cells
from cbmlib.study import Models, Results, Variant, variant

CEBAB = "cebab"
# The columns of `table`, by their titles.
COLUMNS = {
    "accuracy": "task_accuracy",
    "all intervened on": "intervened_accuracy",
    "what-if accuracy": "what_if_accuracy",
    "effect": "what_if_effect",
    "signed effect": "what_if_signed_effect",
    "anchored what-if accuracy": ANCHORED,
}
# The measures that need no edited pairs, and from which one might guess the what-if accuracy.
GUESSES = {
    "intervention AUC": "intervention_auc",
    "leakage (nats)": "leakage",
    "localization, left less right (nats)": "localization_gap",
    "what-if agreement": "what_if_agreement",
}
VERDICT_WORDS = {stored: word for word, stored in VERDICTS.items()}


def follows(results: Results, model: str | Variant) -> str:
    """Say whether its what-if accuracy is nearer to the Independent CBM's than the black box's."""
    ignoring = results[CEBAB, "black-box", "what_if_accuracy"]
    obeying = results[CEBAB, "independent-cbm", "what_if_accuracy"]
    halfway = Sample((ignoring.values + obeying.values) / 2)
    return Estimate.of(results[CEBAB, model, "what_if_accuracy"] - halfway).lies_within(0)


def table(results: Results, models: Models) -> pd.DataFrame:
    """Return each model's accuracies and what-ifs as text, and whether it follows its concepts."""
    rows = {}
    for model in map(variant, [*BASELINES, *models]):
        row = cells(results, CEBAB, model, COLUMNS)
        row["follows"] = "" if model.model in BASELINES else follows(results, model)
        rows[model.title] = row
    return pd.DataFrame(rows).T.rename_axis(columns=results.descriptions[CEBAB])


def headline(results: Results, models: Models) -> pd.DataFrame:
    """Return the table of what-ifs on the page of results."""
    shown = table(results, models).drop(columns=["all intervened on", "effect"])
    return shown.rename(columns=str.capitalize).rename_axis("Model").reset_index()


def guesses(results: Results, models: Models) -> pd.DataFrame:
    """Return each model's means, the people's verdict on it, and the audit's in most seeds."""
    rows = {}
    for model in map(variant, models):
        means = {title: results[CEBAB, model, metric].mean for title, metric in GUESSES.items()}
        audited = np.median(results[CEBAB, model, "follows_concepts"].per_seed)
        rows[model.title] = means | {
            "what_if_accuracy": results[CEBAB, model, "what_if_accuracy"].mean,
            "people": follows(results, model),
            "audit": VERDICT_WORDS.get(audited, "unknown"),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def correlations(guessed: pd.DataFrame) -> pd.DataFrame:
    """Return each guess's rank correlation with the what-if accuracy, bootstrapped over models."""
    draws = np.random.default_rng(0).integers(len(guessed), size=(2000, len(guessed)))
    rows = {}
    for title in GUESSES:
        pair = guessed[[title, "what_if_accuracy"]].to_numpy(float).T  # (2, models)
        with warnings.catch_warnings(action="ignore"):  # a draw of a few models may repeat one
            ranks = stats.zscore(stats.rankdata(pair[:, draws], axis=2), axis=2)
        by_draw = (ranks[0] * ranks[1]).mean(1)  # Spearman's correlation
        low, high = np.nanquantile(by_draw, [0.025, 0.975])
        rows[title] = {"correlation": stats.spearmanr(*pair).statistic, "low": low, "high": high}
    return pd.DataFrame(rows).T


def targets(
    results: Results, control: Variant, datasets: Sequence[str], shifts: Sequence[str]
) -> list[Claim]:
    """Return ChainCBM's targets but the third. Each asks for a lead of so many points.

    `control` is the black box whose anchored what-ifs it must beat.
    """

    def target(number: int, text: str, lead: Quantity, bound: float) -> Claim:
        ours = result(lead.dataset, "chain-cbm", lead.metric)
        rules = (above(lead, bound),)
        return Claim(f"Target {number}", f"{lead.dataset}: {text}", None, ours, rules=rules)

    def lead(dataset: str, metric: str, rival: str | Variant, rival_metric: str = "") -> Quantity:
        return result(dataset, "chain-cbm", metric) - result(dataset, rival, rival_metric or metric)

    best = _best_published(results)
    over_independent = lead(CEBAB, "what_if_accuracy", "independent-cbm")
    over_best = lead(CEBAB, "what_if_accuracy", best)
    over_anchored = lead(CEBAB, "what_if_accuracy", control, ANCHORED)
    over_filtered = lead("cub-incomplete", "intervention_auc", CONTROL)
    alone = lead("cub-incomplete", "residual_off_accuracy", "independent-cbm", "task_accuracy")
    as_accurate = "accuracy against the black box"
    claims = [
        target(1, as_accurate, lead(CEBAB, "task_accuracy", "black-box"), -1),
        target(2, "what-ifs against the Independent CBM", over_independent, 2),
        target(2, f"what-ifs against the best published, {best.title}", over_best, 0),
        target(2, "what-ifs against the anchored black box", over_anchored, 0),
        target(4, "area against the filtered black box", over_filtered, -1),
        target(5, "residual off, against the Independent CBM", alone, 25),
    ]
    for dataset in datasets:
        claims.append(target(6, as_accurate, lead(dataset, "task_accuracy", "black-box"), -1.5))
    for dataset in shifts:
        gain = lead(dataset, "intervened_accuracy", "chain-cbm", "task_accuracy")
        claims.append(target(7, "after interventions against before", gain, 0))
    return claims


def _best_published(results: Results) -> Variant:
    """Return the published model whose what-ifs are the most accurate on the test pairs."""
    accuracies = {
        model: sample.mean
        for (dataset, model, metric), sample in results.samples.items()
        if (dataset, metric) == (CEBAB, "what_if_accuracy")
        and model.recipe not in (*OUR_MODELS, *BASELINES)
    }
    return max(accuracies, key=lambda model: accuracies[model])


def definition(results: Results, datasets: Sequence[str], judged: bool) -> pd.DataFrame:
    """Return the verdicts on target 3, that ChainCBM meets both conditions of Definition 5.1.

    A condition is met if the audit says yes for most seeds, and no for none.
    """
    gap_metrics = {"sufficient": "sufficiency_gap", "localized": "lowest_localization_gap"}
    rows = []
    for dataset, condition in product(datasets, gap_metrics):
        audits = results.get(dataset, "chain-cbm", condition)
        if not audits:
            continue
        words = [VERDICT_WORDS[stored] for stored in audits.per_seed]
        is_met = words.count("yes") > len(words) / 2 and "no" not in words
        verdict = "met" if is_met else "missed"
        gaps = results.get(dataset, "chain-cbm", gap_metrics[condition])
        rows.append(
            {
                "dataset": dataset,
                "rows": round(results[dataset, "chain-cbm", "audited_rows"].mean),
                "condition": condition,
                **{word: words.count(word) for word in VERDICTS},
                "least gap": gaps.per_seed.min() if gaps else None,
                "most": gaps.per_seed.max() if gaps else None,
                "verdict": verdict if judged else NOT_RUN,
            }
        )
    return pd.DataFrame(rows)


def accuracy_against_what_if(
    ax: Axes,
    results: Results,
    models: Models,
    control: Variant,
    labels: Mapping[str, tuple[float, float]],
) -> None:
    """Draw a marker for each model, filled with L_int, and a square for the anchored control.

    `labels` holds the titles that stand beside their markers, each with its offset in points.
    Only ChainCBM and its references get intervals, since the others' are about as wide.
    """
    points = {model.title: (model, "what_if_accuracy") for model in map(variant, models)}
    points["Anchored black box (control)"] = control, ANCHORED
    for title, (model, metric) in points.items():
        x = results[CEBAB, model, "task_accuracy"]
        y = results[CEBAB, model, metric]
        place = 100 * x.mean, 100 * y.mean
        colour = colour_of(model)
        style = marker_style(model)
        if metric == ANCHORED:
            style.update(marker="s", markersize=8)
        else:
            style.update(markersize=15 if style["marker"] == "*" else 7)
        is_in_legend = not model.has_lint and title not in labels
        ax.plot(*place, label=title if is_in_legend else None, **style)
        if model.model in ("chain-cbm", "independent-cbm", "black-box"):
            cross(ax, x, y, color=colour, linewidth=0.8, alpha=0.4)
        if title in labels:
            ax.annotate(
                title,
                place,
                xytext=labels[title],
                textcoords="offset points",
                color=colour,
                ha="left" if labels[title][0] > 0 else "right",
                va="center",
                fontsize=9,
            )
    ax.plot([], [], "o", color=GREY, label="filled: with L_int")
    majority_what_if = 100 * results[CEBAB, "majority", "what_if_accuracy"].mean
    ax.axhline(majority_what_if, color=GREY, linestyle="--", linewidth=1, label="majority answer")
    majority = 100 * results[CEBAB, "majority", "task_accuracy"].mean
    ax.set(
        xlabel=f"accuracy on real reviews (%); majority {majority:.1f}",
        ylabel="what-if accuracy on people's edits (%)",
    )


def against_guesses(axes: Sequence[Axes], guessed: pd.DataFrame, models: Models) -> None:
    """Draw the what-if accuracy against each measure in a table from `guesses`, a panel each."""
    for ax, title in zip(axes, GUESSES, strict=True):
        for model in map(variant, models):
            guess, accuracy = guessed.loc[model.title, [title, "what_if_accuracy"]]
            ax.plot(guess, 100 * accuracy, **marker_style(model))
        ax.set_xlabel(title)
    axes[0].set_ylabel("what-if accuracy (%)")


def references(ax: Axes, results: Results) -> None:
    """Draw the what-if accuracies of the two models halfway between which `follows` decides."""
    for name, style in (("independent-cbm", "-."), ("black-box", "-")):
        model = variant(name)
        level = 100 * results[CEBAB, model, "what_if_accuracy"].mean
        ax.axhline(level, color=colour_of(model), linestyle=style, linewidth=1, label=model.title)
