"""Notebook 12's rules, tables and figures: what-ifs against edits, and ChainCBM's targets."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from cbmlib.measures import Sample
from cbmlib.report.claims import NOT_RUN, Claim, Quantity, above
from cbmlib.report.edits import ANCHORED, VERDICTS
from cbmlib.report.figures import GREY, colour_of, marker_of
from cbmlib.report.scorecard import BASELINES, cell
from cbmlib.report.targets import AFTER, ALONE, AREA, BEFORE, CHAIN, CONTROL, INCOMPLETE, PURE
from cbmlib.study import Models, Results, Variant, variant

OURS, BLACK_BOX, DATA = CHAIN, "black-box", "cebab"
OWN = "what_if_accuracy"
COLUMNS = {
    "accuracy": BEFORE,
    "all intervened on": AFTER,
    "what-if accuracy": OWN,
    "effect": "what_if_effect",
    "signed effect": "what_if_signed_effect",
    "anchored what-if accuracy": ANCHORED,
}
CHEAP = {
    "intervention AUC": AREA,
    "leakage (nats)": "leakage",
    "localization, left less right (nats)": "localization_gap",
    "what-if agreement": "what_if_agreement",
}
WORDS = {value: word for word, value in VERDICTS.items()}


def follows(results: Results, model: str | Variant) -> str:
    """Whether its what-if accuracy is nearer to the Independent CBM's than to the black box's."""
    own, ignoring, obeying = (results[DATA, name, OWN] for name in (model, BLACK_BOX, PURE))
    low, high = (own - Sample((ignoring.values + obeying.values) / 2)).interval
    return "yes" if low > 0 else "no" if high < 0 else "unknown"


def table(results: Results, models: Models) -> pd.DataFrame:
    rows = {
        model.title: [cell(results.get(DATA, model, m), m) for m in COLUMNS.values()]
        + ["" if model.model in BASELINES else follows(results, model)]
        for model in map(variant, [*BASELINES, *models])
    }
    return pd.DataFrame(rows, [*COLUMNS, "follows"]).T.rename_axis(
        columns=results.descriptions[DATA]
    )


def guesses(results: Results, models: Models) -> pd.DataFrame:
    """Each model's means, the people's verdict on it, and the audit's in most seeds."""
    rows = {}
    for model in map(variant, models):
        row = {title: results[DATA, model, m].mean for title, m in (CHEAP | {OWN: OWN}).items()}
        audited = np.median(results[DATA, model, "follows_concepts"].per_seed)
        verdicts = {"people": follows(results, model), "audit": WORDS.get(audited, "unknown")}
        rows[model.title] = row | verdicts
    return pd.DataFrame.from_dict(rows, orient="index")


def correlations(guessed: pd.DataFrame) -> pd.DataFrame:
    """Each measure's rank correlation with the what-if accuracy, with a bootstrap over models."""
    draws = np.random.default_rng(0).integers(len(guessed), size=(2000, len(guessed)))
    rows = {}
    for title in CHEAP:
        pair = guessed[[title, OWN]].to_numpy(float).T
        with warnings.catch_warnings(action="ignore"):  # a draw of a few models may repeat one
            ranks = stats.zscore(stats.rankdata(pair[:, draws], axis=2), axis=2)
        rows[title] = (
            stats.spearmanr(*pair)[0],
            *np.nanquantile(ranks.prod(0).mean(1), [0.025, 0.975]),
        )
    return pd.DataFrame(rows, ["correlation", "low", "high"]).T


def targets(
    results: Results, control: Variant, datasets: Sequence[str], shifts: Sequence[str]
) -> list[Claim]:
    """ChainCBM's, in points. The best published model is chosen on the test pairs."""

    def target(number: int, text: str, own: tuple, other: tuple, bound: float) -> Claim:
        ours, theirs = (
            Quantity(own[0], variant(OURS), own[1]),
            Quantity(own[0], variant(other[0]), other[1]),
        )
        return Claim(
            f"Target {number}", f"{own[0]}: {text}", None, ours, (above(ours - theirs, bound),)
        )

    published = {
        model: sample.mean
        for (name, model, metric), sample in results.samples.items()
        if (name, metric) == (DATA, OWN) and model.recipe not in (OURS, "benign-cem", *BASELINES)
    }
    rival = max(published, key=published.__getitem__)
    return [
        target(1, "accuracy against the black box", (DATA, BEFORE), (BLACK_BOX, BEFORE), -1),
        target(2, "what-ifs against the Independent CBM", (DATA, OWN), (PURE, OWN), 2),
        target(
            2, f"what-ifs against the best published, {rival.title}", (DATA, OWN), (rival, OWN), 0
        ),
        target(2, "what-ifs against the anchored black box", (DATA, OWN), (control, ANCHORED), 0),
        target(4, "area against the filtered black box", (INCOMPLETE, AREA), (CONTROL, AREA), -1),
        target(
            5, "residual off, against the Independent CBM", (INCOMPLETE, ALONE), (PURE, BEFORE), 25
        ),
        *(
            target(6, "accuracy against the black box", (name, BEFORE), (BLACK_BOX, BEFORE), -1.5)
            for name in datasets
        ),
        *(
            target(7, "after interventions against before", (name, AFTER), (OURS, BEFORE), 0)
            for name in shifts
        ),
    ]


