"""What to do about an audit, in steps that the user can take from where they are.

`audit.situation.interface` says where that is. In Python it is "arrays" for `audit`, and "own
model" or "cbmlib model" for `audit_model`. On the command line it is "table" or "npz" for `cbmlib
audit`, and "train". `HOW` words each step for each of them.

The *residual* is what a model's head reads that an intervention leaves alone, and the *aligned*
columns are the rest. An *anchored* what-if takes the effect of a change from a fit of the label to
the true concepts.
"""

from collections.abc import Iterator

from cbmlib.auditing.candidates import UNTESTABLE, was_tested
from cbmlib.auditing.findings import Findings, listed, quoted
from cbmlib.measures.reading import FEW_ALIKE, FEW_ROWS, HARDLY_VARIES

ANY = "any"  # stands for each interface that is not listed
# A step is not advised to an interface that it has no words for.
HOW = {
    "groups": {
        "arrays": "groups=",
        "table": "--group COLUMN",
        "npz": "an array named groups",
        "train": "--group COLUMN",
        ANY: "groups= in each Split",
    },
    "predictions": {
        "arrays": "probabilities=",
        "table": "--probabilities",
        "npz": "an array named probabilities",
    },
    "inputs": {"arrays": "features=", "table": "--features", "npz": "an array named features"},
    "candidates": {
        "table": "--candidates",
        "train": "--candidates",
        "npz": "an array named candidates",
        ANY: "candidates=",
    },
    "features": {"table": "--features", "train": "--features", ANY: "the features"},
    "audited rows": {"train": "test rows (splits.csv lists them)", ANY: "audited rows"},
    "aligned": {
        "arrays": "aligned=",
        "own model": "aligned= and by_concept=True",
        "cbmlib model": "by_concept=True",
        "train": "--by-concept",
        ANY: "--aligned",
    },
    "what-ifs": {
        "train": "cbmlib predict --what-if",
        "cbmlib model": "cbmlib.interventions.what_if",
        "own model": "cbmlib.interventions.what_if with anchor=fit_anchor(data)",
    },
    "calibration": {
        "train": "More training rows may temper them",
        ANY: "Recalibrate them on other rows",
    },
    "fewer_columns": {
        "train": "train a model that reads less, such as --model independent-cbm",
        "cbmlib model": "train a model that reads less, such as the recipe 'independent-cbm'",
        ANY: "audit a narrower layer, if the model's answer passes through one",
    },
    "a residual": {
        "train": "try --model chain-cbm",
        "cbmlib model": "try the recipe 'chain-cbm'",
        ANY: "give it a path to the label beside the concepts",
    },
    "no residual": {
        "train": "compare with --model independent-cbm",
        "cbmlib model": "compare with the recipe 'independent-cbm'",
        ANY: "narrow or remove what it reads beside the concepts",
    },
}

# By the cause of an inconclusive finding. A name in braces is a step of `HOW`.
REMEDIES = {
    "groups": "If several rows come from one patient or source, say so with {groups}.",
    "blanks": "Fill in the concepts of more rows, or leave out those that are mostly blank.",
    "soft": "Give the concepts as yes or no if you can, since no two rows share soft scores.",
    "columns": "More rows can show a leak in so wide a model, so try those first. They cannot rule "
    "one out. To do that, {fewer_columns}.",
    "twins": "Assume that it may leak. Only merging concepts, so that rows share them, could tell.",
    "unmeasured": "Treat the model as leaky, although the size of its leak cannot be measured.",
}
PILOT_ROWS = 100
WORTH_NAMING = 0.1  # the share of a leak that a candidate must close, to be advised as a concept
END_A_SHORTCUT = (
    "To end a shortcut, take it out of the inputs, or train on rows in which it does not go with "
    "the label."
)
UNPROVEN = "Do not rely on this model yet. Test it on more rows, above all of its rare classes."


def steps_for(audit: Findings) -> list[str]:
    """Return what to do, the most urgent first. There is always something."""
    if _has_learned_nothing(audit):
        return list(_without_skill(audit))
    on_model = [*_on_predictions(audit), *_on_concepts(audit), *_on_label_errors(audit)]
    on_suspects = list(_on_suspects(audit))
    # What it reads may be a shortcut, and only a doubt of its skill is more urgent than that.
    reads_some = any(candidate.is_read == "yes" for candidate in audit.candidates.values())
    return [
        *(on_suspects + on_model if reads_some and not audit.warning else on_model + on_suspects),
        *_on_unsettled_candidates(audit),
        *_on_an_unexplained_leak(audit),
        *_on_an_open_finding(audit),
        *_on_what_was_not_tested(audit),
        "Test it on rows from another site or time. These rows cannot show how it fares there.",
    ]


