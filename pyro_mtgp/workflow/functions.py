"""A function of the user's as the likelihood of a `MultitaskGP`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch

from ..checks import holds
from ..kernels.hyper import Hyper, signed_as_it_starts
from ..likelihoods.base import Likelihood, NotLatent
from ..likelihoods.expected import Expected
from ..processes.latent import Latent, floored
from .data import Table
from .families import Family, users_family


def read_function(
    function: Callable[..., Any], rows: Table, num_tasks: int, given: dict[str, Any]
) -> tuple[Family, dict[str, Hyper]]:
    """Its family, and those of the `given` parameters that it takes. It may be written for latent values or tensors."""
    parameters = {
        name: signed_as_it_starts(given[name], name) for name in inspect.signature(function).parameters if name in given
    }
    values = {name: parameter.value for name, parameter in parameters.items()}

    def on_tensors(f: Latent, **values: Any) -> Likelihood:
        return Expected(partial(function, **values), f)

    def fit_at(f: torch.Tensor) -> torch.Tensor:
        """The log density of y, given that f has these values."""
        given = likelihood(Latent(f, floored(0 * f), [], rows.task, num_tasks, f.dtype), **values)
        if not isinstance(given, Likelihood):
            raise TypeError(f"`likelihood` must return a distribution, but returned a {type(given).__name__}.")
        return given.expected_log_prob(given.observed(rows.y, "y")).sum()

    with pyro.poutine.block(), pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.no_grad():
        with torch.random.fork_rng(devices=[]), pyro.poutine.trace() as tracer:
            likelihood = function if _takes_latent(partial(function, **values), rows) else on_tensors
        for name in tracer.trace.stochastic_nodes:
            raise ValueError(
                f'`likelihood` samples "{name}", which would take a value for each row. Make it an argument '
                f'of the function, and pass its prior as parameters={{"{name}": prior}}.'
            )
        # With an identity link, y fits best with f at y itself.
        y, step = rows.y, 0.1 * (rows.y - rows.y.mean()).abs().mean()
        itself = len(y) > 0 and holds(fit_at(y) > torch.stack([fit_at(other) for other in (0 * y, y - step, y + step)]))
    return users_family(likelihood, itself), parameters


def _takes_latent(function: Callable[[Any], Any], rows: Table) -> bool:
    try:
        function(rows.y.new_zeros(1))
    except NotLatent:
        return True
    return False
