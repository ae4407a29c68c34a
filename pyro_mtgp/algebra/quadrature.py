"""Deterministic integrals of any function against one-dimensional Gaussians.

Each function takes its nodes along a new first dimension, a few at a time so that memory stays bounded.
Nodes are placed without gradients, so the gradient of a result is the same rule applied to the derivative.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .memory import block

LOG_2PI = math.log(2 * math.pi)
NODES = 32
Rule = Iterable[tuple[Tensor, Tensor]]
"""Batches of nodes for N(0, 1), and their weights up to a constant."""


@cache
def _hermite(count: int) -> np.ndarray:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return np.stack([nodes, weights / weights.sum()])


def gauss_hermite(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights, each (count,), for expectations under N(0, 1)."""
    nodes, weights = torch.from_numpy(_hermite(count)).to(like.device)
    return nodes, weights


def batches(values: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """`values`, (K,), as a new first dimension of `like`, in pieces that stay in cache."""
    return values.to(like).view(-1, *[1] * like.dim()).split(max(1, block(like, 2**18) // max(1, int(like.numel()))))


def _grid(start: float, end: float, count: int) -> Tensor:
    return torch.linspace(start, end, count, dtype=torch.float64)


def hermite_rule(count: int, like: Tensor) -> Rule:
    return zip(*(batches(part, like) for part in gauss_hermite(count, like)), strict=True)


def knee_rule(knee: Tensor, width: Tensor, reach: float = 8.5) -> Iterator[tuple[Tensor, Tensor]]:
    """For a function that bends within `width` of `knee`, both in standard deviations from the mean.

    It is the trapezoid rule on a grid whose spacing grows with the distance from the knee. So it
    resolves the bend and the Gaussian at once, with nodes as many as the logarithm of their ratio.
    """
    knee, width = torch.broadcast_tensors(knee.detach().clamp(-30, 30), width.detach().clamp(1e-8, 30))
    low, high = ((-reach - knee) / width).asinh(), ((reach - knee) / width).asinh()
    needed = (high - low).nan_to_num().max() / 0.12
    # A CUDA graph needs one count for all calls.
    steady = not knee.is_cpu and needed <= 160
    count = 160 if steady else max(NODES, math.ceil(float(needed)))
    for share in batches(_grid(0, 1, count), knee):
        growth = torch.lerp(low, high, share).exp()
        x = torch.addcmul(knee, width / 2, growth - 1 / growth)
        yield x, (growth + 1 / growth) * (-0.5 * x.square()).exp()


def average(fn: Callable[[Tensor], Tensor], rule: Rule) -> Tensor:
    """E[fn(x)] for x ~ N(0, 1). `fn` may add dimensions on the right."""
    total: Any = 0.0
    mass: Any = 0.0
    for x, weights in rule:
        values = fn(x)
        weights = weights[(..., *[None] * (values.dim() - weights.dim()))]
        total, mass = total + (weights * values).sum(0), mass + weights.sum(0)
    return total / mass


def expectation(fn: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor, count: int | None = None) -> Tensor:
    """E[fn(f)] for f ~ N(mean, variance), by `count` Gauss-Hermite nodes.

    By default it checks that those have resolved `fn`. If not, it finds the sharpest bend and places nodes there.
    """
    stddev = variance.sqrt()

    def at(x: Tensor) -> Tensor:
        return fn(torch.addcmul(mean, stddev, x)).double()

    if count is not None:
        return average(at, hermite_rule(count, mean))
    values = torch.cat([at(x) for x, _ in hermite_rule(NODES, mean)])
    if _resolved(values.detach()):
        return torch.tensordot(gauss_hermite(NODES, mean)[1], values, 1)
    with torch.no_grad():
        like = values.new_zeros(values.shape[1 : 1 + mean.dim()])
        knee, width = _sharpest_bend(at, like)
    return average(at, knee_rule(knee, width, reach=10))


@cache
def _last_coefficients() -> np.ndarray:
    """The map from values at the nodes to the last four coefficients of their orthonormal Hermite series."""
    nodes, weights = _hermite(NODES)
    basis = np.polynomial.hermite_e.hermevander(nodes, NODES - 1)[:, -4:]
    return (weights[:, None] * basis / np.sqrt(weights @ basis**2)).T


def _resolved(values: Tensor) -> bool:
    """The rule is exact to twice the degree of the series, so its error is about the square of these terms."""
    last = torch.tensordot(torch.from_numpy(_last_coefficients()).to(values), values, 1)
    return not bool((last.abs() > 1e-5 + 1e-9 * values[NODES // 2].abs()).any())


def _sharpest_bend(fn: Callable[[Tensor], Tensor], like: Tensor, log: bool = False) -> tuple[Tensor, Tensor]:
    """Zooms in on the largest fourth difference, weighted by the Gaussian, and by exp(fn) if that is a `log`."""
    knee, spacing = torch.zeros_like(like), 4.8
    for _ in range(4):
        spacing /= 6
        points = [knee + spacing * steps for steps in batches(_grid(-12, 12, 25), like)]
        x, values = torch.cat(points)[2:-2], torch.cat([fn(x) for x in points])
        bend = values.diff(4, 0).abs().reshape(*x.shape, -1).sum(-1)
        score = (bend.log() - 0.5 * x.square() + (values[2:-2] if log else 0)).nan_to_num(-math.inf)
        knee = x.gather(0, score.argmax(0, keepdim=True))[0]
    return knee, spacing * (knee.square() / 8).exp()  # a bend far out has little weight, and needs few nodes


def log_expectation(
    log_fn: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor, *, concave: bool = True
) -> Tensor:
    """log E[exp log_fn(f)] for f ~ N(mean, variance), where the integrand may be narrow or far out.

    Unless `log_fn` is `concave`, the integrand may have a second peak, which it looks for.
    """
    stddev = variance.sqrt()

    def at(x: Tensor) -> Tensor:
        return log_fn(torch.addcmul(mean, stddev, x))

    with torch.no_grad():
        knee = None if concave else _sharpest_bend(at, mean, log=True)[0]
    return log_integral(lambda x: at(x) - 0.5 * (x.square() + LOG_2PI), mean, knee)


def log_integral(log_fn: Callable[[Tensor], Tensor], like: Tensor, knee: Tensor | None = None) -> Tensor:
    """log ∫ exp log_fn(x) dx, for integrands of the shape of `like` that peak within 10,000 of zero.

    It cuts the line at the peak, at any `knee`, and on each side where the integrand dies away. The tanh-sinh
    rule then crowds nodes at the ends of each piece, which is where a spike or a cliff lies.
    """

    def integrand(x: Tensor) -> Tensor:
        return log_fn(x).nan_to_num(-math.inf, -math.inf, -math.inf)

    def edge(sign: int) -> Tensor:
        return peak + sign * _fall(lambda gap: integrand(peak + sign * gap) > top - 18, like)

    with torch.no_grad():
        peak, top = _peak(integrand, like)
        cuts = torch.stack([edge(-1), peak, edge(1), *([] if knee is None else [knee])]).sort(0).values
    t = _grid(-2.4, 2.4, 65)
    shares = (math.pi * t.sinh()).sigmoid()
    log_weights = ((t[1] - t[0]) * math.pi * t.cosh() * shares * (1 - shares)).log()
    total = torch.full_like(like, -math.inf)
    for start, length in zip(cuts, cuts.diff(dim=0), strict=False):
        for share, log_weight in zip(batches(shares, like), batches(log_weights, like), strict=True):
            part = (integrand(torch.addcmul(start, length, share)) + log_weight).logsumexp(0)
            total = total.logaddexp(part + length.log())
    return total


def _peak(fn: Callable[[Tensor], Tensor], like: Tensor) -> tuple[Tensor, Tensor]:
    """Where `fn` is largest, and its value there."""
    best, top = torch.zeros_like(like), torch.full_like(like, -math.inf)
    near = torch.tensor([-3.0, -2, -1, 1, 2, 3], dtype=torch.float64)
    for steps in (_grid(-10, 10, 41), *(near * 0.5 / 4**zoom for zoom in range(1, 11))):
        centre = best
        for step in batches(steps, like):
            value, index = fn((t := centre + step).sinh()).max(0, keepdim=True)
            best, top = t.gather(0, index)[0].where(value[0] > top, best), top.maximum(value[0])
    return best.sinh(), top


def _fall(alive: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """A distance just past the last one that is `alive`, between e⁻¹⁸ and e⁶."""
    low, step = torch.full_like(like, -18.0), 24.0
    for _ in range(4):
        step /= 8
        low = low + step * sum(alive((low + step * i).exp()).sum(0).to(low) for i in batches(_grid(1, 7, 7), like))
    return (low + step).exp()
