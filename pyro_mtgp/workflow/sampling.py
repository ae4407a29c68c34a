"""`sample`: the free-form posterior, by Pyro's NUTS."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer import MCMC, NUTS
from torch import Tensor
from torch.distributions import biject_to

from ..checks import require_count
from ..processes.sites import TensorObservations, all_rows
from .fitting import fit
from .model import MultitaskGP
from .posterior import Posterior
from .state import copied, seeded

MAX_DENSE_MASS = 60
"""Beyond this many coordinates, a short warm-up cannot estimate a dense mass matrix."""


def sample(
    model: Callable[..., Any],
    *args: Any,
    chains: int = 2,
    warmup: int = 500,
    draws: int = 500,
    seed: int = 0,
    init: Posterior | None = None,
    target_accept: float = 0.8,
    max_tree_depth: int = 8,
    progress: bool = True,
    **kwargs: Any,
) -> Posterior:
    """Samples every latent site of a `MultitaskGP`, or of any Pyro model that uses our primitives, on all rows.

    It first calls `fit`, whose options it takes too, unless `init` is such a fit.
    The chains start near that fit, and what is learned
    rather than sampled stays where the fit left it: the result's `held` lists those. Where the fit was
    collapsed, NUTS moves the hyperparameters alone, and u is integrated out exactly.
    """
    for name, count in {"chains": chains, "draws": draws, "max_tree_depth": max_tree_depth}.items():
        require_count(count, name)
    require_count(warmup, "warmup", least=0)
    if not 0 < target_accept < 1:
        raise ValueError(f"`target_accept` must lie between 0 and 1, but is {target_accept!r}.")
    if init is None:
        init = fit(model, *args, seed=seed, progress=progress, **kwargs)
    elif not isinstance(init, Posterior) or getattr(init.model, "origin", init.model) != getattr(
        model, "origin", model
    ):
        raise ValueError("`init` must be the result of `fit` or `sample` for this same model.")
    elif isinstance(model, MultitaskGP) and (args or kwargs):
        raise TypeError(f"With `init` and a MultitaskGP, `sample` takes no more arguments, but got {[*args, *kwargs]}.")
    elif args or kwargs:
        init = type(init)(init.model, init.program, copied(args), copied(kwargs), init.trained)
    sites = dict(init.trained.guide_trace.iter_stochastic_nodes())
    if not sites:
        raise ValueError("`model` has nothing to sample. Give its hyperparameters priors, or use `fit`.")
    program = TensorObservations()(partial(init.program, *init.args, **init.kwargs))
    results, diverged = [], torch.zeros(chains, draws).bool()
    with init.restored(), all_rows(), seeded(seed), _frozen():
        priors = pyro.poutine.trace(pyro.poutine.replay(program, init.trained.guide_trace)).get_trace().nodes
        for chain in range(chains):
            start = {name: _near(site, priors[name]["fn"]) for name, site in sites.items()}
            kernel = NUTS(
                program,
                full_mass=sum(x.numel() for x in start.values()) <= min(MAX_DENSE_MASS, warmup / 5),
                target_accept_prob=target_accept,
                max_tree_depth=max_tree_depth,
            )
            mcmc = MCMC(kernel, draws, warmup, initial_params=start, disable_progbar=not progress)
            mcmc.run()
            results.append(mcmc.get_samples())
            diverged[chain, mcmc._diagnostics[0]["divergences"]] = True
    if diverged.float().mean() > 0.01:
        warnings.warn(
            f"{int(diverged.sum())} of {diverged.numel()} draws followed a divergence, so they may be biased. "
            "Raise `target_accept`, say to 0.95, or tighten the priors.",
            stacklevel=2,
        )
    stacked = {name: torch.stack([result[name] for result in results]) for name in sites}
    return type(init)(init.model, init.program, init.args, init.kwargs, init.trained, stacked, diverged)


def _near(site: dict[str, Any], prior: Any) -> Tensor:
    """An unconstrained start: a draw from q(u), or a point estimate moved a little."""
    if "q" in site["infer"]:
        return site["fn"].sample().to(prior.mean.dtype)
    start = biject_to(prior.support).inv(site["value"].to(prior.sample().dtype))
    return start + 0.05 * torch.randn_like(start)


@contextmanager
def _frozen() -> Iterator[None]:
    """Spares the sampler the gradients of what it holds."""
    params = [p for _, p in pyro.get_param_store().named_parameters() if p.requires_grad]
    try:
        for p in params:
            p.requires_grad_(False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* was not registered in the param store")
            yield
    finally:
        for p in params:
            p.requires_grad_(True)
