"""Fits a linear model with a ridge penalty to any convex loss, and chooses that penalty."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

SummedLoss = Callable[[Tensor, Tensor], Tensor]  # from the outputs and the truth of some cases

# In units of the features' total variance, from the strongest. Each fit starts from the one before.
_PENALTIES = 10 ** np.arange(2, -3.5, -0.5)
_WORSE_IN_A_ROW = 2  # after so many, weaker penalties are not tried
_BIAS_PENALTY = 0.01  # keeps the bias finite if a class has no case
_CURVATURE = 0.25  # of a typical loss; it only scales the optimizer's steps
_FOLDS = 5
_CASES_TO_CHOOSE = 4000


def fit_ridge(
    features: np.ndarray, truth: np.ndarray, patients: Sequence[str], loss: SummedLoss, outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """The weights (features, outputs) and the bias, for features that are about centred.

    The penalty is the one with the lowest loss in a cross-validation by patient of these cases.
    """
    # Along the principal axes, a scale for each weight makes the optimizer converge in few steps.
    variances, axes = np.linalg.eigh(features.T @ features / len(features))
    variances, axes = variances[-len(features) :].clip(0), axes[:, -len(features) :]
    rotated, total = features @ axes, variances.sum() or 1

    def solve(cases: np.ndarray | slice, penalty: float, start: np.ndarray) -> np.ndarray:
        return _minimize(rotated[cases], truth[cases], loss, variances, total * penalty, start)

    def held_out_loss(cases: np.ndarray, weights: np.ndarray) -> float:
        predicted = rotated[cases] @ weights[:-1] + weights[-1]
        return float(loss(torch.from_numpy(predicted), torch.from_numpy(truth[cases])))

    zero, splits = np.zeros((len(variances) + 1, outputs)), _splits(patients)
    weights, losses = [zero] * len(splits), list[float]()
    for penalty in _PENALTIES if splits else ():
        weights = [solve(train, penalty, w) for (train, _), w in zip(splits, weights, strict=True)]
        losses.append(sum(map(held_out_loss, (test for _, test in splits), weights)))
        if len(losses) > np.argmin(losses) + _WORSE_IN_A_ROW:
            break
    best = solve(slice(None), _PENALTIES[np.argmin(losses)] if losses else 1, zero)
    return axes @ best[:-1], best[-1]


def _splits(patients: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The numbers of each fold's training and held-out cases. One patient gives no fold."""
    generator, (names, numbers) = np.random.default_rng(0), np.unique(patients, return_inverse=True)
    cases = generator.permutation(len(numbers))[:_CASES_TO_CHOOSE]
    folds = generator.permutation(len(names))[numbers[cases]] % _FOLDS
    splits = [(cases[folds != fold], cases[folds == fold]) for fold in np.unique(folds)]
    return splits if splits[1:] else []


def _minimize(
    features: np.ndarray,
    truth: np.ndarray,
    loss: SummedLoss,
    variances: np.ndarray,
    penalty: float,
    start: np.ndarray,
) -> np.ndarray:
    """The weights with the lowest penalised loss. The last row is the bias."""
    from scipy.optimize import minimize

    penalties = np.append(np.full(len(variances), penalty), _BIAS_PENALTY)[:, None]
    scales = (_CURVATURE * len(features) * np.append(variances, 1)[:, None] + penalties) ** -0.5
    wanted = torch.from_numpy(truth)

    @torch.enable_grad()
    def value_and_gradient(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled.reshape(start.shape) * scales
        predicted = torch.from_numpy(features @ weights[:-1] + weights[-1]).requires_grad_()
        value = loss(predicted, wanted)
        slopes = torch.autograd.grad(value, predicted)[0].numpy()
        gradient = np.vstack([features.T @ slopes, slopes.sum(0)]) + penalties * weights
        return value.item() + (penalties * weights**2).sum() / 2, (gradient * scales).ravel()

    first, options = (start / scales).ravel(), {"maxiter": 200, "gtol": 1e-3}
    result = minimize(value_and_gradient, first, jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(start.shape) * scales
