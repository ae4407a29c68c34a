"""`fit`: variational inference, or type-II maximum likelihood, with nothing to tune."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import require_count
from ..devices import on, read_device
from ..inference.integrated import METHODS
from .model import MultitaskGP
from .posterior import Posterior, TablePosterior
from .search import choose_kernel, warm_start
from .state import copied, seeded
from .training import Trained, train, train_integrated

MAX_COLLAPSED_ROWS = 50_000
MAX_FULL_BATCH_ROWS = 3_000


def fit(
    model: Callable[..., Any],
    *args: Any,
    method: str = "svi",
    seed: int = 0,
    batch_size: int | None = None,
    coupled: bool | None = None,
    max_steps: int = 10_000,
    device: Any = None,
    progress: bool = True,
    **kwargs: Any,
) -> Posterior:
    """Fits a `MultitaskGP`, or any Pyro model that uses our primitives, called with `args` and `kwargs`.

    Each q(u) is Gaussian, and all else gets a point estimate. The model, its modules and Pyro's
    param store are left as they were: the result holds the fitted values.

    Args:
        method: "svi" maximises the ELBO, for any likelihood. For probit labels on all rows there are also
            "mean_field" (VarDTC with mean field) and "ep" (expectation propagation on the FITC prior).
        seed: Sets the minibatches, and anything else that is random.
        batch_size: Rows in a minibatch of a `MultitaskGP`. By default it is chosen from the size of
            the data. Other models choose for themselves, with a plate's `subsample_size`.
        coupled: As in `AutoSVGP`.
        max_steps: Where to stop, with a warning, if the fit has not converged.
        device: Where to work, such as "cuda". By default it is where the data is. Results are on it too.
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
    if method not in ("svi", *METHODS):
        raise ValueError(f"`method` is {method!r}. Pass one of {['svi', *METHODS]}.")
    if method != "svi" and (batch_size is not None or coupled is False):
        raise ValueError(
            f'`method="{method}"` takes all rows at once, and couples all latent functions. '
            'Leave out `batch_size` and `coupled`, or use method="svi".'
        )
    arrays = [model.data.X] if isinstance(model, MultitaskGP) else [*args, *kwargs.values()]
    device = read_device(device or next((x.device for x in arrays if isinstance(x, Tensor) and not x.is_cpu), None))
    with seeded(seed), tqdm(desc="fit", unit=" steps", disable=not progress) as bar, pyro.poutine.block():

        def report(steps: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
            bar.update(steps)

        def run(program: Callable[[], Any], restarts: bool = True) -> Trained:
            with on(device):
                if method == "svi":
                    return train(program, max_steps, report, coupled, restarts)
                return train_integrated(program, method, max_steps, report)

        if isinstance(model, MultitaskGP):
            if method != "svi" and model.responses.names != {"bernoulli"}:
                raise ValueError(
                    f'`method="{method}"` serves likelihood="bernoulli" alone. For any other, use method="svi".'
                )
            model = model.to(device)
            batch_size = _batch_size(model, batch_size) if method == "svi" else None
            bar.set_description("choosing a kernel" if model.chooses_kernel else "starting")
            model = choose_kernel(model, report) if model.chooses_kernel else warm_start(model, report)
            bar.set_description(f"fit ({model.method}{f', batches of {batch_size}' if batch_size else ''})")
            # With Gaussian noise and all rows the optimal q(u) is known, so the fit need not search for it.
            program = partial(model.run, joint=None if batch_size else model.joint)
            trained = run(partial(program, model.data, batch_size=batch_size), model.restarts)
            posterior: Posterior = TablePosterior(model, program, (model.data,), {}, trained)
        else:
            with on(device):
                args, kwargs = copied(args), copied(kwargs)
            trained = run(partial(model, *args, **kwargs))
            posterior = Posterior(model, model, args, kwargs, trained)
    if not trained.converged:
        warnings.warn(f"The fit had not converged after {max_steps} steps. Raise `max_steps`.", stacklevel=2)
    return posterior


def _batch_size(model: MultitaskGP, asked: int | None) -> int | None:
    """None for all rows at once."""
    rows = len(model.data)
    if asked is not None:
        model.require_inducing()
        return min(rows, require_count(asked, "batch_size"))
    if model.inducing is None or rows <= (MAX_COLLAPSED_ROWS if model.joint else MAX_FULL_BATCH_ROWS):
        return None
    # Below about ten rows for each inducing input, a step's M³ work outweighs its rows.
    return min(rows // 2, max(1000, 10 * model.inducing.shape[0]))
