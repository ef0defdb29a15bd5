"""Rows of features that are equal by chance, as rows of a few coarse grades often are.

A pattern is one of a table's different rows, and `counts` says how often each occurs. A variable is
a column of the patterns, or all the 0/1 columns of one category. It is held as an array of codes,
with a whole number from 0 for each pattern.
"""

import math
from functools import reduce

import numpy as np
import pandas as pd

FEW_VALUES = 20  # a column with no more values is coarse
FEW_STEPS = 1000  # and so is one that fills a third or more of a scale this short, as ages do
CROWDED = 0.1  # the share of the combinations around a row from which it may well recur by chance
FEW_PATTERNS = 30  # fewer different rows may all be equally frequent by chance


def recur_by_chance(patterns: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a mask of the patterns that different examples are likely to share.

    `patterns` are a table's different rows, and `counts` says how often each occurs.

    Chance that hits one combination of values twice also hits the combinations around it, which
    differ in one column. A copy of a rich row has no such company. This holds however much the
    columns depend on one another, and copying rows does not change it.
    """
    if any(_is_fine(column) for column in patterns.T):
        return np.zeros(len(patterns), bool)
    variables = _without_total(_variables(patterns))
    combinations = math.prod(int(codes.max()) + 1 for codes in variables)
    if len(patterns) < combinations and _is_copied_throughout(counts):
        return np.zeros(len(patterns), bool)
    if combinations <= counts.sum():  # the rows are then bound to recur
        return np.ones(len(patterns), bool)

    crowding = _crowding(variables)
    is_crowded = crowding >= CROWDED
    is_repeated = counts > 1
    # By chance, a pattern recurs about half as often as a combination next to it occurs.
    are_few = is_repeated.sum() <= 2 * crowding.sum()
    are_mostly_crowded = is_crowded[is_repeated].mean() > 0.5  # the others are the crowd's edge
    return is_crowded | are_few | are_mostly_crowded


def _is_fine(column: np.ndarray) -> bool:
    """Say whether a column is measured so finely that it alone tells most patterns apart.

    It must have over `FEW_VALUES` values, and more than half as many as there are patterns. Its
    scale must also have over `FEW_STEPS` steps, or over three for each value that occurs. A step is
    the smallest gap between two values.
    """
    values = pd.unique(column)
    known = values[~np.isnan(values)]
    if len(known) <= max(FEW_VALUES, len(column) / 2):
        return False
    steps = np.ptp(known) / np.diff(np.sort(known)).min()
    return bool(steps > min(FEW_STEPS, 3 * len(known)))


def _is_copied_throughout(counts: np.ndarray) -> bool:
    """Say whether most patterns occur equally often, and more than once. Chance is not so even."""
    # Entry n of the bincount is the number of patterns that occur n times.
    equally_frequent = np.bincount(counts)[2:].max()
    return len(counts) >= FEW_PATTERNS and equally_frequent > 0.6 * len(counts)


def _variables(patterns: np.ndarray) -> list[np.ndarray]:
    """Return each column that varies, as codes from 0. A category's 0/1 columns become one.

    Neighbouring columns of two values are taken for one category as long as no two of them are on
    in the same pattern. Each such column adds a code to the variable before it.
    """
    variables: list[np.ndarray] = []
    follows_indicator = False
    for column in patterns.T:
        values, codes = np.unique(column, return_inverse=True)
        if len(values) == 1:
            continue
        is_indicator = len(values) == 2
        if is_indicator and follows_indicator and not variables[-1][codes == 1].any():
            variables[-1][codes == 1] = variables[-1].max() + 1
        else:
            variables.append(codes)
        follows_indicator = is_indicator
    return variables


def _without_total(variables: list[np.ndarray]) -> list[np.ndarray]:
    """Drop the variable with the most values if the others fix it, as grades fix their total.

    With it, no two patterns could differ in one variable only, and `_crowding` counts such pairs.
    The others fix it if they alone tell all patterns apart.
    """
    if len(variables) < 3:
        return variables
    others = sorted(variables, key=np.max)[:-1]
    return others if pd.Index(_pattern_hashes(others)).is_unique else variables


def _crowding(variables: list[np.ndarray]) -> np.ndarray:
    """Return the share of the combinations one variable away from each pattern that occur too.

    A combination with a rarer value counts for less, since it is less to be expected.
    """
    whole = _pattern_hashes(variables)
    present = possible = 0.0
    for position, codes in enumerate(variables):
        rest = pd.factorize(whole - _hashed(position, codes))[0]  # the pattern of the others
        present += np.bincount(rest)[rest] - 1
        frequency = np.bincount(codes)[codes] / len(codes)
        # With m equally frequent values this is m - 1, the number of other values.
        possible += (1 - frequency) / frequency
    return np.divide(present, possible)


def _pattern_hashes(variables: list[np.ndarray]) -> np.ndarray:
    """Return a number for each pattern, which only those that agree in all the variables share.

    It is a sum of one random term for each variable, so subtracting a term leaves the number for
    the other variables. With 64 bits, a match by accident is too rare to matter.
    """
    return reduce(np.add, (_hashed(position, codes) for position, codes in enumerate(variables)))


def _hashed(position: int, codes: np.ndarray) -> np.ndarray:
    """Return a random 64-bit number in place of each code. Equal codes get the same number.

    The variable's `position` is the seed, so variables get different numbers, and a second call
    gives the same ones.
    """
    return np.random.default_rng(position).integers(2**64, size=codes.max() + 1, dtype="u8")[codes]
