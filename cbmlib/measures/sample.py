"""A measurement kept per seed and per test row, so that any difference has a paired interval."""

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
    """

    values: np.ndarray
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.atleast_2d(np.asarray(self.values, dtype=float)))

    def __sub__(self, other: "Sample") -> "Sample":
        """The paired difference. A sample with one seed, such as a baseline's, pairs with all."""
        (seeds, rows), (other_seeds, other_rows) = self.values.shape, other.values.shape
        if rows != other_rows or (seeds != other_seeds and 1 not in (seeds, other_seeds)):
            raise CbmlibError(
                f"Cannot pair samples of shapes {self.values.shape} and {other.values.shape}. "
                "Measure both with the same seeds on the same rows."
            )
        return Sample(self.values - other.values, self.groups)

    def __repr__(self) -> str:
        return "{:.4f} [{:.4f}, {:.4f}]".format(self.mean, *self.interval)

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def per_seed(self) -> np.ndarray:
        return self.values.mean(1)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% percentile bootstrap over seeds and rows. NaN if there is only one row."""
        seeds, rows = self.values.shape
        groups = np.arange(rows) if self.groups is None else self.groups
        _, unit, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            return np.nan, np.nan
        totals = np.stack([np.bincount(unit, weights=row) for row in self.values])
        unit_draws, seed_draws = _draws(len(sizes), seeds)
        table = np.vstack([totals, sizes]).T  # (units, seeds + 1)
        sums = np.vstack([counts @ table for counts in np.array_split(unit_draws, 40)])
        means = np.take_along_axis(sums, seed_draws, axis=1).mean(1) / sums[:, -1]
        low, high = np.quantile(means, [0.025, 0.975])
        return float(low), float(high)


@lru_cache(maxsize=8)
def _draws(units: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """How often each resample takes each unit, and its seeds. Shared: drawing is the slow part."""
    rng = np.random.default_rng(0)
    counts, chosen = np.empty((RESAMPLES, units), np.uint8), np.empty((RESAMPLES, seeds), int)
    for draw in range(RESAMPLES):
        counts[draw] = np.bincount(rng.integers(units, size=units), minlength=units)
        chosen[draw] = rng.integers(seeds, size=seeds)
    return counts, chosen
