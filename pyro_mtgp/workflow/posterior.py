"""What `fit` and `sample` return."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from torch import Tensor

from ..checks import as_tensor, require_count
from ..devices import on
from ..inference.potential import map_draws
from ..likelihoods.base import Likelihood
from ..likelihoods.gaussian import Gaussian, LogGaussian
from ..processes.exact import ExactFunction
from ..processes.function import LatentFunction
from ..processes.induced import InducedProcess
from ..processes.marginal import Marginal
from ..processes.sites import TensorObservations, all_rows, distribution_at, unwrapped
from ..processes.variational import Factor
from .classes import Labels
from .diagnosis import problems
from .prediction import Prediction
from .reports import arviz_data, columns, summary_table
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
    """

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
        other.draws, other.shape, other.run = draws, torch.Size(shape), run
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

    @cached_property
    def _fitted(self) -> _Fitted:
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

    @property
    def objective(self) -> float:
        """The log marginal likelihood or its bound, on all rows and without priors, at the point estimate."""
        return self._fitted.objective if self.trained.objective is None else self.trained.objective

    @property
    def values(self) -> dict[str, Tensor]:
        """The point estimate of each hyperparameter, parameter and latent site, by name."""
        return {name: value.clone() for name, value in self._fitted.values.items()}

    @property
    def held(self) -> list[str]:
        """After `sample`, the names of what was learned first and then held."""
        return [name for name in self._fitted.values if name not in self.draws] if self.run else []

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
        sites = list(self._fitted.sites)
        if site is None and len(sites) == 1:
            return sites[0]
        if site not in sites:
            raise ValueError(f"`site` is {site!r}. Name one of the observed sites that have our likelihoods: {sites}.")
        return str(site)

    def _function(self, draw: int, site: str) -> LatentFunction:
        """f at one draw, given the training data. The last one is kept, since a fit has only one."""
        if self._last_function[0] != (draw, site):
            fn, y = distribution_at(site, self._at(draw), self.args, self.kwargs)
            self._last_function = (draw, site), fn.condition(y) if isinstance(fn, Marginal) else self._one_f(fn, site)
        return self._last_function[1]

    def _one_f(self, likelihood: Likelihood, site: str) -> LatentFunction:
        if len(likelihood.f.flat.sources) > 1:
            raise ValueError(f'`site` "{site}" takes several GPs, so it has no one f. Use `predict`.')
        return likelihood.f.flat.sources[0][1]

    def function(self, draw: int = 0, site: str | None = None) -> LatentFunction:
        """The GP's f at the fit or at one draw, as the primitives give it: it takes tensors and task numbers."""
        site = self._site(site)
        with self.running():
            return self._function(draw, site)

    def _component(self, site: str, args: Any, kwargs: Any, draw: int, use: Callable[[Likelihood], Any]) -> Any:
        with self.running():
            fn, _ = distribution_at(site, self._at(draw), args, kwargs)
            if isinstance(fn, Marginal):
                fn = Gaussian(self._function(draw, site)(fn.rows.X, fn.rows.task), fn.rows.noise, by="row")
            return use(fn)

    def predict(self, *args: Any, site: str | None = None, **kwargs: Any) -> Prediction:
        """Runs the model on new arguments, and describes its observed `site` there."""
        with on(self.device):
            args, kwargs = copied(args), copied(kwargs)
        return Prediction(partial(self._component, self._site(site), args, kwargs), self._count)

    @property
    def tasks(self) -> list[Any]:
        """The tasks' labels, in the order that every result has them."""
        fns = self._fitted.sites.values()
        counts = (fn.process.num_tasks if isinstance(fn, Marginal) else fn.f.flat.num_tasks for fn in fns)
        return list(range(max(counts, default=1)))

    def task_covariances(self, site: str | None = None) -> Tensor:
        """The tasks' prior covariance at one input, averaged over training inputs, at each draw: (draws, T, T)."""
        name = self._site(site)

        def covariance(trace: Any, _values: Any) -> dict[str, Tensor]:
            if isinstance(fn := unwrapped(trace.nodes[name]["fn"]), Marginal):
                return {"B": fn.prior.task_covariance(fn.rows.X)}
            _, f, X, _ = max(fn.f.flat.sources, key=lambda source: source[1].num_tasks)
            return {"B": f.single().prior.task_covariance(X)}

        return self.over_draws(covariance)["B"].flatten(0, 1)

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

    def __repr__(self) -> str:
        kind = f"{self._count} draws" if self.draws else f"objective {self.objective:.6g}"
        return f"Posterior({kind}, of {self.model!r})"


