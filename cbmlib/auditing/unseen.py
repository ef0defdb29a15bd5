"""The check that the audited rows are not the model's training rows, whose labels it may recall."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used

from cbmlib.data import ConceptData, Images, Split, Texts
from cbmlib.errors import CbmlibError

FALSE_ALARM = 1e-6
TOLERATED = 0.1  # the share of copies beyond twice what chance explains
MOST_DECIMALS = 6


def require_unseen(data: ConceptData, split: str) -> list[str]:
    """Stop if the split is the training rows, or holds many copies of them. Return any caveats.

    A *copy* has a training row's input and label. In a table of a few coarse values, fresh rows are
    copies too, as often as the training rows are of one another. So only an excess counts.
    """
    cause = "A model that recalls their labels looks both accurate and leaky."
    if split == "train":
        raise CbmlibError(f"The model was fitted on the train rows. {cause} Audit split='test'.")
    decimals = _decimals_of(data[split])
    trained, validation, audited = (_keys(data[name], decimals) for name in ("train", "val", split))
    notes = []
    if split == "val":
        notes.append("The model was chosen on the val rows. Audit others.")
    elif (copies := _Copies.of(validation, audited, fresh=trained)).is_excess:
        notes.append(
            f"{copies.rows:,} of the {len(audited):,} {split} rows have the input and label of a "
            "val row, on which the model was chosen. Its scores may be too high. Audit other rows."
        )

    copies = _Copies.of(trained, audited, fresh=validation)
    count = (
        f"{copies.rows:,} of the {len(audited):,} {split} rows have a training row's input and "
        "label."
    )
    # Where chance explains most copies, half of the remaining rows are the limit.
    limit = min(2 * copies.chance + TOLERATED, (1 + copies.chance) / 2)
    is_large = copies.rows / len(audited) > limit
    if (copies.is_excess and is_large) or Counter(audited) == Counter(trained):
        raise CbmlibError(f"{count} {cause} Give {split} rows that it was not trained on.")
    return [*notes, f"{count} {cause}"] if copies.is_excess else notes


class _Copies(NamedTuple):
    """How many of the audited rows equal a row that the model has seen."""

    rows: int
    chance: float  # that a fresh row would
    is_excess: bool

    @classmethod
    def of(cls, seen: list[Hashable], audited: list[Hashable], fresh: list[Hashable]) -> "_Copies":
        """Count the copies, given the keys of three splits.

        The chance is the share of the `seen` rows that equal another one (Good and Turing's
        estimate). It is too high if they were oversampled, so the share of copies among the `fresh`
        rows caps it. Each share is raised by a bound on its own noise.
        """
        counts = Counter(seen)
        repeated = sum(count for count in counts.values() if count > 1)
        among_seen = (repeated + 3 * np.sqrt(repeated) + 3) / len(seen)
        among_fresh = np.mean([key in counts for key in fresh]) + 1.5 / np.sqrt(len(fresh))
        chance = float(min(among_seen, among_fresh, 1))
        copies = sum(key in counts for key in audited)
        is_excess = scipy.stats.binom.sf(copies - 1, len(audited), chance) < FALSE_ALARM
        return cls(copies, chance, bool(is_excess))


def _decimals_of(split: Split) -> int | None:
    """Return the number of decimals to which a split's inputs were rounded, if they were."""
    x = split.x
    if isinstance(x, np.ndarray):
        for decimals in range(MOST_DECIMALS + 1):
            if np.allclose(x.round(decimals), x, rtol=3e-7, atol=0):  # float32's own rounding
                return decimals
    return None


def _keys(split: Split, decimals: int | None) -> list[Hashable]:
    """Return a key for each row, which rows share if they have one input, so rounded, and label."""
    x = split.x
    inputs: list[Hashable]
    if isinstance(x, Texts):
        inputs = [*x.fingerprints()]
    elif isinstance(x, Images):
        inputs = [x[row : row + 1].digest() for row in range(len(x))]
    else:
        rows = x if decimals is None else x.round(decimals)
        inputs = [hash((row + 0.0).tobytes()) for row in rows]  # adding 0 turns -0.0 into 0.0
    return list(zip(inputs, split.y.tolist(), strict=True))
