"""The two forms of a measurement with its interval.

A `Sample` keeps a value for each seed and row, so that any difference has a paired interval. An
`Estimate` keeps only the mean and the interval's ends, to be shown or stored.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from cbmlib.errors import CbmlibError

RESAMPLES = 2000


@dataclass(frozen=True, eq=False)
class Sample:
    """A measurement, with its `mean`, its means `per_seed` and its 95% `interval`.

    Parameters
    ----------
    values : array (seeds, rows) or (rows,)
        Their mean is the measurement.
    groups : array (rows,), optional
        Rows with the same entry are resampled together.

    Examples
    --------
    >>> right = np.array([1, 1, 0, 1])
    >>> Sample(right).mean
    0.75
    >>> Sample(right + 1) - Sample(right)  # paired, so the rows' own spread cancels
    1.0000 [1.0000, 1.0000]
    >>> f"{Sample(right):.0%}"
    '75% [25%, 100%]'
    """

    values: np.ndarray
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.atleast_2d(np.asarray(self.values, dtype=float)))

    def __sub__(self, other: "Sample") -> "Sample":
        """Return the paired difference. A sample of one seed, as a baseline's, pairs with all."""
        seeds, rows = self.values.shape
        other_seeds, other_rows = other.values.shape
        if rows != other_rows or (seeds != other_seeds and 1 not in (seeds, other_seeds)):
            raise CbmlibError(
                f"Cannot pair samples of shapes {self.values.shape} and {other.values.shape}. "
                "Measure both with the same seeds on the same rows."
            )
        return Sample(self.values - other.values, self.groups)

    def __format__(self, form: str) -> str:
        return format(Estimate.of(self), form or ".4f")

    def __repr__(self) -> str:
        return format(self)

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def per_seed(self) -> np.ndarray:
        return self.values.mean(1)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% percentile bootstrap over seeds and rows. It is NaN if there is only one row."""
        seeds, rows = self.values.shape
        groups = np.arange(rows) if self.groups is None else self.groups
        _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            return np.nan, np.nan
        totals = np.stack([np.bincount(group_of_row, weights=row) for row in self.values])
        table = np.vstack([totals, sizes]).T  # (groups, seeds + 1)
        group_counts, drawn_seeds = _resamples(len(sizes), seeds)
        # The counts are bytes, which a product turns into floats, so a few go at a time.
        sums = np.vstack([counts @ table for counts in np.array_split(group_counts, 40)])
        means = np.take_along_axis(sums, drawn_seeds, axis=1).mean(1) / sums[:, -1]
        low, high = np.quantile(means, [0.025, 0.975])
        return float(low), float(high)


@lru_cache(maxsize=8)  # drawing is the slow part, and many samples have one shape
def _resamples(groups: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how often each resample takes each group, and which seeds it takes.

    A bootstrap resample draws as many groups of rows, and as many seeds, as there are, with
    replacement. The results are (RESAMPLES, groups) and (RESAMPLES, seeds). The draws are fixed, so
    a sample always gets the same interval.
    """
    rng = np.random.default_rng(0)
    group_counts = np.empty((RESAMPLES, groups), np.uint8)
    drawn_seeds = np.empty((RESAMPLES, seeds), int)
    for resample in range(RESAMPLES):
        group_counts[resample] = np.bincount(rng.integers(groups, size=groups), minlength=groups)
        drawn_seeds[resample] = rng.integers(seeds, size=seeds)
    return group_counts, drawn_seeds


@dataclass(frozen=True)
class Estimate:
    """A value, `estimate`, and its 95% interval from `low` to `high`.

    It takes any format of a number, and applies it to all three. Every interval that the library
    shows is written so.

    Examples
    --------
    >>> accuracy = Estimate(0.5, 0.4, 0.6)
    >>> f"{accuracy}, {accuracy:.0%} or {accuracy.scaled(100):+.1f}"
    '0.500 [0.400, 0.600], 50% [40%, 60%] or +50.0 [+40.0, +60.0]'
    """

    estimate: float
    low: float
    high: float

    @classmethod
    def of(cls, sample: Sample) -> "Estimate":
        return cls(sample.mean, *sample.interval)

    @classmethod
    def around(cls, estimate: float, margin: float) -> "Estimate":
        return cls(float(estimate), float(estimate - margin), float(estimate + margin))

    def scaled(self, factor: float) -> "Estimate":
        """Return it in another unit. A factor of 100 turns a fraction into points."""
        return Estimate(factor * self.estimate, factor * self.low, factor * self.high)

    def lies_within(self, low: float, high: float = math.inf) -> str:
        """Return "yes" if the whole interval does, "no" if none of it does, or else "unknown"."""
        if low < self.low and self.high < high:
            return "yes"
        return "no" if self.high < low or high < self.low else "unknown"

    def __format__(self, form: str) -> str:
        form = form or "z.3f"
        if math.isnan(self.low):
            return f"{self.estimate:{form}} [no interval]"
        return f"{self.estimate:{form}} [{self.low:{form}}, {self.high:{form}}]"

    def __str__(self) -> str:
        return format(self)
