"""One fit of a model that takes no arguments."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import transform_to

from ..inference.guides import AutoSVGP, init_to_start
from ..inference.integrated import Integrated
from ..kernels.inputs import Periodic, Stationary
from ..processes.marginal import Marginal
from ..processes.sites import all_rows, constraint_of
from .checkpoint import Checkpoint
from .loss import Loss
from .optimise import Report, assign, copy_of, quasi_newton, stochastic
from .scales import spread
from .state import Snapshot, first_run
from .stream import Feed
from .team import Team

Start = Callable[[str, Tensor], Tensor | None]
"""Maps a parameter's name and its value to a better start, or to None."""

RESTART_BUDGET = 1e11
"""Operations in one gradient, above which a fit keeps to its first start."""


@dataclass(frozen=True, eq=False)
class Trained:
    snapshot: Snapshot
    guide_trace: Any
    """The fitted guide, run once: every point estimate and every q(u)."""
    loss: float
    converged: bool
    history: list[tuple[int, float]]
    interrupted: bool = False
    objective: float | None = None
    """That of a method other than SVI."""

    @property
    def beliefs(self) -> dict[str, Any]:
        """Each q(u), by its site."""
        return {
            name: site["infer"]["q"] for name, site in self.guide_trace.iter_stochastic_nodes() if "q" in site["infer"]
        }

    @property
    def points(self) -> dict[str, Tensor]:
        """The point estimate of every other latent site."""
        sites = self.guide_trace.iter_stochastic_nodes()
        return {name: site["value"] for name, site in sites if "q" not in site["infer"]}


