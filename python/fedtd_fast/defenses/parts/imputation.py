"""Iterative regression imputation: scikit-learn's `IterativeImputer`, fitting many columns in one batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import memory

# The Gamma priors, tolerance and iteration limit of scikit-learn's BayesianRidge.
PRIOR, TOLERANCE, MOST_ITERATIONS = 1e-6, 1e-3, 300


def impute(values: Tensor, known: Tensor, generator: torch.Generator, predictors: int = 5, sweeps: int = 10) -> Tensor:
    """Fills in `values` (rows x groups x columns) where `known` (rows x groups) is false. No group is wholly unknown.

    Gaps start at their column's median. Each sweep then goes through the groups, and regresses every column of one on
    `predictors` other columns, drawn once with chances in proportion to their correlation with it.
    """
    gappy = (~known).any(0).nonzero().flatten().tolist()
    filled = values.clone(memory_format=torch.contiguous_format)
    for group in gappy:
        filled[~known[:, group], group] = values[known[:, group], group].quantile(0.5, dim=0)
    flat, width = filled.flatten(1), values.shape[2]
    if not gappy or flat.shape[1] == 1:
        return filled
    units = functional.normalize(flat - flat.mean(0), dim=0)
    chosen = {group: _draw_predictors(units, group * width, width, predictors, generator) for group in gappy}
    for _ in range(sweeps):
        for group, columns in chosen.items():
            inputs, seen = flat.T[columns].mT, known[:, group]
            filled[~seen, group] = bayesian_ridge(inputs[:, seen], filled[seen, group].T, inputs[:, ~seen]).T
    return filled


def bayesian_ridge(inputs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
    """B regressions of `targets` (B x n) on `inputs` (B x n x d), with the penalty that maximises the evidence.

    Returns their predictions at `queries` (B x q x d).
    """
    centre, level = inputs.mean(1, keepdim=True), targets.mean(1, keepdim=True)
    centred, targets = inputs - centre, targets - level
    spectrum, axes = torch.linalg.eigh(centred.mT @ centred)
    spectrum, along = spectrum.clamp(min=0), (targets[:, None] @ centred @ axes)[:, 0]
    total = targets.square().sum(1, keepdim=True)
    penalty = torch.from_numpy(_penalties(spectrum.numpy(), axes.numpy(), along.numpy(), total.numpy(), len(targets.T)))
    return level + ((queries - centre) @ axes @ (along / (spectrum + penalty))[..., None])[..., 0]


@np.errstate(all="ignore")
def _penalties(spectrum: np.ndarray, axes: np.ndarray, along: np.ndarray, total: np.ndarray, count: int) -> np.ndarray:
    """In NumPy, since these thousands of steps on small arrays cost little more than their calls."""
    penalty, before = total / count + np.finfo(total.dtype).eps, np.full_like(along, np.inf)
    settled = np.zeros_like(total, dtype=bool)
    for _ in range(MOST_ITERATIONS):
        damped = spectrum + penalty
        slopes, freedom = along / damped, (spectrum / damped).sum(1, keepdims=True)
        error = np.maximum(total - (slopes * (2 * along - spectrum * slopes)).sum(1, keepdims=True), 0)
        weight_precision = (freedom + 2 * PRIOR) / ((slopes * slopes).sum(1, keepdims=True) + 2 * PRIOR)
        noise_precision = (np.maximum(count - freedom, 0) + 2 * PRIOR) / (error + 2 * PRIOR)
        penalty = np.where(settled, penalty, weight_precision / noise_precision)
        settled |= np.abs(axes @ (slopes - before)[..., None]).sum(1) < TOLERANCE
        if settled.all():
            break
        before = slopes
    return penalty


def _draw_predictors(units: Tensor, start: int, width: int, count: int, generator: torch.Generator) -> Tensor:
    drawn = []
    for block in memory.blocks(width, 24 * units.shape[1]):
        chances = (units[:, start + block.start : start + block.stop].T @ units).abs().clamp(min=1e-6)
        chances.diagonal(start + block.start).zero_()
        drawn.append(chances.multinomial(min(count, units.shape[1] - 1), generator=generator))
    return torch.cat(drawn)
