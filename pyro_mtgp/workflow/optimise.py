"""Maximising an ELBO without tuning: by L-BFGS where it is deterministic, and by decaying steps where not."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..inference.natural import NaturalGradient, split_parameters
from .checkpoint import Checkpoint
from .loss import Loss
from .settling import Settler
from .state import seeded

HALVINGS = 6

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


def quasi_newton(
    loss: Loss, steps: int, report: Report, tolerance: float, checkpoint: Checkpoint | None = None
) -> tuple[float, bool]:
    """L-BFGS, until ten steps gain less than `tolerance` a row. Returns the least loss and whether that happened."""
    best, best_params = loss(), copy_of(loss.params)
    loss.history = [(0, best)]
    pairs, others = split_parameters(loss.params)
    enough, last = tolerance * max(loss.rows, 100), None
    # At the optimal q(u), the gradient in θ is that of the collapsed objective. While θ moves fast, near will do.
    settle, slack = Settler(loss, pairs, others), 3 * enough

    def closure() -> float:
        nonlocal best, best_params, last
        # Each call of `step` starts by evaluating the point at which the last one ended.
        if last is not None and all(map(torch.equal, others, last, strict=True)):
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
    converged, done, checkpoint = False, 0, checkpoint or Checkpoint()

    def state() -> list[Any]:
        memory = optimiser.state[others[0]], list(settle.history), [p.grad for p in others]
        return [best, best_params, last, slack, converged, done, loss.history, loss.params, *memory]

    if saved := checkpoint.resume(loss):
        best, best_params, last, slack, converged, done, loss.history, params, *memory = saved
        optimiser.state[others[0]], history, grads = memory
        assign(loss.params, params)
        settle.history.extend(history)
        for p, grad in zip(others, grads, strict=True):
            p.grad = grad
    try:
        while done < steps and not converged:
            before = best
            optimiser.step(closure)
            slack = max(enough / 100, min(slack, (before - best) / 300))
            converged, done = before - best < enough, done + 10
            loss.history.append((done, best))
            checkpoint.save(state)
            report(10, best)
    finally:  # after Ctrl-C too
        assign(loss.params, best_params)
    return best, converged


def _meet_the_data(loss: Loss, seed: int) -> None:
    """A few steps on q(u) alone. At its prior, the gradient in θ would shrink the kernel and swamp Adam's moments."""
    optimiser = NaturalGradient(0.3, adam_lr=0.0)
    with seeded(loss.team.seed(seed)):
        for _ in range(10):
            if loss.feed:
                loss.feed.load()
            loss()
            optimiser(loss.params)


def stochastic(loss: Loss, steps: int, report: Report, checkpoint: Checkpoint, warm: bool) -> tuple[float, bool]:
    """Natural gradients on q(u) and Adam on the rest. Both steps halve at each plateau, until that gains nothing."""
    optimiser, window, seed = NaturalGradient(), 100, int(torch.randint(1, 2**40, (), device="cpu"))
    optimiser.beta2 = 0.95  # the first gradients are far larger than later ones, and would hold Adam back
    value = best = loss.on_first_batches()
    best_params, halvings, done, step = copy_of(loss.params), 2 * warm, 0, loss.stepper(optimiser)
    loss.history, failed = [(0, value)], False

    def state() -> list[Any]:
        return [value, best, best_params, halvings, done, loss.history, loss.params, optimiser.get_state()]

    if saved := checkpoint.resume(loss):
        value, best, best_params, halvings, done, loss.history, params, moments = saved
        assign(loss.params, params)
        optimiser.set_state(moments)
    elif steps:
        _meet_the_data(loss, seed - 1)
    while done < steps and halvings < HALVINGS:
        optimiser.lr, optimiser.adam_lr, count = 0.5 / 2**halvings, 0.1 / 2**halvings, min(window, steps - done)
        if loss.feed:
            loss.feed.discard()
        with seeded(loss.team.seed(seed + done)), suppress(torch.linalg.LinAlgError):
            failed = True
            for _ in range(count):
                step()
            failed = False
        value, done = loss.on_first_batches(), done + count
        gain = (best - value) / loss.rows
        if gain > 0:
            best, best_params = value, copy_of(loss.params)
        elif gain < -0.1:  # the steps were too long for this model
            assign(loss.params, best_params)
            value = best
            optimiser.set_state({})  # what it remembers is of steps that were undone
            step = loss.stepper(optimiser)
        halvings += gain < 2e-4
        loss.history.append((done, value))
        checkpoint.save(state)
        report(count, value)
    return value, halvings == HALVINGS and not failed
