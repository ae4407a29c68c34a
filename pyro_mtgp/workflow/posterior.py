"""What `fit` and `sample` return."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from torch import Tensor

from ..checks import as_tensor
from ..devices import on
from ..inference.potential import map_draws
from ..likelihoods.base import Likelihood
from ..likelihoods.gaussian import Gaussian
from ..processes.conditional import Conditional
from ..processes.exact import GP, ExactFunction
from ..processes.function import LatentFunction
from ..processes.induced import InducedFunction, InducedProcess
from ..processes.marginal import Marginal
from ..processes.optimal import Optimal
from ..processes.sites import TensorObservations, all_rows, distribution_at, unwrapped
from ..processes.variational import Factor
from .diagnosis import problems
from .prediction import Prediction
from .quantities import Quantity, processes_in, quantities
from .reports import MOST_PAIRS, arviz_data, columns, summary_table
from .state import copied
from .training import Trained


@dataclass(frozen=True, eq=False)
class _Fitted:
    """From one run on the training data, at the point estimate."""

    objective: float
    sites: dict[str, Any]
    """The distribution at each site that has one of our likelihoods."""
    observed: dict[str, Tensor]
    values: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Run:
    """What the sampler did."""

    statistics: dict[str, Tensor]
    """Each (chains, draws), under ArviZ's names."""
    coordinates: str


