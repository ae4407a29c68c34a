"""A whole model from a table."""

import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pyro
import torch
from torch import Tensor

from ..checks import at_rows, holds, require_count
from ..kernels.base import Kernel
from ..kernels.constraints import Scaled
from ..kernels.hyper import Hyper
from ..kernels.inputs import Matern52
from ..kernels.tasks import MultitaskKernel, read_kernel
from ..likelihoods.gaussian import Gaussian, LogGaussian
from ..processes.collapsed import CollapsedGP
from ..processes.exact import GP
from ..processes.marginal import Marginal
from ..processes.sites import Sites, stacked
from ..processes.solvers import MAX_EXACT_BYTES, require_room
from ..processes.sparse import SparseGP
from .choices import read_responses
from .columns import read_inputs
from .data import Table
from .defaults import Defaults, by_label
from .responses import Responses, require_counts
from .scales import Scales
from .stream import Stream, open_source
from .team import Team

AFFORDABLE = 2.5e11
"""Operations in one exact gradient: about 6,000 dense rows, or 2,000 inputs on a grid."""
NOISE_FLOOR = 1e-8
"""A share of each task's variance that is added to its noise, so that noise-free data still factorises."""


def modelled(rows: Table, names: list[Any], transform: str | None) -> Table:
    """`rows` as the likelihoods take them, once they are known to be allowed."""
    require_counts(names, rows)
    if transform and not holds(rows.y > 0):
        raise ValueError(f'`y` holds {float(rows.y.min())}, but transform="log" needs positive values.')
    return replace(rows, y=rows.y.log()) if transform else rows


