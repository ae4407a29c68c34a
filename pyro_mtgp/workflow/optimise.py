"""Maximising an ELBO without tuning: by L-BFGS where it is deterministic, and by decaying steps where not."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..inference.natural import NaturalGradient, split_parameters
from .settling import Settler
from .state import seeded

Report = Callable[[int, float], None]
"""Hears how many more steps were taken, and the loss."""


class Loss:
    """The negative ELBO of a model and guide that take no arguments, for the parameters now in the store."""

    def __init__(self, model: Callable[[], Any], guide: Callable[[], Any], rows: int) -> None:
        self.model, self.guide, self.rows, self.elbo = model, guide, rows, pyro.infer.Trace_ELBO()
        self.params = [p for _, p in pyro.get_param_store().named_parameters() if p.requires_grad]

    def value(self) -> float:
        """The loss, or infinity where the model cannot be evaluated."""
        with torch.no_grad():
            return self._guarded(self.elbo.loss)

    def __call__(self) -> float:
        """The same, with the gradients left in the parameters."""
        for p in self.params:
            p.grad = None
        value = self._guarded(self.elbo.loss_and_grads)
        return value if all(math.isfinite(p.grad.sum()) for p in self.params if p.grad is not None) else math.inf

    def _guarded(self, evaluate: Any) -> float:
        try:
            value = evaluate(self.model, self.guide)
        except torch.linalg.LinAlgError:
            return math.inf
        return value if math.isfinite(value) else math.inf

    def is_deterministic(self) -> bool:
        """Also raises whatever keeps the model from being evaluated at its start."""
        with torch.no_grad():
            guide_trace = poutine.trace(self.guide).get_trace()
            frames = (
                f
                for site in poutine.trace(poutine.replay(self.model, guide_trace)).get_trace().nodes.values()
                for f in site.get("cond_indep_stack", ())
            )
            if any((f.full_size or f.size) != f.size for f in frames):
                return False
            return math.isclose(
                *(self.elbo.loss(self.model, self.guide) for _ in range(2)), rel_tol=1e-11, abs_tol=1e-9
            )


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

    best, best_params, halvings = progress(), copy_of(loss.params), 0
    for done in range(0, steps, window):
        for _ in range(min(window, steps - done)):
            if math.isinf(loss()) and all(p.grad is None for p in loss.params):
                break
            optimiser(loss.params)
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
