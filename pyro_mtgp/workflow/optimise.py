"""Maximising an ELBO without tuning: by L-BFGS where it is deterministic, and by decaying steps where not."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..inference.natural import NaturalGradient, split_parameters
from .loss import Loss
from .settling import Settler
from .state import seeded

Report = Callable[[int, float], None]
"""Hears how many more steps were taken, and the loss."""


class _LBFGS(torch.optim.LBFGS):
    # torch's own wrapper imports its compiler, which takes longer than a small fit.
    add_param_group = inspect.unwrap(torch.optim.LBFGS.add_param_group)


def copy_of(params: Sequence[Tensor]) -> list[Tensor]:
    return [p.detach().clone() for p in params]


@torch.no_grad()
def assign(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for p, value in zip(params, values, strict=True):
        p.copy_(value)


def quasi_newton(loss: Loss, steps: int, report: Report, tolerance: float) -> tuple[float, bool]:
    """L-BFGS, until ten steps gain less than `tolerance` a row. Returns the least loss and whether that happened."""
    best, best_params = loss(), copy_of(loss.params)
    pairs, others = split_parameters(loss.params)
    enough, last = tolerance * max(loss.rows, 100), None
    # At the optimal q(u), the gradient in θ is that of the collapsed objective. While θ moves fast, near will do.
    settle, slack = Settler(loss, pairs, others), 3 * enough

    def closure() -> float:
        nonlocal best, best_params, last
        # Each call of `step` starts by evaluating the point at which the last one ended.
        if last is not None and all(map(torch.equal, others, last)):
            return best
        value, last = settle(slack), None
        if value <= best:
            best, best_params, last = value, copy_of(loss.params), copy_of(others)
        elif pairs:  # the next trial lies nearer the best point than this one
            now = copy_of(others)
            assign(loss.params, best_params)
            assign(others, now)
        if math.isinf(value):  # a high, flat wall makes the line search step back
            for p in others:
                p.grad = torch.zeros_like(p)
            return best + 10 * (abs(best) + loss.rows)
        return value

    if not others or math.isinf(best):
        return settle(1e-6 * enough), not math.isinf(best)
    optimiser: Any = _LBFGS(others, max_iter=10, max_eval=40, history_size=50, line_search_fn="strong_wolfe")
    converged = False
    for _ in range(0, steps, 10):
        before = best
        optimiser.step(closure)
        report(10, best)
        slack = max(enough / 100, min(slack, (before - best) / 300))
        if converged := before - best < enough:
            break
    assign(loss.params, best_params)
    return best, converged


def stochastic(loss: Loss, steps: int, report: Report) -> tuple[float, bool]:
    """Natural gradients on q(u) and Adam on the rest. Both steps halve at each plateau, until that gains nothing.

    Progress is judged on the same few minibatches each time, which cancels most of their noise.
    """
    optimiser, window = NaturalGradient(0.2, adam_lr=0.1), 100

    def progress() -> float:
        with seeded(0):
            return sum(loss.value() for _ in range(10)) / 10

    best, best_params, halvings, step = progress(), copy_of(loss.params), 0, loss.stepper(optimiser)
    for done in range(0, steps, window):
        with suppress(torch.linalg.LinAlgError):
            for _ in range(min(window, steps - done)):
                step()
        value = progress()
        report(window, value)
        gain = (best - value) / loss.rows
        if gain > 0:
            best, best_params = value, copy_of(loss.params)
        elif gain < -0.1:  # the steps were too long for this model
            assign(loss.params, best_params)
        if gain < 2e-4:
            halvings, optimiser.lr, optimiser.adam_lr = halvings + 1, optimiser.lr / 2, optimiser.adam_lr / 2
            if halvings == 6:
                return value, True
    return value, False