def train(
    model: Callable[[], Any],
    steps: int,
    report: Report,
    coupled: bool | None = None,
    restarts: bool = True,
    tolerance: float = 1e-5,
    team: Team | None = None,
    feed: Feed | None = None,
    checkpoint: Checkpoint | None = None,
    earlier: Start | None = None,
) -> Trained:
    guide, team, checkpoint = AutoSVGP(model, coupled), team or Team(), checkpoint or Checkpoint()
    trace, start = first_run(model, guide)
    observed = [site for site in trace.nodes.values() if site["type"] == "sample" and site["is_observed"]]
    rows = round(
        sum(math.prod(np.shape(site["value"])) * float(torch.as_tensor(site["scale"]).mean()) for site in observed)
    )
    if rows == 0:
        raise ValueError("`model` observes nothing. Pass its data after it, as in fit(model, X, task, y).")
    with start.restored(), pyro.validation_enabled(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered NaN")  # in a trial step, which is then shortened
        marginals = [site["fn"] for site in observed if isinstance(site["fn"], Marginal)]
        if len(names := {m.process: m.process.name for m in marginals}) > len(set(names.values())):
            raise ValueError(f"`model` has GPs called {sorted(names.values())}. Give each a `name` of its own.")
        if earlier:
            _start_from(earlier)
        # The processes must take the same path, so they agree on their sizes and their start.
        loss, cost = Loss(model, guide, rows, team, feed), sum(m.cost for m in marginals)
        team.require_same([p.shape for p in loss.params], "parameters")
        loss.rows, cost = team.gathered((rows * (team.size if any(m.rows.sharded for m in marginals) else 1), cost))[0]
        assign(loss.params, team.average(copy_of(loss.params)))
        resolution = min((site["fn"].resolution for site in observed if hasattr(site["fn"], "resolution")), default=0.0)
        try:
            if not all(team.gathered(loss.is_deterministic())):
                value, converged = stochastic(loss, steps, report, checkpoint, earlier is not None)
            else:
                if restarts and not earlier and marginals and cost < RESTART_BUDGET:
                    _best_start(loss, marginals, min(steps, 20), report)
                value, converged = quasi_newton(loss, steps, report, max(tolerance, resolution), checkpoint)
            interrupted = False
        except KeyboardInterrupt:
            if not loss.history:
                raise
            value, converged, interrupted = loss.history[-1][1], False, True
        if math.isinf(value):
            raise ValueError(
                "`model` has no finite loss or gradient at its start. Check its starting values and priors."
            )
        snapshot = Snapshot()
    with snapshot.restored(), torch.no_grad(), all_rows():
        guide_trace = prune_subsample_sites(poutine.trace(guide).get_trace())
    return Trained(snapshot, guide_trace, value, converged, loss.history, interrupted)


@torch.no_grad()
def _start_from(earlier: Start) -> None:
    store, found = pyro.get_param_store(), False
    for name, p in store.named_parameters():
        if (value := earlier(name, store[name].detach())) is not None:
            start, found = transform_to(constraint_of(name)).inv(value), True
            p.copy_(start.where(start.isfinite(), p))
    if store.keys() and not found:
        raise ValueError("`init` has no parameter in common with `model`. Pass a posterior of the same kind of model.")


def train_integrated(
    model: Callable[[], Any], method: str, steps: int, report: Report, checkpoint: Checkpoint, earlier: Start | None
) -> Trained:
    """Learns θ and Z with u integrated out by `method`, whose posterior over u then stands in for the guide's."""
    integrated = Integrated(model, first_run(InitMessenger(init_to_start)(model), lambda: None)[0], method)
    trained = train(integrated, steps, report, checkpoint=checkpoint, earlier=earlier)
    with trained.snapshot.restored(), torch.no_grad():
        objective, q = poutine.replay(integrated.posterior, trained.guide_trace)()
        site = poutine.trace(lambda: pyro.sample(integrated.gp.site, q, infer={"q": q})).get_trace().nodes
    trained.guide_trace.add_node(integrated.gp.site, **site[integrated.gp.site])
    if not integrated.solver.converged:
        warnings.warn(
            f"{integrated.solver.name} had not converged at the fitted hyperparameters, so its results are "
            'unreliable. Give the kernel\'s variance a tighter prior, or use method="svi".',
            stacklevel=4,
        )
    return replace(trained, objective=objective)


def _lengthscales(marginals: list[Marginal]) -> list[tuple[Tensor, Tensor]]:
    """Each lengthscale that the fit can move, as its logarithm in the store, with that of its inputs' spread."""
    store, found = dict(pyro.get_param_store().named_parameters()), []
    for marginal in marginals:
        process, X = marginal.process, marginal.rows.X
        for path, owner, key in process.recipes(X.shape[1])["kernel."].walk(f"{process.name}.kernel."):
            p = store.get(path, store.get(f"{path}.mode"))
            if (
                key == "lengthscale"
                and isinstance(owner, Stationary)
                and not isinstance(owner, Periodic)
                and p is not None
            ):
                sd = spread(owner.select(X))
                found.append((p, (sd * len(sd) ** 0.5 if p.numel() > 1 else sd.norm()).log().expand_as(p)))
    return found


def _best_start(loss: Loss, marginals: list[Marginal], steps: int, report: Report) -> None:
    """Takes a few steps from the given start and from three lengthscales set by the data, and keeps the best.

    The usual poor optimum is a lengthscale that is too long, with the signal put down to noise.
    """
    given, lengthscales, results = copy_of(loss.params), _lengthscales(marginals), []
    for shorter in (None, 1, 6, 36) if lengthscales else ():
        assign(loss.params, given)
        if shorter:
            params = [p for p, _ in lengthscales]
            values = [unit - math.log(shorter * 3 ** (i % 3)) for i, (_, unit) in enumerate(lengthscales)]
            values = list(loss.team.average(values))
            if all(map(torch.allclose, params, values, strict=True)):
                continue
            assign(params, values)
        try:
            results.append((quasi_newton(loss, steps, report, 1e-4)[0], copy_of(loss.params)))
        finally:  # after Ctrl-C too
            if results:
                assign(loss.params, min(results, key=lambda result: result[0])[1])