class TablePosterior(Posterior):
    """The posterior of a `MultitaskGP`, in its data's labels and units."""

    @property
    def tasks(self) -> list[Any]:
        return self.model.tasks

    @property
    def latent_tasks(self) -> list[Any]:
        """The labels of `task_correlation`: those of `tasks`, with a multiclass task once for each class."""
        return list(self.model.responses.labels)

    @property
    def objective(self) -> float:
        if self.model.stream:
            return self._streamed_objective
        return super().objective - (float(self.model.data.y.sum()) if self.model.transform else 0.0)

    @cached_property
    def _streamed_objective(self) -> float:
        total = -sum(q.kl().item() for q in self.trained.beliefs.values())
        for rows in self.model.stream.tables():
            with self.running():
                fn, y = distribution_at("y", self._given({}), (rows,), {})
                total += float(fn.log_prob(y).sum()) - (float(y.sum()) if self.model.transform else 0.0)
        return total

    def as_given(self, y: Tensor) -> Tensor:
        return (
            y.exp()
            if self.model.transform
            else Labels(task=self.model.data.task, by_task=self.model.schema.classes).write(y)
        )

    def _one_f(self, likelihood: Likelihood, site: str) -> LatentFunction:
        return likelihood.f.flat.sources[0][1]  # any other is the noise's

    def _in_units(self, component: Any, count: int, task: Tensor) -> Prediction:
        def logged(draw: int, use: Callable[[Likelihood], Any]) -> Any:
            return component(draw, lambda on_logs: use(LogGaussian(on_logs)))

        schema = self.model.schema
        labels = Labels(partial(schema.outputs, task=task), task, schema.classes)
        return Prediction(logged if self.model.transform else component, count, tuple(task.shape), labels)

    def predict(  # type: ignore[override]
        self, X: Any, task: Any = None, *, known_noise: Any = None, exposure: Any = None, trials: Any = None
    ) -> Prediction:
        """y at new rows. `task` is a label for each row or one for all. Without it, wide data gets a column a task."""
        rows, shape = self.model.schema.new_rows(X, task, known_noise=known_noise, exposure=exposure, trials=trials)
        return self._in_units(partial(self._component, "y", (rows,), {}), self._count, rows.task.view(shape))

    def leave_one_out(self, site: str | None = None) -> Prediction:
        return self._in_units(partial(self._left_out, "y"), 1, self.model.data.task.cpu())

    def draw_functions(self, count: int) -> Callable[..., Tensor]:
        """Draws whole latent functions, as a map from (X, task) to (count, ...) that is differentiable in X."""
        chosen = torch.randint(self._count, (require_count(count, "count"),)).sort().values
        functions = [self.function(draw).draw_functions(1) for draw in chosen.tolist()]
        functions = [functions[i] for i in torch.randperm(count)]

        def evaluate(X: Any, task: Any = None) -> Tensor:
            rows, shape = replace(self.model.schema, takes={}, constants={}).new_rows(X, task)
            outputs = self.model.responses.outputs(rows.task)
            X = X.reshape(len(X), -1) if isinstance(X, Tensor) else rows.X  # a tensor keeps its graph
            X = X.repeat_interleave(outputs.numel() // len(X), 0)
            return torch.cat([f(X, outputs.flatten()) for f in functions]).reshape(count, *shape, *outputs.shape[1:])

        return evaluate
