"""Unused columns whose rows belong together, as a patient's do.

Rows that share a value of a column are called mates here. If mates have nearly the same inputs and
lie in different splits, a model can recall a test row's label from training.

The search looks at a sample of the rows. `values` has a number for each sampled row: the place of
its cell among the column's sorted values, or -1 for a blank. Two values are neighbours if their
places differ by 1. The inputs are an array of features, `Texts`, or `Thumbnails`, which are small
versions of images.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from cbmlib.data.copies import equal_rows
from cbmlib.data.spellings import BLANKS
from cbmlib.data.texts import Texts
from cbmlib.data.thumbnails import Thumbnails, main_components
from cbmlib.tables import name_hints
from cbmlib.tables.identifiers import names_individuals

# Larger tables are sampled down to these.
MAX_ROWS = 200_000
MAX_CELLS = 20_000_000
MAX_PAIRS = 600

MANY_VALUES = 20  # a column with fewer repeated values holds kinds, such as sexes or sites
SMALL_GROUP = 20  # rows
CLOSE = 0.2  # at most this share of other pairs is as close as a typical pair of mates
FAR_CLOSER = 0.6  # the distance between mates, as a share of that between other rows


@dataclass(frozen=True)
class Closeness:
    """How the distances between mates compare with those between other rows."""

    ranks: np.ndarray  # for each pair of mates, the share of other pairs that are as close
    ratio: float  # of the two median distances
    independent_pairs: float

    @property
    def is_beyond_chance(self) -> bool:
        """Whether a rank-sum test passes at four standard errors, as thousands may be made."""
        return bool(self.ranks.mean() <= 0.5 - 4 / np.sqrt(6 * self.independent_pairs))

    @property
    def is_clear(self) -> bool:
        """Whether the mates are closer beyond chance, and by a wide margin too."""
        return self.is_beyond_chance and bool(np.median(self.ranks) <= CLOSE)


class GroupSearch:
    """The rows of one table, on which each unused column is tried as a group.

    Parameters
    ----------
    x, y : the rows' inputs and classes
    kept_together : list of arrays of shape (rows,)
        Rows that share a number in any of these arrays already lie in one split. The first array
        marks the copies.
    """

    def __init__(
        self, x: np.ndarray | Thumbnails | Texts, y: np.ndarray, kept_together: list[np.ndarray]
    ) -> None:
        self.rows = np.sort(np.random.default_rng(0).permutation(len(y))[:MAX_ROWS])
        self.x = x
        self.y = y[self.rows]
        self.kept_together = np.column_stack(kept_together)[self.rows]

    def group_among(self, columns: Iterable[pd.Series]) -> str | None:
        """Return the name of the column that is best to group by, if any looks like a group."""
        groups = []
        for cells in columns:
            values = _values_in_order(cells.iloc[self.rows])
            if closeness := self._as_group(cells, values):
                # Of columns that are about equally close, the coarsest holds the others together.
                groups.append((round(closeness.ranks.mean(), 1), values.max(), str(cells.name)))
        return min(groups)[-1] if groups else None

    def _as_group(self, cells: pd.Series, values: np.ndarray) -> Closeness | None:
        """Return how close the column's mates are, or None if the column is no group.

        `cells` is the whole column. If it is named for individuals, as "patient" is, its mates need
        only be closer than chance allows. Any other column must pass each further test below.
        """
        # Ten patients' rows look just like ten sites' rows. Only the column's name tells which.
        are_individuals = names_individuals(cells)
        repeated = int((np.bincount(values[values >= 0]) > 1).sum())
        if repeated < (4 if are_individuals else MANY_VALUES):
            return None

        # Inputs may change smoothly with an age or a date. Then rows with neighbouring values are
        # about as close as mates, so those are the rows that mates have to beat.
        closeness = self._closeness(values)
        if closeness is None or not closeness.is_beyond_chance:
            return None
        if are_individuals:
            return closeness
        if not closeness.is_clear or self._follows_from_inputs(values):
            return None
        reordered = self._closeness(self._ordered_by_inputs(values))  # for dates in words, say
        if reordered is None or not reordered.is_clear:
            return None

        # Sites and finer classes can be close too, but they show at most one of these signs.
        sizes = cells.value_counts()
        is_small = sizes[sizes > 1].median() <= min(SMALL_GROUP, repeated / 5)
        signs = [closeness.ratio <= FAR_CLOSER, is_small, self._mates_tell_the_label(values)]
        # A column that is named for a place, an age or a date has to show all three.
        needed = 3 if name_hints.SETTING.fullmatch(name_hints.words_of(cells.name)) else 2
        return closeness if sum(signs) >= needed else None

    def _follows_from_inputs(self, values: np.ndarray) -> bool:
        """Say whether the column is a function of the features, as their total would be.

        It is taken for one if rows whose features are equal by chance, and not as copies, always
        share its value. At least five rows must show that.
        """
        if not isinstance(self.x, np.ndarray):
            return False
        # For each row, this is the first row with the same features.
        twins = equal_rows(self.x[self.rows])
        are_chance = self.kept_together[:, 0] != self.kept_together[twins, 0]
        return bool(are_chance.sum() >= 5 and (values == values[twins])[are_chance].all())

    @cached_property
    def vectors(self) -> np.ndarray:
        """The inputs as numbers with a variance of 1, of shape (rows, features). A blank is NaN."""
        features = _as_features(self.x, self.rows)
        ranks = pd.DataFrame(features).rank().astype(np.float32)  # so that outliers do not count
        ranks = ranks.loc[:, ranks.std() > 0]
        return np.ascontiguousarray((ranks - ranks.mean()) / ranks.std(), np.float32)

    def _closeness(self, values: np.ndarray) -> Closeness | None:
        """Return how close mates are, compared with rows of neighbouring values.

        Return None if fewer than two groups could be parted by the splits, or if no feature is
        closer between mates.
        """
        rows, mates, others = self._triples(values)
        # A patient may show in only a few features. Half of the groups say in which, and the
        # other half are measured, so that a feature that fits by chance gains nothing.
        in_first_half = np.unique(values[rows], return_inverse=True)[1] % 2 == 0
        if in_first_half.all():
            return None
        to_mates = np.square(self.vectors[rows] - self.vectors[mates])  # (pairs, features)
        to_others = np.square(self.vectors[rows] - self.vectors[others])
        ranks = []
        ratios = []
        for half in (in_first_half, ~in_first_half):
            weights = _weights(to_mates[~half], to_others[~half])
            if not weights.any():
                return None
            near = _distances(to_mates[half], weights)
            far = np.sort(_distances(to_others[half], weights))
            ranks.append(np.searchsorted(far, near, side="right") / len(far))
            ratios.append(np.median(near) / max(np.median(far), 1e-9))
        # Pairs that share a row are not independent, so at most one counts for every two rows.
        independent_pairs = min(len(rows), len({*rows, *mates}) / 2)
        return Closeness(np.concatenate(ranks), float(np.mean(ratios)), independent_pairs)

    def _triples(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw rows, a mate of each that may lie in another split, and a row of a next value.

        The three arrays hold positions in the sample, `MAX_PAIRS` at most. Ten times as many are
        drawn, since mates that are already kept together are dropped. Each repeated value is drawn
        equally often, so one such as "unknown" counts for little.
        """
        rng = np.random.default_rng(0)
        by_value = np.argsort(values, kind="stable")[(values < 0).sum() :]
        sizes = np.bincount(values[by_value])
        starts = np.cumsum(sizes) - sizes

        def a_row_of(drawn_values: np.ndarray) -> np.ndarray:
            return by_value[starts[drawn_values] + rng.integers(sizes[drawn_values])]

        drawn = rng.choice(np.flatnonzero(sizes > 1), 10 * MAX_PAIRS)
        rows = a_row_of(drawn)
        mates = a_row_of(drawn)
        others = a_row_of((drawn + rng.choice([-1, 1], len(drawn))) % len(sizes))
        may_part = (self.kept_together[rows] != self.kept_together[mates]).all(1)
        chosen = np.flatnonzero(may_part)[:MAX_PAIRS]
        return rows[chosen], mates[chosen], others[chosen]

    def _ordered_by_inputs(self, values: np.ndarray) -> np.ndarray:
        """Number the values anew, along the direction in which their mean inputs differ most.

        That direction is the first principal component of the means. Neighbouring values then have
        similar inputs, even where the alphabet does not order them so.
        """
        from sklearn.utils.extmath import randomized_svd  # slow to import

        is_known = values >= 0
        means = pd.DataFrame(self.vectors[is_known]).groupby(values[is_known]).mean().fillna(0)
        places = randomized_svd((means - means.mean()).to_numpy(), 1, random_state=0)[0][:, 0]
        return np.where(is_known, places.argsort().argsort()[values], -1)

    def _mates_tell_the_label(self, values: np.ndarray) -> bool:
        """Say whether a mate has a row's label far more often than the nearest other row has.

        The nearest row that is no mate is sought among at most 5,000 rows. Its label must be wrong
        over twice as often as a mate's. It must also be wrong over a quarter as often as a random
        row's, or else the inputs tell the label well enough without any mate.
        """
        from sklearn.metrics import pairwise_distances  # slow to import

        rows, mates, _ = self._triples(values)
        others = np.arange(0, len(values), 1 + len(values) // 5000)
        distances = pairwise_distances(
            np.nan_to_num(self.vectors[rows]), np.nan_to_num(self.vectors[others])
        )
        distances[values[rows, None] == values[others]] = np.inf
        nearest = others[distances.argmin(1)]
        mates_error = np.mean(self.y[rows] != self.y[mates])
        others_error = np.mean(self.y[rows] != self.y[nearest])
        chance_error = 1 - np.square(np.bincount(self.y) / len(self.y)).sum()
        return bool(others_error > max(2 * mates_error, chance_error / 4))


def _values_in_order(cells: pd.Series) -> np.ndarray:
    """Number the cells' values from 0, numbers by size and words by alphabet. A blank is -1."""
    codes, values = pd.factorize(cells, sort=True)
    if cells.dtype.kind == "f" or not len(values):
        return codes
    numbers = pd.to_numeric(values.to_numpy(object), errors="coerce")
    order = np.argsort(numbers, kind="stable")
    order = order[~values.str.lower().isin(BLANKS)[order]]
    places = np.full(len(values) + 1, -1)  # the last is for the code -1
    places[order] = np.arange(len(order))
    return places[codes]


def _as_features(x: np.ndarray | Thumbnails | Texts, rows: np.ndarray) -> np.ndarray:
    """Return vectors for the `rows`, which are close where the inputs are. No network is needed.

    Images give up to 100 principal components of their pixels, and texts a random projection of
    their weighted word counts to 100 numbers. Features are used as they are, but for a random
    choice of columns if there are over `MAX_CELLS` cells.
    """
    if isinstance(x, Thumbnails):
        return main_components(x.pixels[rows], 100)
    if isinstance(x, Texts):
        return x[rows].word_vectors(100)
    columns = np.random.default_rng(0).permutation(x.shape[1])[: MAX_CELLS // len(rows)]
    return x[np.ix_(rows, columns)]


def _weights(to_mates: np.ndarray, to_others: np.ndarray) -> np.ndarray:
    """Weigh each feature by how much smaller its squared differences are between mates.

    Both arrays hold squared differences of shape (pairs, features), with NaN for a blank. The
    features have a variance of 1. The 0.1 in the divisor bounds the weight of a feature in which
    mates are equal.
    """
    within = np.ma.masked_invalid(to_mates).mean(0)
    gain = np.ma.masked_invalid(to_others).mean(0) - within
    weights = np.ma.filled(gain / (within + 0.1), 0) ** 2
    # Two random rows differ by 2. A rounded copy of a feature gains a tiny part of that.
    return np.where(np.ma.filled(gain, 0) > 0.1, weights, 0)


def _distances(squares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each pair's weighted distance, over the features that neither row has blank.

    `squares` holds squared differences of shape (pairs, features), with NaN for a blank. The
    features have a variance of 1, so that of two unrelated rows is 2 on average.
    """
    known_weight = ~np.isnan(squares) @ weights
    total = np.nan_to_num(squares) @ weights
    as_strangers = np.full(len(total), 2.0)  # for pairs without a feature in common
    return np.sqrt(np.divide(total, known_weight, out=as_strangers, where=known_weight > 0))