def _how(step: str, audit: Findings) -> str:
    """Return the words for a step of `HOW` in the user's interface, or "" if it has none."""
    return HOW[step].get(audit.situation.interface) or HOW[step].get(ANY, "")


def _has_learned_nothing(audit: Findings) -> bool:
    """Say whether the model neither beats guessing nor was seen to tell the classes apart."""
    separates_classes = audit.performance and audit.performance.skill.separates_classes
    return bool(audit.warning) and not separates_classes


def _without_skill(audit: Findings) -> Iterator[str]:
    """Yield the steps for a model that may only be guessing, whose leakage is beside the point."""
    if audit.performance is None:
        how = _how("predictions", audit)
        yield f"Do not rely on this model yet. To score it, give its predictions as {how}."
    elif audit.performance.skill.beats_guessing == "unknown":
        yield UNPROVEN
    else:
        yield "Do not use this model."
    yield (
        "Check that each row's input and label belong together, and that the input can show the "
        "label at all. If so, it needs more rows, more training or better inputs."
    )


def _on_predictions(audit: Findings) -> Iterator[str]:
    """Yield the steps for misleading probabilities, and for classes that are often missed."""
    performance = audit.performance
    if performance is None:
        return
    beats_guessing = performance.skill.beats_guessing
    if performance.expects_other_frequencies:
        yield (
            "Do not read its probabilities as risks. Train it on rows in which each class is as "
            "common as in these."
        )
    elif performance.is_overconfident or beats_guessing == "no":
        yield f"Do not read its probabilities as risks. {_how('calibration', audit)}."
    if beats_guessing == "unknown":
        yield UNPROVEN
    if poor := [quoted(name) for name in performance.poor_classes]:
        yield f"Do not rely on it to find {listed(poor, most=2)}. More such training rows may help."


def _on_concepts(audit: Findings) -> Iterator[str]:
    """Yield the steps for a model that misreads, ignores or repeats its concepts."""
    if audit.performance and audit.performance.poor_concepts:
        yield "Have a person check the concepts that it often misreads."
    if audit.follows_concepts == "no":
        yield (
            "Do not trust its own answer after a concept is changed. Ask such questions with "
            f"{_how('what-ifs', audit)}, which follows the concepts."
        )
    if audit.localized == "no" and audit.situation.has_residual:
        yield (
            "It holds a second copy of some concepts, which a correction does not reach. If "
            f"corrections matter, {_how('no residual', audit)}."
        )
    elif audit.localized == "no":
        yield "It passes on too little of some concepts. Train it to predict them better."
    if audit.sufficient == "no":
        step = "The input says more about the label than the concepts do, and the model loses that."
        if not audit.situation.has_residual:
            step += f" If accuracy matters most, {_how('a residual', audit)}."
        elif not audit.suspects:
            step += " Ask an expert which sign the concepts lack."
        yield step


def _on_label_errors(audit: Findings) -> Iterator[str]:
    """Yield the step for a leak that wrong concept labels may explain."""
    if audit.label_errors:
        rows = audit.label_errors.rows
        counted = "" if rows[0].place else ", counted from 0"
        yield (
            f"Check for errors in the concept labels. The model disputes them in {len(rows):,} "
            f"rows, which explain {audit.label_errors.closes.estimate:.0%} of the leak: "
            f"{listed([entry.where for entry in rows], most=5)}{counted}. Mend those that are "
            "wrong. If they are right, the model bends its concepts to fit the class."
        )


def _shares_of_suspects(audit: Findings) -> dict[str, float]:
    """Return the share of the leak that each suspect closes, or nothing if no leak was found."""
    return {
        name: suspect.closes.estimate for name, suspect in audit.suspects.items() if suspect.closes
    }


def _best_suspect(audit: Findings) -> str | None:
    """Return the likeliest candidate that closes enough of the leak to be advised as a concept."""
    shares = _shares_of_suspects(audit)
    return next((name for name, share in shares.items() if share >= WORTH_NAMING), None)


def _is_explained(audit: Findings) -> bool:
    """Say whether the suspects close half of a leak."""
    return sum(_shares_of_suspects(audit).values()) >= 0.5


def _on_suspects(audit: Findings) -> Iterator[str]:
    """Yield the steps for the candidate that seems to be the leak, and for others that are read."""
    best = _best_suspect(audit)
    if best is not None:
        yield _on_annotating(best, audit)
    yield from _on_what_is_read(audit, but=best)


