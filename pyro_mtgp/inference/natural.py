"""Natural gradients for Pyro's SVI."""

import math
from collections.abc import Iterable
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

from ..algebra.natural import natural_step
from ..algebra.shortcut import PATIENCE
from ..algebra.tape import Taped
from ..processes.prior import total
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
        self.beta2 = 0.999
        self._taped: dict[torch.Size, Taped] = {}
        self._moments: dict[Tensor, dict[str, Tensor]] = {}
        self._last: dict[Tensor, dict[str, Tensor]] = {}
        """For each L: the last change of its m, the L before that, and the slope of the loss along that change."""

    @property
    def tensors(self) -> list[Tensor]:
        """All that it keeps between steps."""
        return [x for own in (self._moments | self._last).values() for x in own.values()]

    def __call__(self, params: Iterable[Tensor], *_args: Any, **_kwargs: Any) -> None:
        self.step(params, self.lr, self.adam_lr)

    @torch.no_grad()
    def step(self, params: Iterable[Tensor], lr: Any, adam_lr: Any) -> None:
        """At these rates, which may be tensors."""
        pairs, others = split_parameters(params)
        grads: Any = [p.grad for p in others + [p for m, L, _ in pairs for p in (m, L)]]
        finite = not grads or bool(total([grad.sum() for grad in grads]).abs() < math.inf)
        for m, L, _ in pairs:
            if L not in self._last:
                self._last[L] = self._started(L, change=torch.zeros_like(m), earlier=L.clone(), slope=m.new_zeros(()))
        overshot = [(m, L) for m, L, _ in pairs if not finite or self._overshot(m, L)]
        for m, L in overshot:
            change, earlier, slope = self._last[L].values()
            m.sub_(change.div_(2))
            L.add_(earlier).div_(2)
            slope.div_(2)
        if finite and not overshot:
            for m, L, overlap in pairs:
                self._step_q(m, L, overlap, lr)
            if others and self.adam_lr:
                self._step_others(others, adam_lr)

    def _overshot(self, m: Any, L: Tensor) -> bool:
        """Whether the loss now climbs along the last step far more steeply than it fell at its start."""
        change, _, slope = self._last[L].values()
        return bool((m.grad * change).sum() > (-100 * slope).clamp(min=1))

    def _step_q(self, m: Any, L: Any, overlap: int, lr: Any) -> None:
        if L.shape not in self._taped:
            self._taped[L.shape] = Taped(natural_step, PATIENCE)
        change, new_L = self._taped[L.shape](L, m.grad, L.grad, torch.as_tensor(lr, dtype=L.dtype, device=L.device))
        if overlap > 1:  # blocks move at once, and each would make up the whole residual of the rows that they share
            change = change / (m.new_full((), overlap / 1.5) * lr).clamp(min=1)
        for kept, value in zip(self._last[L].values(), (change, L.data, (m.grad * change).sum()), strict=True):
            kept.data = value
        m.add_(change)
        L.data = new_L

    def _step_others(self, params: list[Any], lr: Any) -> None:
        for p in params:
            if p not in self._moments:
                zeros, count = torch.zeros_like(p), p.new_zeros((), dtype=torch.float32)
                self._moments[p] = self._started(p, exp_avg=zeros, exp_avg_sq=zeros.clone(), step=count)
        means, squares, counts = map(list, zip(*(self._moments[p].values() for p in params), strict=True))
        # torch's optimiser class would import its compiler, which takes longer than a small fit.
        settings: Any = {"beta1": 0.9, "beta2": self.beta2, "eps": 1e-8, "weight_decay": 0.0, "lr": lr}
        grads = [p.grad for p in params]
        adam(params, grads, means, squares, [], counts, amsgrad=False, maximize=False, fused=True, **settings)

    def get_state(self) -> dict[str, Any]:
        name, kept = pyro.get_param_store().param_name, self._moments | self._last
        return {name(p): {key: x.clone() for key, x in own.items()} for p, own in kept.items()}

    def _started(self, p: Tensor, **start: Tensor) -> dict[str, Tensor]:
        saved = self._state_waiting_to_be_consumed.pop(pyro.get_param_store().param_name(p), {})
        return {key: x.copy_(saved.get(key, x)) for key, x in start.items()}

    def set_state(self, state_dict: dict[str, Any]) -> None:
        self._moments, self._last = {}, {}
        super().set_state(dict(state_dict))


def split_parameters(params: Iterable[Tensor]) -> tuple[list[tuple[Tensor, Tensor, int]], list[Tensor]]:
    """The (m, L, overlap) of each q(u), and the other parameters, among those that have a gradient."""
    store = pyro.get_param_store()
    named = {store.param_name(p) or str(id(p)): p for p in params if p.grad is not None}
    pairs = []
    for name in [name for name in named if name in store]:
        if name in named and isinstance(factor := constraint_of(name), Factor) and factor.mean in named:
            pairs.append((named.pop(factor.mean), named.pop(name), factor.overlap))
    return pairs, list(named.values())
