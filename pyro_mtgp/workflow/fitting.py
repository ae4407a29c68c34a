"""`fit`: variational inference, or type-II maximum likelihood, with nothing to tune."""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import require_count
from ..devices import on, read_device
from ..inference.integrated import METHODS
from .checkpoint import Checkpoint
from .model import MultitaskGP
from .posterior import Posterior
from .search import Interrupted, choose_kernel, rehearsed
from .state import copied, seeded
from .stream import Feed
from .tables import TablePosterior
from .team import Team
from .training import Trained, train, train_integrated
from .warm import Earlier, continued

MAX_COLLAPSED_ROWS = 50_000
MAX_FULL_BATCH_ROWS = 3_000


def fit(
    model: Callable[..., Any],
    *args: Any,
    method: str = "svi",
    seed: int = 0,
    init: Posterior | None = None,
    batch_size: int | None = None,
    coupled: bool | None = None,
    max_steps: int = 10_000,
    device: Any = None,
    checkpoint: Any = None,
    distributed: bool = True,
    progress: bool = True,
    **kwargs: Any,
) -> Posterior:
    """Fits a `MultitaskGP`, or any Pyro model that uses our primitives, called with `args` and `kwargs`.

    Each q(u) is Gaussian, and all else gets a point estimate. The model, its modules and Pyro's
    param store are left as they were: the result holds the fitted values. Ctrl-C returns the fit so far.

    Args:
        method: "svi" maximises the ELBO, for any likelihood. For probit labels on all rows there are also
            "mean_field" (VarDTC with mean field) and "ep" (expectation propagation on the FITC prior).
            "collapsed" keeps a `MultitaskGP` with Gaussian noise to the collapsed bound, however many its rows.
        seed: Sets the minibatches, and anything else that is random.
        init: An earlier posterior to start from. `model` may have more rows or more tasks than it had.
        batch_size: Rows in a minibatch of a `MultitaskGP`. By default it is chosen from the size of
            the data. Other models choose for themselves, with a plate's `subsample_size`.
        coupled: As in `AutoSVGP`.
        max_steps: Where to stop, with a warning, if the fit has not converged.
        device: Where to work, such as "cuda". By default it is where the data is. Results are on it too.
        checkpoint: A file in which to keep the optimiser's state. If it exists, the fit goes on from there.
        distributed: Whether processes that torchrun started share this fit. All of them must then call it.
        progress: Whether to show a progress bar.
    """
    require_count(max_steps, "max_steps")
    if not callable(model):
        raise TypeError(f"`model` must be a MultitaskGP or a Pyro model, but is a {type(model).__name__}.")
    table = isinstance(model, MultitaskGP)
    if table and (args or kwargs):
        raise TypeError(
            f"A MultitaskGP holds its own data, so `fit` takes no more arguments, but got {[*args, *kwargs]}."
        )
    if batch_size is not None and not table:
        raise ValueError(
            "`batch_size` is for a MultitaskGP. In your own model, give the data plate a `subsample_size`."
        )
    if method not in (known := ["svi", "collapsed", *METHODS]):
        raise ValueError(f"`method` is {method!r}. Pass one of {known}.")
    if method != "svi" and (batch_size is not None or coupled is False):
        raise ValueError(
            f'`method="{method}"` takes all rows at once, and couples all latent functions. '
            'Leave out `batch_size` and `coupled`, or use method="svi".'
        )
    if method == "collapsed" and not (isinstance(model, MultitaskGP) and model.joint and model.inducing):
        raise ValueError('`method="collapsed"` is for a MultitaskGP with Gaussian noise and inducing inputs.')
    if not isinstance(init, Posterior | None):
        raise TypeError(f"`init` must be the result of `fit`, `sample` or `load`, but is a {type(init).__name__}.")
    if isinstance(model, MultitaskGP):
        model.require_data()
    team = Team.join() if distributed else Team()
    arrays = [model.data.X] if isinstance(model, MultitaskGP) else [*args, *kwargs.values()]
    device = device or next((x.device for x in arrays if isinstance(x, Tensor) and not x.is_cpu), None)
    device, saved = read_device(team.device(device)), Checkpoint(checkpoint, team)
    quiet = not progress or team.rank > 0
    with seeded(seed), tqdm(desc="fit", unit=" steps", disable=quiet) as bar, pyro.poutine.block():
        plan = _Plan(method, max_steps, coupled, device, team, saved, bar)
        if isinstance(model, MultitaskGP):
            posterior: Posterior = _fit_table(model.to(device), batch_size, plan, init)
        else:
            with on(device):
                args, kwargs = copied(args), copied(kwargs)
            plan = replace(plan, earlier=Earlier.of(init) if init else None)
            posterior = Posterior(model, model, args, kwargs, plan.run(partial(model, *args, **kwargs)))
    if posterior.trained.interrupted:
        warnings.warn("Interrupted: this is the fit so far. To go on, pass it to `fit` as `init`.", stacklevel=2)
    elif not posterior.trained.converged:
        warnings.warn(
            f"The fit had not converged after {posterior.history[-1][0]} steps. Raise `max_steps`.", stacklevel=2
        )
    return posterior