def definition(results: Results, datasets: Sequence[str], judged: bool) -> pd.DataFrame:
    """Target 3. A condition is met if the audit says yes for most seeds, and no for none."""
    rows = []
    gaps = {"sufficient": "sufficiency_gap", "localized": "lowest_localization_gap"}
    for name in datasets:
        for condition, gap in gaps.items():
            if not (sample := results.get(name, OURS, condition)):
                continue
            said = [WORDS[value] for value in sample.per_seed]
            is_met = said.count("yes") > len(said) / 2 and "no" not in said
            nats = results.get(name, OURS, gap)
            rows.append(
                {"dataset": name, "rows": round(results[name, OURS, "audited_rows"].mean)}
                | {"condition": condition, **{word: said.count(word) for word in VERDICTS}}
                | {"least gap": nats and nats.per_seed.min(), "most": nats and nats.per_seed.max()}
                | {"verdict": ("met" if is_met else "missed") if judged else NOT_RUN}
            )
    return pd.DataFrame(rows)


def headline(results: Results, models: Models) -> pd.DataFrame:
    """The table of the page of results."""
    shown = table(results, models).drop(columns=["all intervened on", "effect"])
    return shown.rename(columns=str.capitalize).rename_axis("Model").reset_index()


def accuracy_against_what_if(
    ax: Axes, results: Results, models: Models, control: Variant, labels: Mapping[str, Any]
) -> None:
    """A marker for each model, filled with L_int. `labels` places a model's name, in points.

    Only ChainCBM and its references get intervals, since the others' are about as wide.
    """
    points = {own.title: (own, OWN) for own in map(variant, models)}
    points["Anchored black box (control)"] = control, ANCHORED
    for title, (model, metric) in points.items():
        x, y = results[DATA, model, BEFORE], results[DATA, model, metric]
        at, colour = (100 * x.mean, 100 * y.mean), colour_of(model)
        marker, size = marker_of(model), 15 if marker_of(model) == "*" else 7
        if metric == ANCHORED:
            marker, size = "s", 8
        face = colour if model.has_lint else "none"
        plain = title if not model.has_lint and title not in labels else None
        ax.plot(*at, marker, color=colour, markerfacecolor=face, markersize=size, label=plain)
        if model.model in (OURS, PURE, BLACK_BOX):
            faint: dict[str, Any] = {"color": colour, "linewidth": 0.8, "alpha": 0.4}
            ax.plot(100 * np.array(x.interval), [at[1]] * 2, **faint)
            ax.plot([at[0]] * 2, 100 * np.array(y.interval), **faint)
        if title in labels:
            side = "left" if labels[title][0] > 0 else "right"
            ax.annotate(
                title,
                at,
                labels[title],
                textcoords="offset points",
                color=colour,
                ha=side,
                va="center",
                fontsize=9,
            )
    ax.plot([], [], "o", color=GREY, label="filled: with L_int")
    ax.axhline(
        100 * results[DATA, "majority", OWN].mean,
        color=GREY,
        linestyle="--",
        linewidth=1,
        label="majority answer",
    )
    majority = 100 * results[DATA, "majority", BEFORE].mean
    ax.set(
        xlabel=f"accuracy on real reviews (%); majority {majority:.1f}",
        ylabel="what-if accuracy on people's edits (%)",
    )


def against_guesses(axes: Sequence[Axes], guessed: pd.DataFrame, models: Models) -> None:
    for ax, title in zip(axes, CHEAP, strict=True):
        for model in map(variant, models):
            x, y = guessed.loc[model.title, [title, OWN]]
            face = colour_of(model) if model.has_lint else "none"
            ax.plot(x, 100 * y, marker_of(model), color=colour_of(model), markerfacecolor=face)
        ax.set_xlabel(title)
    axes[0].set_ylabel("what-if accuracy (%)")


def references(ax: Axes, results: Results) -> None:
    """The two models between which `follows` draws its line."""
    for model, style in ((PURE, "-."), (BLACK_BOX, "-")):
        at, own = 100 * results[DATA, model, OWN].mean, variant(model)
        ax.axhline(at, color=colour_of(own), linestyle=style, linewidth=1, label=own.title)
