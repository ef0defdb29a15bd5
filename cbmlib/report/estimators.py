"""Tables and figures of estimators against known truth, from `run_trials`."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from cbmlib.measures import Estimate
from cbmlib.plotting import GREY, panels

STYLES = {
    "nested": ("nested (the default)", "#0072B2", "o"),
    "predictor": ("predictor, as published", "#D55E00", "s"),
    "predictor-converged": ("predictor, converged", "#E69F00", "v"),
    "matrix": ("matrix, less its permuted value", "#009E73", "^"),
}


def share(flags: pd.Series) -> str:
    """Write the share of true `flags`, with its exact 95% interval."""
    low, high = stats.binomtest(int(flags.sum()), len(flags)).proportion_ci()
    return f"{Estimate(flags.mean(), low, high):.0%} of {len(flags)}"


def mean(values: pd.Series) -> str:
    """Write the mean of the `values`, with its 95% t interval."""
    if len(values) < 2:
        return f"{values.mean():z.3f}"
    margin = stats.t.ppf(0.975, len(values) - 1) * values.sem()
    return str(Estimate.around(values.mean(), margin))


def summary(trials: pd.DataFrame, by: str | list[str], columns: Sequence[str]) -> pd.DataFrame:
    """Tabulate the share of each column of flags, and the mean of each column of numbers."""
    cells = {column: share if trials[column].dtype == bool else mean for column in columns}
    return trials.groupby(by, sort=False).agg(cells)


def findings(trials: pd.DataFrame, by: str) -> pd.DataFrame:
    """Tabulate the share of an audit's draws with each finding."""
    names = ["found", "none", "inconclusive", "uninformative"]
    return summary(trials.assign(**{name: trials["finding"] == name for name in names}), by, names)


def sweeps(trials: Mapping[str, pd.DataFrame], estimators: Sequence[str]) -> Figure:
    """Draw a row of panels for each family, and a column for each quantity that `trials` varies."""
    families = next(iter(trials.values()))["family"].unique()
    figure, axes = panels(
        len(trials), len(families), (2.6, 1.15), sharex="col", sharey="row", squeeze=False
    )
    unit = "divergence" if "matrix" in estimators else "nats"
    for column, (varied, table) in zip(axes.T, trials.items(), strict=True):
        for ax, family in zip(column, families, strict=True):
            _draw_sweep(ax, table[table["family"] == family], varied, estimators)
        column[-1].set_xlabel(varied)
    for ax, family in zip(axes[:, 0], families, strict=True):
        ax.set_ylabel(f"{family}\n({unit})", fontsize=9)
    return figure


def against_truth(ax: Axes, trials: pd.DataFrame) -> None:
    """Plot each draw's estimate and interval against its true leakage."""
    ax.axline((0, 0), slope=1, color=GREY, linestyle="--", linewidth=1, label="the truth")
    for estimator, rows in trials.groupby("estimator", sort=False):
        label, colour, marker = STYLES[estimator]
        ax.vlines(rows["truth"], rows["low"], rows["high"], colour, alpha=0.25, linewidth=1)
        ax.plot(rows["truth"], rows["estimate"], marker, color=colour, markersize=3, label=label)
    ax.set(xlabel="true leakage (nats)", ylabel="estimate (nats)")


def _draw_sweep(ax: Axes, trials: pd.DataFrame, varied: str, estimators: Sequence[str]) -> None:
    """Plot each estimator's draws and their mean, at each value of the column `varied`."""
    values = sorted(trials[varied].unique())
    trials = trials.assign(place=trials[varied].map(values.index))
    ax.axhline(0, color=GREY, linewidth=0.6)
    if "matrix" not in estimators:  # which is not in nats, as the truth is
        truth = trials.groupby("place")["truth"].mean()
        ax.plot(truth, "--", color="black", linewidth=1, zorder=3, label="the truth")
    for estimator in estimators:
        label, colour, marker = STYLES[estimator]
        rows = trials[trials["estimator"] == estimator]
        ax.plot(rows["place"] + 0.06, rows["estimate"], ".", color=colour, alpha=0.4, markersize=4)
        means = rows.groupby("place")["estimate"].mean()
        ax.plot(means, marker=marker, color=colour, markersize=4, linewidth=1, label=label)
    ax.set_xticks(range(len(values)), [f"{value:,}" for value in values])
    ax.locator_params("y", nbins=4)