class MultitaskGP:
    """A Pyro model of `y` given `X`, with starting values and weak priors from the data.

    All that goes in and comes out is in the data's own units and labels.

    Args:
        X: Inputs, (N, D) or (N,). Rows stay on disk if this is memory-mapped, or is a `DataLoader` of (X, y, task).
        y: A value for each row, or a column for each task. NaN marks an unobserved value.
        task: The label of each row's task, when `y` is a vector.
        likelihood: A name, a function from latent values to a Pyro distribution, or a list or dict with one
            for each task. The names are "gaussian", "student_t", "heteroscedastic", "bernoulli" (probit), "logit",
            "binomial", "poisson", "negative_binomial", "ordinal", "softmax" and "robust_max".
        kernel: An input kernel, which several tasks share through an ICM, or a multitask kernel.
            By default, with Gaussian noise, `fit` chooses one from the training data.
        inducing: A count, the inputs themselves, None for an exact GP, or "auto", which is
            exact while that is affordable. `method` says what was chosen.
        mean: "constant", "linear", a value for each task or any module. By default each task's average.
        noise: The Gaussian noise variance of each task: a starting value, a prior or `fixed(value)`.
        known_noise: A known variance for each value of `y`, which adds to `noise`.
        parameters: Likelihood parameters by name, such as `df`: each a starting value, a prior or `fixed(value)`.
            A function gets those that it names as arguments, and one that starts positive stays so.
        exposure: What multiplies the mean of a count: one number, or one for each row.
        trials: The binomial's number of trials: one number, or one for each row.
        classes: All class labels in order, or a dict of them by task. Ordinal text labels need it.
        transform: "log" models log y, and predicts y.
        priors: False leaves out the default priors, which makes `fit` type-II maximum likelihood.
        tasks: All task labels in order, to declare tasks that have no rows.
        tighter: Whether a collapsed fit uses the tighter bound.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        task: Any = None,
        *,
        likelihood: Any = "gaussian",
        kernel: Kernel | MultitaskKernel | None = None,
        inducing: Any = "auto",
        mean: Any = None,
        noise: Any = None,
        known_noise: Any = None,
        parameters: dict[str, Any] | None = None,
        exposure: Any = None,
        trials: Any = None,
        classes: Any = None,
        transform: str | None = None,
        priors: bool = True,
        tasks: Any = None,
        tighter: bool = False,
    ) -> None:
        kernel = None if kernel is None else read_kernel(kernel)
        if transform not in (None, "log"):
            raise ValueError(f'`transform` must be None or "log", but is {transform!r}.')
        beside = {"known_noise": known_noise, "exposure": exposure, "trials": trials}
        given, source = open_source({"X": X, "y": y, "task": task} | beside)
        (X, y, task), beside = (given.pop(name) for name in ("X", "y", "task")), given
        if y is None:
            raise ValueError("`y` is missing. Pass a value for each row of `X`, or a column for each task.")
        data, self.schema, names = read_responses(X, y, task, tasks, kernel, likelihood, classes, beside)
        self.gaussian, self.transform, self.tighter = set(names) == {"gaussian"}, transform, tighter
        if transform and not self.gaussian:
            raise ValueError('`transform` goes with likelihood="gaussian". Leave it out.')
        self.data, schema = modelled(data, names, transform), self.schema
        self.stream: Stream | None = None
        if source is not None:  # `data` is then a sample of the rows
            one_task = {"task": task} if np.isscalar(task) else {}

            def read(part: dict[str, Any]) -> Table:
                return modelled(schema.new_rows(**one_task | part)[0], names, transform)

            self.stream = Stream(source, read).checked()
        self.scales, self.sites = Scales(self.data, len(self.tasks)), Sites()
        given = dict(parameters or {}) | ({} if noise is None else {"noise": noise})
        self.responses = responses = Responses(names, self.schema, self.data, given, priors)
        self.defaults = Defaults(self.scales, priors, responses.sd)
        self.mean = by_label(
            self.defaults.mean(mean, responses.centre, responses.doubt), responses.labels, schema.columns
        )
        self.noise = responses.groups[0].parameters["noise"] if self.gaussian else None
        self.log_noise, self.floor = responses.log_noise(self.defaults), NOISE_FLOOR * self.scales.y_sd.square()
        self.form: tuple[str, tuple[int, ...]] | None = None
        """The family and ranks of a kernel that `fit` chose."""
        self.chooses_kernel, self.restarts, self.origin = kernel is None and self.gaussian, True, object()
        self.kernel = by_label(
            self.defaults.kernel(*responses.across(kernel or Matern52())), responses.labels, schema.columns
        )
        self.inducing = self._inducing(inducing)
        self._build()
        if isinstance(X, Tensor):
            vars(self).update(vars(self.to(X.device)))

    @property
    def tasks(self) -> list[Any]:
        return list(self.schema.tasks)

    @property
    def rows(self) -> int:
        """The number of observed values."""
        return self.stream.rows if self.stream else len(self.data)

    @property
    def method(self) -> str:
        if self.inducing is not None:
            return f"{self.inducing.shape[0]} inducing inputs"
        return "exact, Kronecker" if "Kronecker" in type(self.solver()).__name__ else "exact"

    def _inducing(self, inducing: Any) -> Hyper | None:
        if isinstance(inducing, str):
            if inducing != "auto":
                raise ValueError(f'`inducing` is {inducing!r}. Pass a count, the inputs, None or "auto".')
            inducing = self._automatic_inducing()
        if inducing is None:
            if not self.gaussian:
                raise ValueError('`inducing=None` is exact, which needs likelihood="gaussian". Pass a count or "auto".')
            if self.stream:
                raise ValueError('`inducing=None` is exact, which needs all rows in memory. Pass a count or "auto".')
            require_room(self.solver())
            return None
        if isinstance(inducing, Integral | float):
            Z = self.scales.inducing(require_count(inducing, "inducing"))
        else:
            given = inducing.value if isinstance(inducing, Hyper) else inducing
            Z = read_inputs(given, "inducing", self.schema.columns, self.schema.dated)
        return Hyper(Z, Scaled(Z, self.scales.x_sd), fixed=isinstance(inducing, Hyper) or self.covered_by(Z))

    def _automatic_inducing(self) -> int | None:
        if not self.gaussian:
            count = len(self.scales.distinct)
            return count if count <= 300 else 200  # with every input, there is no Z to learn
        operations, size = self.solver().cost()
        if operations <= AFFORDABLE and size <= MAX_EXACT_BYTES and not self.stream:
            return None
        # A collapsed step takes about N M² + T M³ operations.
        limit = min((5e9 / len(self.data)) ** 0.5, (1e9 / len(self.tasks)) ** (1 / 3))
        return 100 * max(2, min(5, round(limit / 100)))

    def covered_by(self, Z: Tensor) -> bool:
        """Whether Z holds every distinct input, where a sparse GP is exact and Z has nothing to learn."""
        distinct = self.scales.distinct
        return len(Z) >= len(distinct) and len(torch.cat([Z.cpu(), distinct]).unique(dim=0)) == len(Z.unique(dim=0))

    def _build(self) -> None:
        self.gp: Any = GP("f", self.kernel, mean=self.mean)
        self.joint: Any = self.gp
        self._order: Tensor | None = None
        if self.inducing is not None:
            self.inducing = self.inducing.to(self.data.X.device)
            self.gp, self.joint = SparseGP("f", self.kernel, self.inducing, mean=self.mean), None
            self.noise_gp = None
            if self.log_noise:
                self.noise_gp = SparseGP("log_noise", self.log_noise[0], self.inducing, mean=self.log_noise[1])
            if self.gaussian and CollapsedGP.fits(self.gp):
                self.joint = CollapsedGP("f", self.kernel, self.inducing, mean=self.mean, tighter=self.tighter)
                self.joint.sites = self.gp.sites  # the two have the same parameters

    def changed(self, **attributes: Any) -> Self:
        """A copy with another completed `kernel`, `noise` or `inducing`, or with some of the `data`."""
        other = copy.copy(self)
        vars(other).update(attributes, sites=Sites())
        other._build()
        return other

    def to(self, device: torch.device) -> Self:
        """This model with its data on `device`, where it then works."""
        return self if self.data.X.device == device else self.changed(data=self.data.to(device))

    def shard(self, team: Team) -> Self:
        """This model with one process's share of the rows."""
        other = copy.copy(self)  # with the same owners of its parameters
        other.data = self.data[self.scales.order[team.rank :: team.size]]
        other._order = torch.arange(len(other.data), device=self.data.X.device)
        return other

    def marginal(self, process: Any = None) -> Marginal:
        """The joint distribution of the training rows at the starting values. It leaves no trace in Pyro."""
        with pyro.poutine.block(), pyro.get_param_store().scope(), torch.random.fork_rng(devices=[]), torch.no_grad():
            return (process or self.joint).marginal(self.data.X, self.data.task, **self._noise_at(self.data))

    def solver(self) -> Any:
        """How an exact GP would treat the training rows, which says what it would cost."""
        marginal = self.marginal(exact := GP("f", self.kernel))
        return exact.solver(marginal.prior, marginal.rows)

    def _noise_at(self, rows: Table, variance: Tensor | None = None) -> dict[str, Any]:
        variance = self._task_noise() if variance is None else variance
        if rows.known_noise is None:
            return {"noise": variance, "by": "task"}
        return {"noise": at_rows(variance, rows.task) + rows.known_noise, "by": "row"}

    def _task_noise(self) -> Tensor:
        assert self.noise is not None
        noise = stacked(self.sites.read("noise", self.noise.to(self.data.X.device)))
        return noise + self.floor.to(noise.device)

    def __call__(self, X: Any = None, task: Any = None, *, batch_size: int | None = None, **beside: Any) -> None:
        """The Pyro model: of the training data, or of y at new rows if `X` is given, with any `exposure` or `trials`.

        `batch_size` scores a random minibatch, for SVI with inducing inputs.
        """
        if X is None:
            self.require_memory("Calling the model")
            return self.run(self.data, batch_size=batch_size)
        rows = self.schema.new_rows(X, task, **beside)[0].to(self.data.X.device)
        if not self.gaussian:
            return self.run(rows)
        noise, data = self._task_noise(), self.data
        f = self.gp() if self.inducing else self.gp.condition(data.X, data.task, data.y, **self._noise_at(data, noise))
        with pyro.plate("data", len(rows)):
            likelihood = self._gaussian(f, rows, noise)
            pyro.sample("y", LogGaussian(likelihood) if self.transform else likelihood)

    def _gaussian(self, f: Any, rows: Table, noise: Tensor | None) -> Gaussian:
        given = self._noise_at(rows, noise)
        return Gaussian(f(rows.X, rows.task), given["noise"], by=given["by"])

    def require_inducing(self) -> None:
        if self.inducing is None:
            raise ValueError("`batch_size` needs inducing inputs, and this model is exact. Pass, say, inducing=200.")

    def require_data(self) -> None:
        """Refuses to be fitted, if it came from a file."""

    def require_memory(self, use: str) -> None:
        self.require_data()
        if self.stream:
            raise ValueError(f"{use} needs all rows in memory, and this model's are on disk. Load them, or use `fit`.")

    def run(
        self, rows: Table, *, batch_size: int | None = None, joint: Any = None, size: int = 0, sharded: bool = False
    ) -> None:
        """The model of `rows`. With a `joint` process, such as the collapsed one, f is integrated out.

        Without one, the rows stand for `size` of them. With one, they may be `sharded` between processes.
        """
        if batch_size is not None:
            self.require_inducing()
        rows = rows.to(device := self.data.X.device)
        if joint or self.inducing is None:
            options = self._noise_at(rows) | ({"sharded": True} if sharded else {})
            pyro.sample("y", (joint or self.joint).marginal(rows.X, rows.task, **options), obs=rows.y)
            return
        noise, parameters = (
            (self._task_noise(), []) if self.gaussian else (None, self.responses.read(self.sites, device))
        )
        f, g, count = self.gp(), self.noise_gp and self.noise_gp(), len(rows)
        batch = torch.arange(count, device=device) if size else None
        if batch_size is not None and require_count(batch_size, "batch_size") < count:
            if self._order is None or self._order.device != device:
                self._order = self.scales.order.to(device)
            batch = self._order[torch.randint(count, (batch_size,), device=device)]  # a plate would shuffle all N rows
        with pyro.plate("data", size or count, subsample=batch, device=device) as batch:
            rows = rows if len(batch) == count else rows[batch]
            if self.gaussian:
                pyro.sample("y", self._gaussian(f, rows, noise), obs=rows.y)
            else:
                pyro.sample("y", self.responses.likelihood(parameters, f, g, rows), obs=rows.y)

    def __repr__(self) -> str:
        size = f"{self.rows:,} observed values, {len(self.tasks)} task(s)"
        return f"MultitaskGP({size}, {self.method}, {self.kernel!r})"
