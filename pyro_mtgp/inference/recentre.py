"""Coordinates for u in which it hardly depends on θ.

Each row's likelihood is near a Gaussian pseudo-observation, exp(shift · h - ½ precision · h²), of the part h
of f that u explains. Those give a Gaussian N(m, RRᵀ) over the whitened u at every θ, and the sampler moves
ε in u = m + Rε. The posterior is unchanged whatever they are, but they serve only near the θ that gave them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.reparam.reparam import Reparam
from torch import Tensor

from ..algebra.grouped import grouped_gram, grouped_sum, joined
from ..processes.conditional import Conditional
from ..processes.optimal import Optimal
from ..processes.prior import total
from ..processes.sites import AtSites, TensorObservations, all_rows
from ..processes.variational import StandardNormal


@dataclass(frozen=True, eq=False)
class Pseudo:
    """Gaussian pseudo-observations at the rows of one call of f."""

    X: Tensor  # (N, D)
    task: Tensor  # (N,), or (N, C), as the next two are
    precision: Tensor
    shift: Tensor


def optimal(f: Conditional, calls: Sequence[Pseudo]) -> Optimal:
    """The Gaussian over the whitened u that the pseudo-observations give."""
    grams, projections, count = [], [], f.prior.num_tasks
    for call in calls:
        f.notes.features.append((call.X, features := f.features(call.X)))
        A, columns = joined(features), (x.view(len(x), -1).T for x in (call.task, call.precision, call.shift))
        for task, precision, shift in zip(*columns, strict=True):
            grams.append(grouped_gram(A, precision, task, count))
            projections.append(grouped_sum(A, shift, task, count))
    return Optimal(f.prior.terms, total(grams), total(projections))


def pseudo_observations(model: Callable[[], Any]) -> dict[str, list[Pseudo]]:
    """For each GP's site, those that match the slope and curvature of the log likelihood in one run of `model`."""
    seen: list[tuple[str, Tensor, Tensor, Tensor, Tensor]] = []

    def watch(site: str, X: Tensor, task: Tensor, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = mean.detach().requires_grad_(), spread.detach().requires_grad_()
        seen.append((site, X.detach().clone(), task.clone(), mean, spread))
        return mean, spread

    def leave_note(site: dict[str, Any]) -> None:
        if isinstance(site["fn"], StandardNormal):
            site["fn"].given[0].notes.watch = partial(watch, site["name"])

    with poutine.block(), all_rows(), torch.enable_grad():
        trace = poutine.trace(TensorObservations()(AtSites(leave_note)(model))).get_trace()
        density = trace.log_prob_sum()
    found: dict[str, list[Pseudo]] = {}
    leaves = [leaf for call in seen for leaf in call[3:]]
    slopes = iter(torch.autograd.grad(density, leaves, materialize_grads=True) if leaves and density.grad_fn else ())
    for (site, X, task, mean, _), in_mean, in_spread in zip(seen, slopes, slopes, strict=False):
        if task.dim() == 2:
            in_spread = in_spread.view(*task.shape, -1).diagonal(dim1=1, dim2=2).flatten()
        # The slope in the variance is half the expected curvature (Price's theorem).
        precision = (-2 * in_spread).nan_to_num(0.0, 0.0).clamp(min=0)
        shift = (in_mean + precision * mean.detach()).nan_to_num(0.0, 0.0, 0.0)
        if precision.any():  # not a call that only predicts
            found.setdefault(site, []).append(Pseudo(X, task, precision.view_as(task), shift.view_as(task)))
    return found


class Recentre(Reparam):
    """Re-centres each `SparseGP`'s u, so that NUTS needs far fewer gradients for an effective draw.

    `guide` is a converged fit of `model`, and both are called with the other arguments. `reparam(model)` then
    has the same posterior, with the latent site "f.u_recentred", and "f.u" as a function of it.
    """

    def __init__(self, model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        with poutine.block(), all_rows():
            fitted = poutine.replay(model, poutine.trace(guide).get_trace(*args, **kwargs))
        self.pseudo = pseudo_observations(partial(fitted, *args, **kwargs))

    def refit(self, models: Sequence[Callable[[], Any]]) -> None:
        """Takes the average pseudo-observations over runs at several draws from the posterior."""
        runs = [pseudo_observations(model) for model in models]
        for site, calls in self.pseudo.items():
            for i, call in enumerate(calls):
                alike = [run[site][i] for run in runs if len(run.get(site, ())) == len(calls)]
                if alike := [other for other in alike if other.task.equal(call.task)]:
                    precision, shift = total([torch.stack([c.precision, c.shift]) for c in alike]) / len(alike)
                    calls[i] = replace(call, precision=precision, shift=shift)

    def reparam(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return poutine.reparam(model, dict.fromkeys(self.pseudo, self))

    def apply(self, msg: dict[str, Any]) -> dict[str, Any]:
        name, prior = msg["name"], msg["fn"]
        if name not in self.pseudo:
            raise ValueError(f'Recentre serves the sites {list(self.pseudo)}, and "{name}" is not one of them.')
        if msg["is_observed"]:
            return msg
        if len(prior.given) > 1:
            raise ValueError("Recentre needs one particle at a time. Use it without vectorised particles.")
        q = optimal(prior.given[0], self.pseudo[name])
        noise = pyro.sample(f"{name}_recentred", dist.Independent(prior.base_dist, 1).mask(False))
        value = (q.loc + q.colour(noise.double())).to(noise.dtype)
        log_density = (prior.log_prob(value) + q.log_det()).to(noise.dtype)
        return {"fn": dist.Delta(value, log_density, event_dim=1), "value": value, "is_observed": True}
