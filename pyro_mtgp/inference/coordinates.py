"""Choosing what the sampler moves, given a fit and a pilot run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to

from ..algebra.adaptation import cloud, has_moved, steps_needed
from ..algebra.trajectory import Point
from ..processes.collapsed import CollapsedGP, collapsed_cost
from ..processes.sites import AtSites
from .collapse import Collapsed
from .potential import ModelPotential, map_draws
from .recentre import Recentre
from .rotation import Turns

NAMES = ("auto", "recentred", "whitened")
_OVERHEAD = 2e7
"""Operations that take as long as the calls to torch in one gradient."""


def _nudged(sites: dict[str, Any], values: dict[str, Tensor]) -> dict[str, Tensor]:
    """`values`, moved part of the way to a draw from their priors."""
    moved = {}
    for name, value in values.items():
        transform = biject_to((prior := sites[name]["fn"]).support)
        z = transform.inv(value)
        try:
            step = 0.3 * (transform.inv(prior.sample().to(value)) - z)
        except NotImplementedError:  # an improper prior
            step = 0.3 * torch.randn_like(z)
        moved[name] = transform(z + step.nan_to_num().clamp(-1, 1))
    return moved


def _require_fixed_supports(model: Callable[[], Any], sites: dict[str, Any], elsewhere: dict[str, Tensor]) -> None:
    def compare(site: dict[str, Any]) -> None:
        if (before := sites.get(site["name"])) and site["name"] in elsewhere:
            old, new = (biject_to(own["fn"].support) for own in (before, site))
            if not torch.allclose(old(z := old.inv(elsewhere[site["name"]])), new(z), atol=0, equal_nan=True):
                raise ValueError(
                    f'The bounds of the site "{site["name"]}" depend on another site, which NUTS cannot follow. '
                    "Sample it within fixed bounds, and then shift and scale it."
                )

    with suppress(torch.linalg.LinAlgError):
        AtSites(compare)(poutine.condition(model, elsewhere))()


@dataclass(frozen=True, eq=False)
class Coordinates:
    """`model` takes no arguments. Its u is whitened, unless it is collapsed or re-centred."""

    model: Callable[[], Any]
    start: dict[str, Tensor]
    """A value for each latent site of `model`."""
    gps: dict[str, Any]
    """By their sites."""
    recentre: Recentre | None = None
    collapsed: Collapsed | None = None
    turns: Turns = field(default_factory=Turns)

    @classmethod
    def first(cls, model: Callable[[], Any], guide_trace: Any, name: str) -> Self:
        """Those called `name`, or for "auto" the likely best."""
        with torch.no_grad():
            sites = dict(poutine.trace(poutine.replay(model, guide_trace)).get_trace().iter_stochastic_nodes())
        sites = {name: site for name, site in sites.items() if name in guide_trace.nodes}
        gps = {name: site["fn"].gp for name, site in sites.items() if "q" in site["infer"]}
        theta = {name: site["value"] for name, site in sites.items() if name not in gps}
        means = {name: sites[name]["infer"]["q"].loc.to(sites[name]["fn"].mean.dtype) for name in gps}
        whitened = cls(model, theta | means, gps)
        # A fit may sit at a special point, such as zero, where a model has a symmetry that it lacks elsewhere.
        nearby = [_nudged(sites, theta) for _ in range(2)]
        _require_fixed_supports(model, sites, nearby[0] | means)
        if name == "auto":
            whitened = replace(whitened, turns=Turns.find(model, whitened.start, nearby[0] | means))
        if name == "whitened" or not gps or (name == "auto" and not all(map(CollapsedGP.fits, gps.values()))):
            return whitened
        if name == "auto" and len(gps) == 1:
            ((site, mean),) = means.items()
            if all(map((collapsed := Collapsed(model, site, torch.zeros_like(mean))).is_exact, [theta, *nearby])):
                return replace(whitened, collapsed=collapsed)
        return replace(whitened, recentre=Recentre(model, poutine.replay(model, guide_trace)))

    @property
    def name(self) -> str:
        return "recentred" if self.recentre else "whitened" if self.gps and not self.collapsed else "collapsed"

    @cached_property
    def moved(self) -> Callable[[], Any]:
        return self.collapsed or (self.recentre.reparam(self.model) if self.recentre else self.model)

    @cached_property
    def potential(self) -> ModelPotential:
        def start(site: dict[str, Any]) -> Tensor | None:
            if self.recentre and site["name"] in self.recentre.pseudo:
                return None
            return values[site["name"]] if site["name"] in values else site["fn"].mean

        values = self.turns.fixed(self.start)
        return ModelPotential(partial(self.turns.run, self.moved), start)

    def draws(self, positions: Tensor) -> dict[str, Tensor]:
        """The model's own sites, from positions of shape (..., d). A collapsed u is drawn exactly."""
        lead, values = positions.shape[:-1], self.potential.constrained(positions)
        values = self.turns.freed(values)
        if not (self.collapsed or self.recentre):
            return values
        if self.collapsed:
            values[self.collapsed.site] = torch.randn_like(self.collapsed.zeros.expand(*lead, -1), dtype=torch.float64)

        def inducing(values: dict[str, Tensor]) -> dict[str, Tensor]:
            nodes = poutine.trace(poutine.condition(self.moved, values)).get_trace().nodes
            if not self.collapsed:
                return {site: nodes[site]["value"] for site in self.gps}
            q, site = nodes["_RETURN"]["value"], self.collapsed.site
            return {site: (q.loc + q.colour(values[site])).to(self.collapsed.zeros)}

        values |= map_draws(inducing, values, lead)
        return {name: values[name] for name in self.start}

    def improved(self, pilot: list[Point], may_whiten: bool) -> tuple[Self, list[Point]]:
        """Better coordinates in the light of a pilot run, and its points in those."""
        if not self.recentre or len(pilot) < 20 or not has_moved(pilot):
            return self, pilot
        draws = self.draws(torch.stack([torch.as_tensor(point.position) for point in pilot]))
        each = [{name: value[i] for name, value in draws.items()} for i in range(len(pilot))]
        if may_whiten:
            whitened = replace(self, recentre=None)
            points = cloud(whitened.potential, [whitened.potential.unconstrained(self.turns.fixed(x)) for x in each])
            if len(points) == len(pilot) and steps_needed(points) < self._cost() * steps_needed(pilot):
                return whitened, points
        self.recentre.refit([poutine.condition(self.model, values) for values in each[:: len(each) // 20]])
        return replace(self), pilot

    def _cost(self) -> float:
        """About how many whitened gradients a re-centred one costs."""
        assert self.recentre
        plain, more = _OVERHEAD, _OVERHEAD / 3
        for site, calls in self.recentre.pseudo.items():
            gp = self.gps[site]
            summing, solving = collapsed_cost(gp, sum(call.task.numel() for call in calls))
            plain, more = plain + 2 * summing / len(gp.layout), more + summing / 2 + solving
        return 1 + more / plain
