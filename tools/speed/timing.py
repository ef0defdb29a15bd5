"""Timing several functions in turn, and one row of the benchmark's table."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Row = dict[str, Any]


def in_turn(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    each: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, np.ndarray]:
    """Return each call's seconds in each round. Taking turns spreads any drift over all calls."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if each > 1:
                call()  # the other side has just pushed this one's weights out of the cache
            start = clock()
            for _ in range(each):
                call()
            seconds[name].append((clock() - start) / each)
    return {name: np.array(by_round) for name, by_round in seconds.items()}


def compared(
    case: str,
    ours: np.ndarray,
    reference: np.ndarray,
    unit: str,
    target: float | None,
    note: str = "",
) -> Row:
    """Return a row with the rounds' medians, their ratio and its 95% bootstrap interval.

    `target` is the lowest good ratio.
    """
    draws = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    ratios = np.median(reference[draws], 1) / np.median(ours[draws], 1)
    low, high = np.quantile(ratios, [0.025, 0.975]) if len(ours) > 2 else (None, None)
    ratio = np.median(reference) / np.median(ours)
    factor = 1000 if unit == "ms" else 1
    return {
        "case": case,
        "ours": factor * np.median(ours),
        "reference": factor * np.median(reference),
        "ratio": ratio,
        "low": low,
        "high": high,
        "unit": unit,
        "target": target,
        "met": None if target is None else bool(ratio >= target),
        "rounds": len(ours),
        "note": note,
    }