class Posterior:
    """A snapshot of a fit, or of MCMC draws. Nothing that happens to the model afterwards changes it.

    Attributes:
        model: The model that was fitted.
        draws: After `sample`, each sampled site's draws, (chains, draws, ...). Otherwise empty.
        shape: The numbers of chains and of draws, which are one and one for a fit.
        run: After `sample`, the sampler's `statistics` and `coordinates`.
        loaded: Whether it came from a file.
        has_rows: Whether it has the training data, which a file holds only for an exact GP.
    """

    loaded, has_rows = False, True

    def __init__(
        self,
        model: Any,
        program: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        trained: Trained,
    ) -> None:
        self.model, self.program, self.args, self.kwargs, self.trained = model, program, args, kwargs, trained
        self.draws, self.shape = dict[str, Tensor](), torch.Size((1, 1))
        self.run: Run | None = None
        self._last_function: tuple[Any, Any] = (None, None)

    def with_draws(self, draws: dict[str, Tensor], shape: tuple[int, ...], run: Run | None = None) -> Self:
        other = type(self)(self.model, self.program, self.args, self.kwargs, self.trained)
        other.draws, other.shape, other.run, other.has_rows = draws, torch.Size(shape), run, self.has_rows
        return other

    def sampled(self, draws: dict[str, Tensor], shape: tuple[int, ...], run: Run | None = None) -> Self:
        """With these draws, and an exact draw of the whitened u of each collapsed GP at every one."""
        marginals = {name: fn.process for name, fn in self._fitted.sites.items() if isinstance(fn, Marginal)}
        gps = {name: gp for name, gp in marginals.items() if isinstance(gp, InducedProcess)}

        def colour(trace: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
            fs = {gp: unwrapped(trace.nodes[name]["fn"]).condition(self.observed[name]) for name, gp in gps.items()}
            qs = {f"{gp.name}.u": f.conditional().q for gp, f in fs.items()}
            return {site: q.loc + q.colour(values[site]) for site, q in qs.items()}

        noise = {
            f"{gp.name}.u": torch.randn(*shape, gp.num_latent * gp.M, dtype=torch.float64, device=self.device)
            for gp in gps.values()
        }
        return self.with_draws(
            draws | (self.with_draws(draws | noise, shape).over_draws(colour) if gps else {}), shape, run
        )

    def over_draws(
        self, use: Callable[[Any, dict[str, Tensor]], dict[str, Tensor]], random: bool = False
    ) -> dict[str, Tensor]:
        """What `use` makes of the model's trace and the sites' values at each draw, as (chains, draws, ...)."""

        def at(values: dict[str, Tensor]) -> dict[str, Tensor]:
            return use(poutine.trace(self._given(values)).get_trace(*self.args, **self.kwargs), values)

        with self.running():
            if self.draws or random:
                return map_draws(at, self.draws, self.shape)
            return {name: value.expand(self.shape + value.shape) for name, value in at({}).items()}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Puts the fitted values in Pyro's param store and in the model's modules, and takes them out afterwards."""
        with self.trained.snapshot.restored():
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """`restored`, on all rows and without gradients."""
        with self.restored(), all_rows(), torch.no_grad(), pyro.validation_enabled(False):
            yield

    def _given(self, values: dict[str, Tensor]) -> Callable[..., Any]:
        """The model with these values at its sites, and the fitted guide's at all others."""
        program = TensorObservations()(self.program)
        if values:
            return poutine.condition(program, self.trained.points | values)
        return poutine.replay(program, self.trained.guide_trace)

    def _at(self, draw: int) -> Callable[..., Any]:
        """The model at one draw, counted across chains."""
        return self._given({name: value.flatten(0, 1)[draw] for name, value in self.draws.items()})

    @property
    def device(self) -> torch.device:
        """Where it was fitted, and where its results are."""
        return self.trained.snapshot.device

    @property
    def _count(self) -> int:
        return self.shape.numel()

    def require_rows(self, use: str) -> None:
        if not self.has_rows:
            raise ValueError(
                f"{use} needs the training rows, which a saved sparse posterior lacks. Use it before `save`."
            )

    @cached_property
    def _fitted(self) -> _Fitted:
        self.require_rows("This")
        with self.running():
            trace = poutine.trace(self._given({})).get_trace(*self.args, **self.kwargs)
            guides = {name: site["infer"]["q"] for name, site in trace.nodes.items() if "q" in site.get("infer", ())}
            corrections = {name.removesuffix("u") + "kl" for name in guides}
            observed = [name for name in trace.observation_nodes if name not in corrections]
            objective = trace.log_prob_sum(lambda name, _: name in observed) - sum(q.kl() for q in guides.values())
            hidden = {f"{name}.mode" for name in trace.nodes}
            for name, constraint in self.trained.snapshot.state["constraints"].items():
                hidden |= {name, constraint.mean} if isinstance(constraint, Factor) else set()
            values = {name: value.clone() for name, value in pyro.get_param_store().items() if name not in hidden}
        fns = {name: unwrapped(trace.nodes[name]["fn"]) for name in observed}
        sites = {name: fn for name, fn in fns.items() if isinstance(fn, Likelihood | Marginal)}
        data = [name for name in observed if not isinstance(fns[name], Unit | Delta)]  # not factors, nor deterministic
        values = self.trained.points | values
        return _Fitted(
            float(objective), sites, {name: as_tensor(trace.nodes[name]["value"], "obs") for name in data}, values
        )

    @cached_property
    def objective(self) -> float:
        """The log marginal likelihood or its bound, on all rows and without priors, at the point estimate."""
        return self._objective()

    def _objective(self) -> float:
        return self._fitted.objective if self.trained.objective is None else self.trained.objective

    @cached_property
    def estimates(self) -> dict[str, Tensor]:
        return self._fitted.values

    @property
    def values(self) -> dict[str, Tensor]:
        """The point estimate of each hyperparameter, parameter and latent site, by name."""
        return {name: value.clone() for name, value in self.estimates.items()}

    @property
    def history(self) -> list[tuple[int, float]]:
        """The fit's number of steps and its loss, now and then."""
        return list(self.trained.history)

    @cached_property
    def method(self) -> str:
        """How each GP is represented."""
        with self.running():
            found = processes_in(poutine.trace(self._given({})).get_trace(*self.args, **self.kwargs))
        kinds = {name: f"{gp.M} inducing inputs" if gp.inducing else "exact" for name, (gp, *_) in found.items()}
        return "; ".join(f"{name}: {kind}, {found[name][0].kernel!r}" for name, kind in kinds.items())

    @cached_property
    def sites(self) -> list[str]:
        """The observed sites that have our likelihoods."""
        return list(self._fitted.sites)

    @property
    def is_exact(self) -> bool:
        """Whether any prediction needs the training rows."""
        return self.has_rows and any(isinstance(getattr(fn, "process", None), GP) for fn in self._fitted.sites.values())

    @cached_property
    def summaries(self) -> dict[str, dict[str, Any]]:
        """All that each collapsed GP of a fit keeps of its rows, by its site."""
        found = {}
        for site, fn in self._fitted.sites.items():
            if isinstance(fn, Marginal) and fn.process.inducing and not self.draws:
                f: Any = self.function(site=site).single()
                found[site] = {"values": f.prior.values, "gram": f.q.gram, "projection": f.q.projection}
        return found

    @cached_property
    def quantities(self) -> dict[str, Quantity]:
        return quantities(self)

    @cached_property
    def reported(self) -> dict[str, Quantity]:
        """As many of `quantities` as a table can show."""
        return quantities(self, MOST_PAIRS)

    @property
    def held(self) -> list[str]:
        """After `sample`, the names of what was learned first and then held."""
        return [name for name in self.estimates if name not in self.draws] if self.run else []

    @property
    def observed(self) -> dict[str, Tensor]:
        """The data at each observed site."""
        return self._fitted.observed

    def as_given(self, y: Tensor) -> Tensor:
        """Values at an observed site, in the user's units and labels."""
        return y

    @property
    def diverged(self) -> Tensor | None:
        """After `sample`, which draws followed a divergence, (chains, draws)."""
        return None if self.run is None else self.run.statistics["diverging"]

    @cached_property
    def problems(self) -> list[str]:
        """After `sample`, each sign of poor convergence, with what to do about it."""
        if self.run is None:
            return []
        named = columns(self)
        return problems(list(named), torch.stack(list(named.values()), -1), self.run.statistics)

    def _site(self, site: str | None) -> str:
        sites = self.sites
        if site is None and len(sites) == 1:
            return sites[0]
        if site not in sites:
            raise ValueError(f"`site` is {site!r}. Name one of the observed sites that have our likelihoods: {sites}.")
        return str(site)

    def _function(self, draw: int, site: str, new: Any = None, integrated: bool = False) -> LatentFunction:
        """f at one draw. The last one is kept, since a fit has only one.

        `new` is the site at other rows. A collapsed GP takes its drawn u, unless that is to be `integrated` over.
        """
        if self._last_function[0] != (key := (draw, site, integrated and bool(self.draws))):
            if not (self.has_rows or self.args or new):
                self.require_rows("`function`")
            fn, y = (
                (new, None)
                if new and not self.has_rows
                else distribution_at(site, self._at(draw), self.args, self.kwargs)
            )
            f = self._conditioned(fn, y, *key) if isinstance(fn, Marginal) else self._one_f(fn, site)
            self._last_function = key, f
        return self._last_function[1]

    def _conditioned(self, fn: Marginal, y: Any, draw: int, site: str, integrated: bool) -> LatentFunction:
        gp, u = fn.process, self.draws.get(f"{fn.process.name}.u")
        if isinstance(gp, InducedProcess) and u is not None and not integrated:
            return InducedFunction([Conditional.of(fn.prior, gp.jitter, u.flatten(0, 1)[draw])], gp.width)
        if isinstance(gp, InducedProcess) and not (self.has_rows or self.draws):
            prior = gp.prior_at((kept := self.summaries[site])["values"])
            q = Optimal(prior.terms, kept["gram"], kept["projection"])
            return InducedFunction([Conditional.of(prior, gp.jitter, q.loc, q)], gp.width)
        self.require_rows("After `sample`, `given`" if gp.inducing else "This `model` has an exact GP, which")
        return fn.condition(y)

    def _one_f(self, likelihood: Likelihood, site: str) -> LatentFunction:
        if len(likelihood.f.flat.sources) > 1:
            raise ValueError(f'`site` "{site}" takes several GPs, so it has no one f. Use `predict`.')
        return likelihood.f.flat.sources[0][1]

    def function(self, draw: int = 0, site: str | None = None) -> LatentFunction:
        """The GP's f at the fit or at one draw, as the primitives give it: it takes tensors and task numbers."""
        site = self._site(site)
        with self.running():
            return self._function(draw, site)

    def _component(
        self, site: str, args: Any, kwargs: Any, given: Any, draw: int, use: Callable[[Likelihood], Any]
    ) -> Any:
        def at(args: Any, kwargs: Any) -> tuple[Any, Any]:
            fn, y = distribution_at(site, self._at(draw), args, kwargs)
            if isinstance(fn, Marginal):
                f = self._function(draw, site, fn, integrated=given is not None)
                return Gaussian(f(fn.rows.X, fn.rows.task), fn.rows.noise, by="row"), y
            if given is not None and (self.draws or not isinstance(fn, Gaussian)):
                raise ValueError(
                    "`given` needs Gaussian noise, and after `sample`, a GP or a CollapsedGP. Refit instead."
                )
            return fn, y

        with self.running():
            fn = at(args, kwargs)[0]
            if given is not None:
                seen, y = at(*given)
                if y is None:
                    raise ValueError("`given` must be the model's arguments, with the observed values among them.")
                fn = fn.updated(seen, y)
            return use(fn)

    def predict(self, *args: Any, site: str | None = None, given: Any = None, **kwargs: Any) -> Prediction:
        """Runs the model on new arguments, and describes its observed `site` there.

        With Gaussian noise, `given` is a tuple or dict of the model's arguments at fresh readings to condition on.
        """
        if not isinstance(given, tuple | dict | None) or (kwargs and isinstance(given, tuple)):
            raise TypeError("`given` must hold all of the model's arguments: in a tuple, or with keywords in a dict.")
        with on(self.device):
            args, kwargs, given = copied(args), copied(kwargs), given and copied(given)
        if given is not None:
            given = ((), given) if isinstance(given, dict) else (given, {})
        return Prediction(partial(self._component, self._site(site), args, kwargs, given), self._count)

    @cached_property
    def tasks(self) -> list[Any]:
        """The tasks' labels, in the order that every result has them."""
        fns = self._fitted.sites.values()
        counts = (fn.process.num_tasks if isinstance(fn, Marginal) else fn.f.flat.num_tasks for fn in fns)
        return list(range(max(counts, default=1)))

    def task_covariances(self, site: str | None = None) -> Tensor:
        """The tasks' prior covariance at one input, averaged over training inputs, at each draw: (draws, T, T)."""
        return self.covariances[self._site(site)].flatten(0, 1).clone()

    @cached_property
    def covariances(self) -> dict[str, Tensor]:
        def covariance(fn: Any) -> Tensor:
            if isinstance(fn, Marginal):
                return fn.prior.task_covariance(fn.rows.X)
            _, f, X, _ = max(fn.f.flat.sources, key=lambda source: source[1].num_tasks)
            return f.single().prior.task_covariance(X)

        sites = self.sites
        return self.over_draws(
            lambda trace, _: {site: covariance(unwrapped(trace.nodes[site]["fn"])) for site in sites}
        )

    def task_correlation(self, site: str | None = None) -> Tensor:
        """The correlation of the tasks' latent functions, (T, T), averaged over any draws."""
        B = self.task_covariances(site)
        sd = B.diagonal(dim1=1, dim2=2).sqrt()
        return (B / (sd[:, :, None] * sd[:, None])).mean(0)

    def leave_one_out(self, site: str | None = None) -> Prediction:
        """Each observed value predicted from all the others, in closed form, for an exact GP that was fitted."""
        return Prediction(partial(self._left_out, self._site(site)), 1)

    def _left_out(self, site: str, _draw: int, use: Callable[[Likelihood], Any]) -> Any:
        if self.draws or not isinstance(f := self.function(site=site), ExactFunction):
            raise ValueError("Leave-one-out has a closed form only for an exact GP after `fit`. Use inducing=None.")
        return use(Gaussian(f.leave_one_out(), f.rows.noise, by="row"))

    def summary(self) -> Any:
        """A pandas table of the hyperparameters in the data's units, with spread and diagnostics after `sample`."""
        return summary_table(self)

    def to_arviz(self, draws: int = 1000) -> Any:
        """For ArviZ, with prior and predictive draws and the pointwise log likelihood. A fit gives `draws` of q(u)."""
        return arviz_data(self, draws)

    def save(self, path: Any) -> None:
        """Writes it to one file, for `load`. An exact GP's holds the training rows, and a sparse one's does not."""
        from .saving import save  # which is built on this file

        save(self, path)

    def __repr__(self) -> str:
        kind = f"{self._count} draws" if self.draws else f"objective {self.objective:.6g}"
        return f"Posterior({kind}, of {self.model!r})"
