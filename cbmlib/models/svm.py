"""One linear SVM per concept, all fitted at once.

The objective is that of scikit-learn's LinearSVC with C = 1 and a free intercept. LinearSVC takes
the concepts one by one, and needs minutes for CUB's where this needs seconds.
"""

import torch
from torch import Tensor

MAX_STEPS = 200


def linear_svms(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Weights (k, d) and biases (k,), whose scores are -1 and 1 on the margins."""
    x, signs = x.cpu().float(), 2 * c.cpu().float().nan_to_num(0.5) - 1  # 0 if blank
    centre = x.mean(0)
    centred = (x - centre).double()
    # Solved in coordinates where the first Hessian is the identity, so that few steps suffice.
    curvature, axes = torch.linalg.eigh(torch.eye(x.shape[1]) + 2 * centred.T @ centred)
    basis = (axes * curvature.rsqrt()).float()
    whitened, bias_unit = (x - centre) @ basis, (2 * len(x)) ** -0.5
    weights = torch.zeros(x.shape[1], c.shape[1], requires_grad=True)
    bias = torch.zeros(c.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weights, bias], max_iter=MAX_STEPS, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        shortfall = (signs.abs() - signs * (whitened @ weights + bias_unit * bias)).relu()
        value = (basis @ weights).square().sum() / 2 + shortfall.square().sum()
        value.backward()
        return value

    optimiser.step(objective)
    weight = (basis @ weights.detach()).T
    return weight, bias_unit * bias.detach() - weight @ centre
