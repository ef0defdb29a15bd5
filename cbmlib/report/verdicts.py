"""A notebook's last step: it judges the claims, writes results/, and shows the verdicts.

A `Claim` is a statement of a paper with a rule that tests it, and a headline claim is one of the
main ones. A table called `judged` has a row of claims.csv for each, in which the verdict `NOT_RUN`
means that there is none and `note` says why. A `Trial` tests a failed claim again with one factor
changed. `markup.Shown` is a notebook's output as HTML and as text, and `+` puts one below another.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from IPython.display import display

from cbmlib.errors import CbmlibError
from cbmlib.report import causes, markup, summary, tables
from cbmlib.report.causes import Trial
from cbmlib.report.claims import BY_COMPARISON, NOT_RUN, Claim, judge, withheld
from cbmlib.report.outputs import save_table
from cbmlib.study import Study

NO_RECIPE = "not a paper's"
HOW_TO_READ = (
    "A claim is reproduced if its whole 95% interval, in brackets, meets the rule, and not "
    "reproduced if none of it does. Accuracies and AUCs are in %, and their differences in points. "
    "Trivial is what a constant answer scores, or the value of no effect."
)
ON_DIGITS = (
    "Where a rule compares models, its verdict does not say that our number equals the published "
    "one."
)
ON_CAUSES = (
    '"Changes with" names the change to the experiment that takes a failed claim over halfway to '
    "its rule, and is unknown if none that we tried does."
)


def conclude(
    study: Study, claims: Sequence[Claim] = (), trials: Sequence[Trial] = (), recipe: str = ""
) -> None:
    """Judge the claims, replace the study's rows in the result tables, and show the verdicts.

    A whole run at the standard scale also writes its record.

    Parameters
    ----------
    study : Study
    claims : list of Claim
        A lesson has none.
    trials : list of Trial
        The experiments on these claims, from `causes.explain`.
    recipe : str
        A few words for claims.csv on whose settings trained the models.
    """
    if not (study.results.samples or study.source.record.entries):
        raise CbmlibError("There is nothing to conclude yet. Call run first.")
    if study.scale.name == "standard" and not study.scale.is_capped:
        study.save_record()  # first, so that a mistake in a claim cannot cost the run's record
    if study.scale.stand_ins and not study.scale.quick_is_whole:
        recipe = NO_RECIPE
    rows = [_row_of(study, claim, trials, recipe or NO_RECIPE) for claim in claims]
    judged = pd.DataFrame(rows, columns=tables.COLUMNS["claims"])
    metrics = study.results.table().assign(device=study.trained_on)

    if experiments := causes.trials_of(claims, trials):
        save_table(study, pd.DataFrame(experiments), "factors")
    if runs := [{"dataset": name} | run for (name, _, _), run in study.runs.items()]:
        save_table(study, pd.DataFrame(runs), "runs")
    for name, table in {"metrics": metrics, "claims": judged}.items():
        tables.update_table(study.out, name, study.name, table.assign(scale=study.scale.label))
    if claims:
        display(_shown(judged))


def _row_of(study: Study, claim: Claim, trials: Sequence[Trial], recipe: str) -> dict[str, Any]:
    """Return the claim's row of claims.csv: its verdict, any cause, and the settings behind it.

    `judge` gives no verdict if `withheld` has a reason, such as too few seeds. The cause is the
    factor that brings a failed claim nearest to its rule, if any takes it over halfway. `recipe`
    says in a few words whose settings trained the models, and is left out if the claim's dataset
    was not run.
    """
    row = judge(claim, study.results, withheld(study))
    if row["verdict"] == "not reproduced":
        row["cause"] = causes.cause_among(causes.trials_of([claim], trials))
    if claim.quantity.dataset in study.datasets:
        row["recipe"] = recipe
    return row


def _shown(judged: pd.DataFrame) -> markup.Shown:
    """Return the headline verdicts as a table, with the others folded away below it."""
    is_headline = judged["headline"].astype(bool)
    if is_headline.any():
        shown = _counted("Headline claims", judged[is_headline])
    else:
        shown = _counted("Claims", judged)
    for note in judged.loc[judged["verdict"] == NOT_RUN, "note"].unique():
        shown += markup.paragraph(f"Why no verdict: {note.removeprefix('no verdict: ')}.")
    if is_headline.any() and not is_headline.all():
        others = judged[~is_headline]
        title = f"Other claims (click to show): {summary.marked_counts(others['verdict'])}."
        shown += markup.folded(title, _table(others))
    return shown + markup.paragraph(" ".join(_legend(judged)))


def _legend(judged: pd.DataFrame) -> Iterator[str]:
    """Yield the sentences that explain the table of these claims.

    The note `BY_COMPARISON` marks a claim whose rule tests another quantity than the published one.
    """
    yield HOW_TO_READ
    if (judged["published"].notna() & (judged["note"] == BY_COMPARISON)).any():
        yield ON_DIGITS
    if judged["cause"].notna().any():
        yield ON_CAUSES
    yield "`results/claims.csv` has every claim."


def _counted(title: str, judged: pd.DataFrame) -> markup.Shown:
    """Return a line that counts these verdicts, and their table."""
    return markup.paragraph(f"{title}: {summary.marked_counts(judged['verdict'])}.") + _table(
        judged
    )


def _table(judged: pd.DataFrame) -> markup.Shown:
    """Return the claims as a table, with marked verdicts and without its empty columns."""
    table = summary.readable(judged)
    table["Verdict"] = table["Verdict"].map(summary.marked)
    table = table.loc[:, (table != "").any()]
    return markup.table(table.set_index(["Where", "Claim"]))
