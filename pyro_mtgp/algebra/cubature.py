"""Deterministic integrals against Gaussians in several dimensions, with a mean and a root for each row."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .linalg import OVERFLOW, add_diagonal, not_positive_definite
from .memory import block
from .quadrature import batches


@cache
def _rule(dims: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """About `count` symmetric points for N(0, I), and their weights. The first three moments are exact."""
    radius = 7.0 if dims <= 2 else 6.0
    spacing = radius * (math.pi ** (dims / 2) / math.gamma(dims / 2 + 1) / count) ** (1 / dims)
    if spacing <= 1:  # the trapezoid rule, turned so that no kink along an axis lines up with it
        axis = spacing * np.arange(-(steps := int(radius / spacing)), steps + 1)
        x = np.stack(np.meshgrid(*[axis] * dims), -1).reshape(-1, dims)
        x = (
            x[np.linalg.norm(x, axis=1) <= radius]
            @ np.linalg.qr(np.sin(np.arange(1, dims**2 + 1) ** 2).reshape(dims, dims))[0]
        )
        weights = np.exp(-0.5 * (x**2).sum(1))
    else:  # Sobol points, spread a little wider than the Gaussian so that its tails count
        with torch.device("cpu"):
            uniform = torch.quasirandom.SobolEngine(dims, True, seed=0).draw(-(-count // 2), dtype=torch.float64)
        wider = 1 + 0.5 / dims
        x = wider * torch.special.ndtri(torch.cat([uniform, 1 - uniform])).numpy()
        weights = np.exp(-0.5 * (1 - wider**-2) * (x**2).sum(1))
    weights /= weights.sum()
    variances, directions = np.linalg.eigh(x.T @ (weights[:, None] * x))
    return x @ (directions / np.sqrt(variances)) @ directions.T, weights


def gaussian_points(dims: int, count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Points, (K, dims), and weights, (K,), for expectations under N(0, I)."""
    points, weights = (torch.from_numpy(part).to(like.device) for part in _rule(dims, max(count, 4 * dims)))
    return points, weights


def root_of(covariance: Tensor) -> Tensor:
    """The lower Cholesky factor of each (C, C) matrix, with a little jitter since it may be singular."""
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    jitter = 1e-9 * variances + 1e-13 * variances.sum(-1, keepdim=True) + 1e-100
    root, failures = torch.linalg.cholesky_ex(add_diagonal(covariance, jitter))
    if failures.any():
        cause = "Raise the GP's `jitter`." if covariance.isfinite().all() else OVERFLOW
        raise not_positive_definite("the covariance of one row's latent values", cause)
    return root


def spread_points(mean: Tensor, root: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of points for N(mean, root rootᵀ), (k, ..., C), with their weights, (k,)."""
    points, weights = gaussian_points(mean.shape[-1], count, mean)
    for part in batches(weights, mean):
        x, points = points[: len(part)], points[len(part) :]
        yield (mean[..., None] + root @ x.T).movedim(-1, 0), part.flatten()


def _softmax_blocks(mean: Tensor, root: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For blocks of rows, f less its largest element at each point, (n, C, K), and that element, (n, K)."""
    points, _ = gaussian_points(root.shape[-1], count, mean)
    size = max(1, block(mean, 2**17) // (len(points) * mean.shape[-1]))
    for m, R in zip(mean.flatten(0, -2).split(size), root.flatten(0, -3).split(size), strict=True):
        f = torch.addmm(m.reshape(-1, 1), R.flatten(0, 1), points.T).view(*m.shape, -1)
        top = f.detach().amax(1)
        yield f.sub_(top[:, None]), top


class _ExpectedLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, root: Tensor, count: int) -> Tensor:
        points, weights = gaussian_points(root.shape[-1], count, mean)
        moments, values, slopes = weights[:, None] * torch.nn.functional.pad(points, (1, 0), value=1.0), [], []
        for f, top in _softmax_blocks(mean, root, count):
            odds = f.mul_(1 / math.log(2)).clamp_(min=-200.0).exp2_()
            total = odds.sum(1)
            slopes.append(odds.mul_(total.reciprocal()[:, None]) @ moments)
            values.append(total.log_().add_(top) @ weights)
        ctx.save_for_backward(torch.cat(slopes).view(*mean.shape, -1))
        return torch.cat(values).view(mean.shape[:-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        slopes = grad[..., None, None] * ctx.saved_tensors[0]
        return slopes[..., 0], slopes[..., 1:], None


def expected_log_sum_exp(mean: Tensor, root: Tensor, count: int) -> Tensor:
    """E[log Σ exp f] for f = mean + root ε, with shapes (..., C) and (..., C, dims)."""
    return _ExpectedLogSumExp.apply(mean, root, count)


def expected_softmax(mean: Tensor, root: Tensor, count: int) -> Tensor:
    """E[softmax(f)], (..., C), for the same f."""
    _, weights = gaussian_points(root.shape[-1], count, mean)
    odds = (f.clamp(min=-600.0).exp() for f, _ in _softmax_blocks(mean, root, count))
    return torch.cat([(x / x.sum(1, keepdim=True)) @ weights for x in odds]).view(mean.shape)


def orthant(mean: Tensor, root: Tensor, count: int) -> Tensor:
    """P(mean + root ε > 0 in every element), for lower-triangular `root`, by Genz's separation of variables.

    Each element is drawn given that it is positive, which leaves a smooth integrand in one dimension fewer.
    """
    # In units of -√2, twice the normal cdf is erfc, whose inverse torch finds several times sooner than ndtri.
    n, scales = mean.shape[-1], root.diagonal(dim1=-2, dim2=-1)
    mean, root = mean / scales * -math.sqrt(0.5), root / scales[..., None]
    if n == 1:
        return mean[..., 0].erfc() / 2
    points, weights = gaussian_points(n - 1, count, mean)
    uniform, size, found = torch.special.ndtr(points).T, max(1, block(mean, 2**16) // len(points)), []
    for m, R in zip(mean.flatten(0, -2).split(size), root.flatten(0, -3).split(size), strict=True):
        margins, drawn = m[..., None].unbind(1), []
        product = chance = margins[0].erfc()
        for margin, loadings, u in zip(margins[1:], R[..., None].unbind(1)[1:], uniform, strict=True):
            drawn.append(torch.addcmul(u.new_ones(()), u, chance, value=-1).clamp(-1 + 1e-15, 1 - 1e-15).erfinv())
            for loading, x in zip(loadings.unbind(1), drawn, strict=False):
                margin = torch.addcmul(margin, loading, x, value=-1)
            product = product * (chance := margin.clamp(-8, 8).erfc())  # further out, the gradient underflows slowly
        found.append(product @ weights)
    return torch.cat(found).view(mean.shape[:-1]) / 2**n
