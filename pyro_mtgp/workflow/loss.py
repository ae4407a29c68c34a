"""The loss that `fit` minimises."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..algebra.tape import Stateful, holding
from ..inference.natural import NaturalGradient
from .state import seeded
from .stream import Feed
from .team import Team

PATIENCE = 12
"""Calls before a tape is recorded, which takes about as long as that many."""


def _traces(model: Callable[[], Any], guide: Callable[[], Any]) -> tuple[Any, Any]:
    guide_trace = poutine.trace(guide).get_trace()
    return poutine.trace(poutine.replay(model, guide_trace)).get_trace(), guide_trace


class Loss:
    """The negative ELBO of a model and guide that take no arguments, for the parameters now in the store.

    It is `Trace_ELBO`'s for a reparameterised guide, without reading a number from each site, so that it can be taped.
    """

    def __init__(
        self,
        model: Callable[[], Any],
        guide: Callable[[], Any],
        rows: int,
        team: Team | None = None,
        feed: Feed | None = None,
    ) -> None:
        """It is the average over a `team`. A `feed` changes the rows that `model` reads."""
        self.model, self.guide, self.rows, self.team, self.feed = model, guide, rows, team or Team(), feed
        self.history: list[tuple[int, float]] = []
        """The steps so far and the loss, now and then."""
        self.params = params = [p for _, p in pyro.get_param_store().named_parameters() if p.requires_grad]

        def value() -> list[Tensor]:
            model_trace, guide_trace = _traces(model, guide)
            return [guide_trace.log_prob_sum() - model_trace.log_prob_sum()]

        def with_gradients() -> list[Tensor]:
            for p in params:
                p.grad = None
            if (loss := value()[0]).requires_grad:
                loss.backward()
            return [loss.detach(), *(torch.zeros_like(p) if p.grad is None else p.grad for p in params)]

        self._read = params + (feed.tensors if feed else [])
        self._value = Stateful(torch.no_grad()(value), self._read, writes=False, patience=PATIENCE)
        self._gradients = Stateful(with_gradients, self._read, writes=False, patience=PATIENCE)

    def _guarded(self, evaluate: Stateful, like: list[Tensor]) -> tuple[float, list[Tensor]]:
        try:
            results = evaluate()
        except torch.linalg.LinAlgError:
            results = [torch.tensor(math.inf, dtype=torch.float64), *(torch.full_like(p, math.nan) for p in like)]
        value, *gradients = self.team.average(results)
        return number if math.isfinite(number := float(value)) else math.inf, gradients

    def on_first_batches(self, count: int = 10) -> float:
        """The loss on the same minibatches each time, which cancels most of their noise."""
        values = []
        with seeded(self.team.seed(0)):
            for i in range(count):
                if self.feed:
                    self.feed.load(i)
                values.append(self._guarded(self._value, [])[0])
        return sum(values) / count

    def fingerprint(self) -> float:
        """The loss at a repeatable point near this one. With q(u) at its prior, it would not depend on X."""
        with seeded(0):
            nearby = {p: p.detach() + 0.1 * torch.randn_like(p) for p in self.params}
        with holding(nearby):
            return self.on_first_batches(1)

    def __call__(self) -> float:
        """The loss, or infinity where the model cannot be evaluated. Its gradients are left in the parameters."""
        value, gradients = self._guarded(self._gradients, self.params)
        for p, gradient in zip(self.params, gradients, strict=True):
            p.grad = torch.empty_like(p).copy_(gradient)
        return value if math.isfinite(sum(gradient.sum() for gradient in gradients)) else math.inf

    def stepper(self, optimiser: NaturalGradient) -> Callable[[], Any]:
        """A whole step, which on a GPU is one CUDA graph. It raises `LinAlgError` where the model does."""
        params, taped, rates = self.params, None, dict[tuple[float, float], Sequence[Tensor]]()

        def update(lr: Tensor, adam_lr: Tensor) -> list[Tensor]:
            self._gradients.function()
            optimiser.step(params, lr, adam_lr)
            return []

        def step() -> None:
            nonlocal taped
            if (now := (optimiser.lr, optimiser.adam_lr)) not in rates:
                rates[now] = torch.tensor(now, dtype=torch.float32, device=params[0].device).unbind()
            if self.feed:
                self.feed.load()
            if self.team.size > 1:
                self()
                optimiser.step(params, *rates[now])
            elif taped is None or len(taped.state) != len(self._read) + len(optimiser.tensors):
                update(*rates[now])  # the optimiser makes its tensors as it first needs them
                taped = Stateful(update, self._read + optimiser.tensors, writes=True, patience=0)
            else:
                taped(*rates[now])

        return step

    def is_deterministic(self) -> bool:
        """Also raises whatever keeps the model from being evaluated at its start."""
        with torch.no_grad():
            sites = _traces(self.model, self.guide)[0].nodes.values()
        if any((f.full_size or f.size) != f.size for site in sites for f in site.get("cond_indep_stack", ())):
            return False
        return math.isclose(*(float(self._value()[0]) for _ in range(2)), rel_tol=1e-11, abs_tol=1e-9)
