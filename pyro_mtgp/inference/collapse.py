"""A model whose `SparseGP` meets only Gaussian noise, with u integrated out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..algebra.quadrature import LOG_2PI
from ..likelihoods.gaussian import Gaussian
from ..processes.optimal import Optimal
from ..processes.sites import unwrapped
from .recentre import Pseudo, optimal


@dataclass(frozen=True, eq=False)
class Collapsed:
    """A model of all but the `site` of the one GP in `model`, which returns the posterior of that site."""

    model: Callable[[], Any]
    site: str
    zeros: Tensor

    def __call__(self) -> Optimal | None:
        with poutine.block(hide=[self.site]):
            trace = poutine.trace(poutine.condition(self.model, {self.site: self.zeros})).get_trace()
        (f,), calls = trace.nodes[self.site]["fn"].given, []
        for site in map(trace.nodes.get, trace.observation_nodes):
            if isinstance(fn := unwrapped(site["fn"]), Gaussian) and fn.batch_shape == fn.f.task.shape:
                for weight, source, X, task in fn.f.sources:
                    if source.particles[0].prior is f.prior and site["value"].shape == task.shape:
                        weight, gap = (
                            torch.ones_like(fn.f.mean) if weight is None else weight,
                            site["value"] - fn.f.mean,
                        )
                        precision = (weight.square() / fn.noise).expand_as(gap).contiguous()
                        calls.append(Pseudo(X, task, precision, weight * gap / fn.noise))
        if not calls:
            return None
        q = optimal(f, calls)
        pyro.factor(f"{self.site}_collapsed", q.log_normaliser())
        return q

    def is_exact(self, values: dict[str, Tensor]) -> bool:
        """Whether u is used in no other way, judged by p(u, θ, y) = p(θ, y) q(u) at these values of θ."""
        try:
            trace = poutine.trace(poutine.condition(self, values)).get_trace()
        except torch.linalg.LinAlgError:
            return False
        if (q := trace.nodes["_RETURN"]["value"]) is None:
            return False
        marginal = trace.log_prob_sum() - 0.5 * len(self.zeros) * LOG_2PI - q.log_det()
        for spread in (1.0, 10.0):
            noise = spread * torch.randn_like(q.loc)
            u = (q.loc + q.colour(noise)).to(self.zeros.dtype)
            joint = poutine.trace(poutine.condition(self.model, values | {self.site: u})).get_trace().log_prob_sum()
            slack = max(1e-9, 10 * torch.finfo(u.dtype).eps) * (1 + joint.abs())
            if not (joint - marginal + 0.5 * noise.square().sum()).abs() < slack:
                return False
        return True
