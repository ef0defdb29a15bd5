"""The check that the audited rows are not the model's training rows, whose labels it may recall."""

from collections import Counter
from collections.abc import Hashable

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used

from cbmlib.data import ConceptData, Images, Split, Texts
from cbmlib.errors import CbmlibError

FALSE_ALARM = 1e-6
TOLERATED = 0.1  # the share of copies beyond twice what chance explains


def require_unseen(data: ConceptData, split: str) -> list[str]:
    """Stop if the split is the training rows, or holds many copies of them. Return any caveats.

    A *copy* has a training row's input and label. In a table of a few coarse values, fresh rows are
    copies too, as often as the training rows are of one another. So only an excess counts.
    """
    cause = "A model that recalls their labels looks both accurate and leaky."
    if split == "train":
        raise CbmlibError(f"The model was fitted on the train rows. {cause} Audit split='test'.")
    notes = ["The model was chosen on the val rows. Audit others."] if split == "val" else []
    trained = Counter(_keys(data["train"]))
    audited = _keys(data[split])
    copies = sum(key in trained for key in audited)
    share = copies / len(audited)
    if not copies:
        return notes

    chance = _chance_of_a_copy(trained, data["val"])
    is_excess = scipy.stats.binom.sf(copies - 1, len(audited), chance) < FALSE_ALARM
    # Where chance explains most copies, half of the remaining rows are the limit.
    is_large = share > min(2 * chance + TOLERATED, (1 + chance) / 2)
    count = (
        f"{copies:,} of the {len(audited):,} {split} rows have a training row's input and label."
    )
    if (is_excess and is_large) or Counter(audited) == trained:
        raise CbmlibError(f"{count} {cause} Give {split} rows that it was not trained on.")
    return [*notes, f"{count} {cause}"] if is_excess else notes


def _chance_of_a_copy(trained: Counter[Hashable], validation: Split) -> float:
    """Return about how often a fresh row would equal one of the rows that `trained` counts.

    That is the share of training rows that equal another one (Good and Turing's estimate). It is
    too high if they were oversampled, so the share among the validation rows caps it. Each share
    is raised by a bound on its own noise.
    """
    rows = trained.total()
    repeated = sum(count for count in trained.values() if count > 1)
    in_training = (repeated + 3 * np.sqrt(repeated) + 3) / rows
    in_validation = np.mean([key in trained for key in _keys(validation)])
    return float(min(in_training, in_validation + 1.5 / np.sqrt(len(validation)), 1))


def _keys(split: Split) -> list[Hashable]:
    """Return a key for each row, which rows with the same input and label share."""
    x = split.x
    inputs: list[Hashable]
    if isinstance(x, Texts):
        inputs = [*x.fingerprints()]
    elif isinstance(x, Images):
        inputs = [x[row : row + 1].digest() for row in range(len(x))]
    else:
        inputs = [hash((row + 0.0).tobytes()) for row in x]  # adding 0 turns -0.0 into 0.0
    return list(zip(inputs, split.y.tolist(), strict=True))
