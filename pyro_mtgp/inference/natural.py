"""Natural gradients for Pyro's SVI."""

import math
from collections.abc import Iterable
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from ..algebra.natural import natural_step
from ..processes.sites import constraint_of
from ..processes.variational import Factor


class NaturalGradient(PyroOptim):
    """Natural-gradient steps of size `lr` on each q(u), and Adam at `adam_lr` on every other parameter.

    With Gaussian noise, all rows and a coupled q(u), one step of size 1 reaches the optimal q(u).
    Minibatches want 0.01 to 0.2. Both rates are attributes, which a schedule may set between steps.

    No step is fatal. One that would make a covariance indefinite is shortened. One that overshoots,
    or ends where the gradient is not finite, is halved by the next call.
    """

    def __init__(self, lr: float = 0.1, adam_lr: float = 0.01) -> None:
        for name, rate in (("lr", lr), ("adam_lr", adam_lr)):
            if not (isinstance(rate, int | float) and 0 <= rate < float("inf")):
                raise ValueError(f"`{name}` must be a number, zero or more, but is {rate!r}.")
        super().__init__(torch.optim.Adam, {"lr": adam_lr})
        self.lr, self.adam_lr = lr, adam_lr
        self._adam: torch.optim.Adam | None = None
        self._last: dict[Tensor, tuple[Tensor, Tensor, float]] = {}

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor], *_args: Any, **_kwargs: Any) -> None:
        pairs, others = split_parameters(params)
        gradients = [p.grad for p in others + [p for m, L, _ in pairs for p in (m, L)]]
        finite = all(math.isfinite(g.sum()) for g in gradients if g is not None)
        overshot = [(m, L) for m, L, _ in pairs if L in self._last and (not finite or self._overshot(m, L))]
        for m, L in overshot:
            change, earlier, slope = self._last[L]
            self._last[L] = (change / 2, earlier, slope / 2)
            m.sub_(change / 2)
            L.add_(earlier).div_(2)
        if finite and not overshot:
            for m, L, overlap in pairs:
                self._step_q(m, L, overlap)
            self._step_others(others)

    def _overshot(self, m: Any, L: Tensor) -> bool:
        """Whether the loss now climbs along the last step far more steeply than it fell at its start."""
        change, _, slope = self._last[L]
        return float((m.grad * change).sum()) > max(1.0, -100 * slope)

    def _step_q(self, m: Any, L: Any, overlap: int) -> None:
        change, new_L = natural_step(L, m.grad, L.grad, self.lr)
        # Blocks move at once, and each would make up the whole residual of the rows that they share.
        change = change / max(1.0, self.lr * overlap / 1.5) if overlap > 1 else change
        self._last[L] = (change, L.data, float((m.grad * change).sum()))
        m.add_(change)
        L.data = new_L

    def _step_others(self, params: list[Tensor]) -> None:
        if not params or not self.adam_lr:
            return
        if self._adam is None:
            self._adam = torch.optim.Adam(params, fused=True)
        for p in params:
            if p not in self._adam.state and self._state_waiting_to_be_consumed:
                self._adam.state[p] = self._state_waiting_to_be_consumed.pop(pyro.get_param_store().param_name(p), {})
        self._adam.param_groups[0].update(params=params, lr=self.adam_lr)
        self._adam.step()

    def get_state(self) -> dict[str, Any]:
        states = self._adam.state.items() if self._adam else ()
        return {pyro.get_param_store().param_name(p): {k: v.clone() for k, v in s.items()} for p, s in states}

    def set_state(self, state_dict: dict[str, Any]) -> None:
        self._adam = None
        super().set_state(state_dict)


def split_parameters(params: Iterable[Tensor]) -> tuple[list[tuple[Tensor, Tensor, int]], list[Tensor]]:
    """The (m, L, overlap) of each q(u), and the other parameters, among those that have a gradient."""
    store = pyro.get_param_store()
    named = {store.param_name(p) or str(id(p)): p for p in params if p.grad is not None}
    pairs = []
    for name in [name for name in named if name in store]:
        if name in named and isinstance(factor := constraint_of(name), Factor) and factor.mean in named:
            pairs.append((named.pop(factor.mean), named.pop(name), factor.overlap))
    return pairs, list(named.values())
