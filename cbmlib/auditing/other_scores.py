"""The rows and concepts of an audit on which CTL, ICL, OIS and NIS are defined."""

import numpy as np

from cbmlib.auditing.parts import Parts
from cbmlib.measures import field_scores
from cbmlib.measures.arrays import ConceptStates
from cbmlib.measures.nested.folds import MIN_ROWS, Folds

MAX_ROWS = 2000  # ICL depends on the number of rows, and costs a search for each pair


def other_scores(
    states: ConceptStates, parts: Parts, folds: Folds, notes: list[str]
) -> dict[str, float]:
    """They are for 0/1 concepts, so they skip the others, and rows with a blank."""
    two_states = np.where(states.blank, 0, states.codes).max(0) == 1
    kept = [i for i, name in enumerate(states.names) if two_states[i] and name in parts.own]
    rows = np.flatnonzero(~states.blank[:, kept].any(1))
    rows = np.random.default_rng(folds.seed).permutation(rows)[:MAX_ROWS]
    test, c, y = ~folds.train[0].numpy()[rows], states.codes[rows], folds.y.numpy()[rows]
    kept = [i for i in kept if len(set(c[test, i])) == len(set(c[~test, i])) == 2]
    if len(kept) < 2 or len(rows) < MIN_ROWS or len(set(y)) < 2:
        notes.append(
            "CTL, ICL, OIS and NIS were not measured. They need two 0/1 concepts that vary, "
            f"and {MIN_ROWS} rows without a blank."
        )
        return {}
    if (len(rows), len(kept)) != states.codes.shape:
        notes.append(
            f"CTL, ICL, OIS and NIS are from {len(rows):,} rows and {len(kept)} concepts. They "
            f"take at most {MAX_ROWS:,} complete rows, and 0/1 concepts that vary."
        )
    names, c = [states.names[i] for i in kept], c[:, kept]
    blocks = [parts.own[name][rows] for name in names]
    read = [parts.aligned.get(name, parts.own[name])[rows] for name in names]
    scores = field_scores.scalar_scores(read, c)
    return {
        "ctl": field_scores.ctl(scores, c, y, folds.seed),
        "icl": field_scores.icl(scores, c, folds.seed),
        "ois": field_scores.ois(blocks, c, test, folds.seed),
        "nis": field_scores.nis(blocks, scores, c, test, folds.seed),
    }
