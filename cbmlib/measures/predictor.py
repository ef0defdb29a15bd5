"""Conditional entropy as a calibrated XGBoost classifier's log loss (Eq. 18 and 19)."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch.nn import functional

from cbmlib.data.base import places_in_class
from cbmlib.errors import CbmlibError


def held_out_log_loss(
    inputs: np.ndarray, labels: np.ndarray, parts: list[np.ndarray], seed: int, converge: bool
) -> np.ndarray:
    """The loss in nats on each row of the last of the three `parts`. `labels` count from 0."""
    from xgboost import XGBClassifier  # slow to import, and most runs measure no leakage

    fit, calibrate, score = parts
    # One thread: grids already fill the cores, and PyTorch brings a second OpenMP runtime.
    classifier = XGBClassifier(n_jobs=1, random_state=seed).fit(inputs[fit], labels[fit])
    log_p = torch.tensor(classifier.predict_proba(inputs)).double().clamp(min=1e-9).log()
    y = torch.tensor(labels)
    temperature = (_best_temperature if converge else _fit_temperature)(
        log_p[calibrate], y[calibrate]
    )
    return functional.cross_entropy(log_p[score] / temperature, y[score], reduction="none").numpy()


def split_rows(labels: np.ndarray, groups: np.ndarray | None, seed: int) -> list[np.ndarray]:
    """70, 15 and 15% of each class, or of the groups. The classifier meets every class."""
    rng = np.random.default_rng(seed)
    position = places_in_class(labels, rng)
    if groups is not None:
        of_groups = rng.permutation(groups.max() + 1) / (groups.max() + 1)
        of_groups[groups[position == 0]] = 0
        position = of_groups[groups]
    part = np.digitize(position, [0.7, 0.85])
    parts = [np.flatnonzero(part == index) for index in range(3)]
    if min(map(len, parts)) < 2:
        raise CbmlibError(
            f"{len(labels)} rows in {labels.max() + 1} classes leave too few to calibrate and "
            "score a classifier. Give more rows."
        )
    return parts


def _best_temperature(log_p: torch.Tensor, y: torch.Tensor) -> float:
    """The published schedule often stops far short of this. The lower bound keeps it from 0."""

    def loss(log_temperature: float) -> float:
        return functional.cross_entropy(log_p / np.exp(log_temperature), y).item()

    return float(np.exp(minimize_scalar(loss, bounds=(-1, 4), method="bounded").x))


@torch.enable_grad()
def _fit_temperature(log_p: torch.Tensor, y: torch.Tensor) -> float:
    # The short, slow schedule is Makonnen et al.'s. Run to convergence, the temperature would
    # fall to 0 on separable rows, and one scoring error would then swamp the estimate.
    temperature = torch.ones((), dtype=log_p.dtype, requires_grad=True)
    optimiser = torch.optim.LBFGS([temperature], lr=0.01, max_iter=50)

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        value = functional.cross_entropy(log_p / temperature, y)
        value.backward()
        return value

    optimiser.step(loss)
    return temperature.item()
