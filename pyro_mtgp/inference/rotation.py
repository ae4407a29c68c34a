"""Sampling W without the rotations that leave B = WWᵀ as it is.

Those make the posterior a thin ring, around which a sampler takes many short steps. With U and V from a
fit's singular vectors, any W is U L Vᵀ Q for one rotation Q and one lower-triangular L. So the sampler moves L
alone, with the Jacobian Π_r L_rr^(R - r) of Bartlett's decomposition, and all that W identifies is unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..processes.variational import StandardNormal


class _Triangle:
    """Between W, (..., T, R), and the elements of L as a vector, with the logs of all but the last of its diagonal."""

    def __init__(self, fitted: Tensor, nearby: Tensor) -> None:
        self.unit = fitted.norm(dim=1, keepdim=True).maximum(nearby.norm(dim=1, keepdim=True) / 10)  # of each task
        self.U, self.sizes, self.Vh = torch.linalg.svd(fitted / self.unit)
        self.rows, self.columns = torch.tril_indices(*fitted.shape, device=fitted.device)
        powers = (fitted.shape[1] - self.columns) * (self.rows == self.columns)
        self.logged, self.powers = powers > 1, powers.where(powers > 1, 0).to(fitted)

    def vector(self, W: Tensor) -> Tensor:
        x = (self.U.T @ (W / self.unit) @ self.Vh.T)[..., self.rows, self.columns]
        return x.log().where(self.logged, x)

    def matrix(self, x: Tensor) -> Tensor:
        L = x.new_zeros(*x.shape[:-1], len(self.U), len(self.Vh))
        L[..., self.rows, self.columns] = (x * self.logged).exp().where(self.logged, x)
        return self.unit * (self.U @ L @ self.Vh)


@dataclass(frozen=True, eq=False)
class Turns:
    """The sites of a model whose W may be held at one rotation."""

    triangles: dict[str, _Triangle] = field(default_factory=dict)

    @classmethod
    def find(cls, model: Callable[[], Any], fitted: dict[str, Tensor], nearby: dict[str, Tensor]) -> Self:
        """Those of a model whose symmetry shows both at a fit and `nearby`."""
        sites = poutine.trace(poutine.condition(model, fitted)).get_trace().nodes
        found = {}
        for name, W in fitted.items():
            if name.endswith(".W") and "start" in sites[name]["infer"] and W.dim() == 2 and 1 < W.shape[1] <= len(W):
                triangle = _Triangle(W.double(), nearby[name].double())
                # A column that the fit has switched off gives no direction to hold.
                if triangle.sizes[-2] > 1e-3 and all(_is_invariant(model, x, name) for x in (fitted, nearby)):
                    found[name] = triangle
        return cls(found)

    def fixed(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """`values` with the sampler's site in place of each W."""
        return values | {f"{name}_triangle": t.vector(values[name].double()) for name, t in self.triangles.items()}

    def freed(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return values | {name: t.matrix(values[f"{name}_triangle"]) for name, t in self.triangles.items()}

    def run(self, model: Callable[[], Any]) -> Any:
        values = {}
        for name, triangle in self.triangles.items():
            x = pyro.sample(f"{name}_triangle", dist.Normal(triangle.powers, 1.0).to_event(1).mask(False))
            pyro.factor(f"{name}_jacobian", x @ triangle.powers)
            values[name] = triangle.matrix(x)
        return poutine.condition(model, values)()


def _is_invariant(model: Callable[[], Any], fitted: dict[str, Tensor], name: str) -> bool:
    """Whether the density stays the same when W and its latent functions turn together, as some priors' would not."""
    sites = (before := poutine.trace(poutine.condition(model, fitted)).get_trace()).nodes
    W, support = fitted[name], sites[name]["fn"].support
    if not all(support.check(torch.full_like(W, far)).all() for far in (-1e30, 1e30)):
        return False
    Q = torch.linalg.qr(torch.randn(W.shape[1], W.shape[1], dtype=torch.float64).to(W.device)).Q
    turned = {name: W.double() @ Q}
    for site, value in fitted.items():
        if isinstance(fn := sites[site]["fn"], StandardNormal):
            parts = fn.given[0].split(v := value.double().clone())
            for term, part in zip(fn.given[0].prior.terms, parts, strict=True):
                if term.W.equal(W.double()):
                    part[: term.rank] = Q.T @ part[: term.rank]
            turned[site] = v.to(value)
    after = poutine.trace(poutine.condition(model, fitted | turned)).get_trace()
    gap, single = before.log_prob_sum() - after.log_prob_sum(), any(x.dtype == torch.float32 for x in fitted.values())
    return bool(gap.abs() < (1e-6 if single else 1e-9) * (1 + before.log_prob_sum().abs()))
