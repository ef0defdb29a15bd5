"""Whether a leak lies in the rows where the model disputes the concept labels.

A model that sees a concept rightly where its label is wrong knows more than the labels, and so
leaks. Its own yes or no for each concept then closes the leak. That does not hold for a leak in how
sure the model is, or in a residual. It does hold for a model that bends its concepts to fit the
class, and only a look at the rows can tell those two causes apart.
"""

import numpy as np

from cbmlib.auditing.case import Parts
from cbmlib.auditing.findings import DisputedRow, LabelErrors
from cbmlib.measures.benign import Truth
from cbmlib.measures.candidates import Leak
from cbmlib.measures.closing import closed_by_part
from cbmlib.measures.nested import Gain

EXPLAINS = 0.5  # of the leak
AGREES = 0.75  # the share of rows in which a column must match a concept, to stand for it
RECALLS = 0.6  # and the share of those where the concept is on, and where it is off


def suspect_labels(
    truth: Truth,
    gain: Gain,
    rows: np.ndarray,
    representation: np.ndarray,
    parts: Parts,
) -> LabelErrors | None:
    """Return the rows whose concept labels the model disputes, if they explain most of the leak.

    `rows` numbers the audited rows among those that the user gave. The result lists first those in
    which the leak, whose `gain` is known for each row, says most about the class.
    """
    calls = representation > np.where(_are_chances(representation), 0.5, 0)
    disputes = {}  # by concept (rows, states): 1 where only the model sees a state, -1 if only not
    for name in truth.c.names:
        if name not in truth.c.soft:
            labelled = truth.c.indicators([name]) > 0
            seen = _seen_states(labelled, _own_calls(name, parts, labelled.shape[1], calls))
            if (seen != labelled).any():
                disputes[name] = seen.astype(float) - labelled
    if not disputes:
        return None
    leak = Leak.of(truth.given_c, gain.second_log_p)
    closes = closed_by_part(leak, np.hstack([*disputes.values()]), gain.values[0])
    if closes.estimate < EXPLAINS or closes.low < EXPLAINS / 2:
        return None

    names = np.array(list(disputes))
    is_disputed = np.column_stack([states.any(1) for states in disputes.values()])
    disputed = [
        DisputedRow(int(rows[row]), names[is_disputed[row]].tolist())
        for row in np.argsort(-gain.values[0], stable=True)
        if is_disputed[row].any()
    ]
    return LabelErrors(closes, disputed)


def _are_chances(columns: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that lie from 0 to 1. The others are taken as logits."""
    return (columns.min(0) >= 0) & (columns.max(0) <= 1)


def _own_calls(name: str, parts: Parts, states: int, all_calls: np.ndarray) -> np.ndarray:
    """Return columns of yes and no (rows, any), among which may be the model's own for a concept.

    They come from its probabilities, or aligned columns that can be probabilities or logits. If
    neither is known, they are `all_calls`, with one for each column of the representation.
    """
    concept_columns = parts.chances.get(name, parts.aligned.get(name))
    if concept_columns is None:
        return all_calls
    if concept_columns.shape[1] > max(states, 2):  # an embedding
        return all_calls[:, :0]
    threshold = 0.5 if _are_chances(concept_columns).all() else 0
    return concept_columns > threshold


def _seen_states(labelled: np.ndarray, calls: np.ndarray) -> np.ndarray:
    """Return the one of the `calls` that best matches each `labelled` state, or else the state.

    A call may also match by its opposite, since it is not known which of two words is yes.
    """
    seen = labelled.copy()
    calls = np.hstack([calls, ~calls])
    for state, is_on in enumerate(labelled.T):
        if not calls.size or is_on.all() or not is_on.any():
            continue
        matches = calls == is_on[:, None]
        best = matches.mean(0).argmax()
        recalls = matches[is_on, best].mean(), matches[~is_on, best].mean()
        if matches[:, best].mean() >= AGREES and min(recalls) >= RECALLS:
            seen[:, state] = calls[:, best]
    return seen