@dataclass(frozen=True, eq=False)
class _Plan:
    method: str
    steps: int
    coupled: bool | None
    device: torch.device
    team: Team
    checkpoint: Checkpoint
    bar: Any
    earlier: Earlier | None = None

    def report(self, steps: int, loss: float) -> None:
        self.bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
        self.bar.update(steps)

    def run(self, program: Callable[[], Any], restarts: bool = True, feed: Feed | None = None) -> Trained:
        with on(self.device):
            if self.method in METHODS:
                return train_integrated(program, self.method, self.steps, self.report, self.checkpoint, self.earlier)
            options: Any = {"team": self.team, "feed": feed, "checkpoint": self.checkpoint}
            return train(program, self.steps, self.report, self.coupled, restarts, earlier=self.earlier, **options)


def _fit_table(model: MultitaskGP, batch_size: int | None, plan: _Plan, init: Posterior | None) -> TablePosterior:
    team = plan.team
    if plan.method in METHODS and model.responses.names != {"bernoulli"}:
        raise ValueError(
            f'`method="{plan.method}"` serves likelihood="bernoulli" alone. For any other, use method="svi".'
        )
    if plan.method != "svi":
        model.require_memory(f'`method="{plan.method}"`')
    if team.size > 1:
        digests = [zlib.crc32(column.cpu().contiguous().numpy().data) for column in model.data.columns.values()]
        team.require_same([model.rows, model.tasks, digests], "data")
    batch_size = _batch_size(model, batch_size, team) if plan.method == "svi" else None
    plan.bar.set_description("choosing a kernel" if model.chooses_kernel else "starting")
    interrupted = False
    if init is None:
        try:
            model = (choose_kernel if model.chooses_kernel else rehearsed)(model, plan.report)
        except KeyboardInterrupt as stop:  # q(u) still has to see the data
            init, interrupted = stop.args[0] if isinstance(stop, Interrupted) else None, True
            model = model.changed(restarts=False)
            plan = replace(plan, steps=30 if batch_size else 0, checkpoint=Checkpoint())
    if init is not None:
        model, earlier = continued(model, init)
        plan = replace(plan, earlier=earlier)
    plan.bar.set_description(f"fit ({model.method}{f', batches of {batch_size}' if batch_size else ''})")
    # With Gaussian noise and all rows the optimal q(u) is known, so the fit need not search for it.
    program, feed = partial(model.run, joint=None if batch_size else model.joint), None
    share = batch_size and -(-batch_size // team.size)
    if model.stream and share:
        with seeded(team.seed(int(torch.randint(2**40, (), device="cpu")))):
            feed = Feed(model.stream, share, team, plan.device)
        own = partial(program, feed.batch, size=model.rows)
    elif team.size > 1 and model.inducing and plan.method not in METHODS and (share or model.joint):
        shard = model.shard(team)
        options: Any = {"batch_size": share, "size": team.size * len(shard.data)} if share else {"joint": shard.joint}
        own = partial(shard.run, shard.data, sharded=not share, **options)
    else:
        own = partial(program, model.data, batch_size=batch_size)
    trained = plan.run(own, model.restarts, feed)
    return TablePosterior(
        model, program, (model.data,), {}, replace(trained, interrupted=True) if interrupted else trained
    )


def _batch_size(model: MultitaskGP, asked: int | None, team: Team) -> int | None:
    """None for all rows at once."""
    if asked is not None:
        model.require_inducing()
        return min(model.rows, require_count(asked, "batch_size"))
    most = 0 if model.stream else MAX_COLLAPSED_ROWS * team.size if model.joint else MAX_FULL_BATCH_ROWS
    if model.inducing is None or model.rows <= most:
        return None
    # Below about ten rows for each inducing input, a step's M³ work outweighs its rows.
    return min(model.rows // 2, max(1000, 10 * model.inducing.shape[0]) * team.size)