def _on_an_unexplained_leak(audit: Findings) -> Iterator[str]:
    """Yield the steps that would show what a leak is, if the candidates have not."""
    if not audit.found or _is_explained(audit):
        return
    yield from _on_proxies(audit)
    if not all(map(was_tested, audit.candidates.values())):
        return  # it may be one of those, which have had their step
    task = "Find out what the leak is."
    if _best_suspect(audit) is not None:
        task = "Find out what the rest of the leak is."
    elif audit.label_errors:
        task = "If the concept labels are right, find out what the leak is."
    where = "the rows that it decides" if audit.examples else "rows that the concepts get wrong"
    yield (
        f"{task} Look at {where} for a sign that no concept names, a mark of the site or device, "
        f"or wrong concept labels. Record each suspect as a column, for {PILOT_ROWS} or more "
        f"random {_how('audited rows', audit)}, and give those as {_how('candidates', audit)}."
    )


def _on_annotating(name: str, audit: Findings) -> str:
    """Return the step for the candidate that is likeliest to be the leak.

    No measure tells a sign of the disease from a mark of the hospital, so the user is asked.
    """
    candidate = audit.candidates[name]
    assert candidate.closes
    step = (
        f"If {quoted(name)} is a real sign in the input, annotate it next as a concept: that would "
        f"close about {candidate.closes.estimate:.0%} of the leak."
    )
    if name in audit.situation.input_names:
        step += f" Take it out of {_how('features', audit)} then, since a concept is no input."
    if candidate.is_read == "yes":
        return (
            f"{step} If it is a nuisance, such as the site or the scanner, the model has a "
            f"shortcut. {END_A_SHORTCUT}"
        )
    return (
        f"{step} But a column that only goes with the label would close it too. Whether the model "
        f"reads this one is not known, since {candidate.reason}."
    )


def _on_what_is_read(audit: Findings, but: str | None = None) -> Iterator[str]:
    """Yield the step for the candidates that the model reads, but for one that has had its own."""
    read = [name for name, candidate in audit.candidates.items() if candidate.is_read == "yes"]
    if names := [quoted(name) for name in read if name != but]:
        remedy = "" if but in read else f" {END_A_SHORTCUT}"
        yield (
            f"It reads {listed(names, most=5)}, or something that goes with that. Where that is a "
            f"nuisance, test the model on each of its values and on new ones.{remedy}"
        )


def _on_proxies(audit: Findings) -> Iterator[str]:
    """Yield the step for candidates that close some of the leak, although they are not read."""
    proxies = [
        name
        for name, candidate in audit.candidates.items()
        if candidate.is_read == "no" and candidate.closes_some
    ]
    if proxies:
        yield (
            f"Do not add {listed([*map(quoted, proxies)])} as a concept. That would hide some of "
            "the leak, as whatever goes with the label does, but the model does not read it."
        )


def _on_unsettled_candidates(audit: Findings) -> Iterator[str]:
    """Yield the steps for candidates that could not be tested, or that too few rows have."""
    names_by_reason: dict[str, list[str]] = {}
    sparse = []
    for name, candidate in audit.candidates.items():
        is_open = candidate.reason in (FEW_ROWS, FEW_ALIKE, HARDLY_VARIES)  # which rows may mend
        is_pilot = candidate.rows < audit.rows_used / 2
        if candidate.reason in UNTESTABLE:
            names_by_reason.setdefault(candidate.reason, []).append(quoted(name))
        elif not was_tested(candidate) or (is_open and is_pilot and not _is_explained(audit)):
            sparse.append(quoted(name))
    for reason, names in names_by_reason.items():
        yield f"Mend or leave out {listed(names, most=5)}, which could not be tested: {reason}."
    if sparse:
        yield f"To settle {listed(sparse)}, fill in more of the {_how('audited rows', audit)}."


def _on_an_open_finding(audit: Findings) -> Iterator[str]:
    """Yield what would settle an inconclusive or an uninformative finding."""
    remedy = audit.situation.remedy
    if not audit.informative and audit.groups is None:
        remedy = "groups"  # the concepts may fix the label only because they name the patient
    if remedy in REMEDIES:
        yield REMEDIES[remedy].format(**{step: _how(step, audit) for step in HOW})
    elif remedy == "rows":
        amount = f"about {audit.more_rows:,} more" if audit.more_rows else "more"
        if audit.situation.table_rows:
            yield f"To settle what else it uses, add {amount} rows to your table, and train again."
        else:
            yield f"To settle what else it uses, audit {amount} rows that it was not trained on."


def _on_what_was_not_tested(audit: Findings) -> Iterator[str]:
    """Yield what the user could add to get the answers that are missing."""
    if audit.performance is None:
        how = _how("predictions", audit)
        yield f"To learn whether it is any good, give its predictions as {how}."
    if not audit.found or audit.benign != "unknown":
        return
    missing = []
    if not audit.sufficiency and _how("inputs", audit):
        missing.append(f"its inputs ({_how('inputs', audit)})")
    if not audit.situation.knows_aligned:
        missing.append(f"each concept's own columns ({_how('aligned', audit)})")
    if missing:
        yield f"To learn whether the leak hampers corrections, audit it with {listed(missing)}."
