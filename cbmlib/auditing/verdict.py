"""From an audit's numbers to Definition 5.1's verdicts, and to advice.

The *verdicts* are each "yes", "no" or "unknown". Definition 5.1 of "In Defense of Information
Leakage" calls a leak *benign* if the first two hold, and here a "no" to the third rules that out
too. The *aligned* part of the representation is what an intervention overwrites, and the *residual*
is the rest.

- *Sufficient*: the residual keeps what the input says about the label beyond the concepts.
- *Localized*: what a concept alone says about the label is found only in its aligned part.
- *Follows its concepts*: the model's own answer changes as it should when they are changed.
"""

from collections.abc import Iterator
from dataclasses import replace

from cbmlib.auditing.case import Parts
from cbmlib.auditing.checks import Finding
from cbmlib.auditing.page import Audit

FOLLOWS = 0.5  # of the change that the concepts call for


def with_verdicts(result: Audit, finding: Finding, parts: Parts) -> Audit:
    """Return the measured `result`, which has its verdict on localization, with all the others."""
    sufficient = follows_concepts = benign = "unknown"
    localized = "unknown" if finding.bars_verdicts else result.localized
    if result.sufficiency and not finding.bars_verdicts:
        sufficient = result.sufficiency.verdict(only_shortfall=True)
        if parts.residual is None and sufficient == "yes":  # an intervention may erase it all
            sufficient = "unknown"
    if result.what_if_agreement:
        follows_concepts = result.what_if_agreement.lies_within(FOLLOWS)
    if "no" in (sufficient, localized, follows_concepts):
        benign = "no"
    elif sufficient == localized == "yes":
        benign = "yes"
    result = replace(
        result,
        sufficient=sufficient,
        localized=localized,
        follows_concepts=follows_concepts,
        benign=benign,
    )
    advice = " ".join(_advice(result, finding.remedy, parts))
    return replace(result, advice=advice or "Nothing needs to change.")


def _advice(result: Audit, remedy: str, parts: Parts) -> Iterator[str]:
    """Yield what to try next: the finding's `remedy`, then a sentence for each bad answer.

    An *anchored* what-if takes the effect of a change from a fit of the label to the true concepts.
    L_int, whose weight in training is `lint_weight`, is the task loss with every concept set to its
    true value. The concept weight is that of the concept loss. A result is `informative` unless the
    concepts all but fix the label.
    """
    # A residual of None means that no aligned part is known, so all may be residual.
    has_residual = parts.residual is None or parts.residual.size > 0
    if remedy:
        yield remedy
    if result.follows_concepts == "no":
        yield (
            "Do not trust this model's own answers to what-if questions. Those of what_if and of "
            "predict --what-if are anchored by default, and so follow the concepts."
        )
        if not result.lint_weight:
            yield "L_int may help the model's own a little."
    if result.sufficient == "no":
        other = "" if has_residual else ", or try another model with a residual, such as cem"
        yield f"Interventions lose what the input adds to the concepts. Name more{other}."
    if result.localized == "no" and has_residual:
        yield (
            "The residual repeats the concepts, and L_int does not change that. Try another model "
            "with a narrower residual."
        )
    elif result.localized == "no":
        yield "Some concepts' columns say less than their true values. Raise the concept weight."

    if not result.informative:
        yield "Judge the model by its intervention curve, or audit it with fewer concepts."
        if result.groups is None:
            yield "If rows share a patient, give groups: the concepts may only name those."
        return
    if result.found and result.sufficient != "no":
        yield "To shrink the leak, name more concepts: the rows that it decides may show which."
    if result.benign == "unknown":
        missing = []
        if not result.sufficiency:
            missing.append("the model's input features")
        if len(parts.aligned) < result.concepts:
            missing.append("every concept's aligned columns")
        if missing:
            yield f"A verdict needs an audit by concept, with {' and '.join(missing)}."
        elif not remedy:
            yield "A verdict needs more rows, or concepts that matter one by one."
