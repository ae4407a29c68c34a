"""A posterior as a table, and for ArviZ."""

import html
import warnings
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor
lazy import arviz

from ..checks import require_count
from ..likelihoods.base import Likelihood
from ..likelihoods.gaussian import Gaussian, LogGaussian
from ..processes.exact import ExactFunction
from ..processes.function import LatentFunction
from ..processes.latent import Latent
from ..processes.marginal import Marginal
from ..processes.sites import unwrapped
from .diagnosis import convergence
from .quantities import given_u
from .state import seeded

if TYPE_CHECKING:
    from .posterior import Posterior

MOST_PAIRS = 200
MAX_ROW_DRAWS = 50_000_000
"""Each group with a value for every row at every draw takes eight bytes for each."""
PRIOR_DRAWS = 500


def columns(posterior: Posterior, skip_u: bool = False) -> dict[str, Tensor]:
    """Each reported number's draws, (chains, draws), by its name."""
    found = posterior.reported
    shown = {
        name: quantity
        for name, quantity in found.items()
        if not (skip_u and name not in posterior.values and name.endswith(".u"))
    }
    return {label: x.double().cpu() for name, quantity in shown.items() for label, x in quantity.columns(name)}


class Summary(pd.DataFrame):
    """A table that prints the method above itself."""

    def __repr__(self) -> str:
        return f"{self.attrs['method']}\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.attrs['method'])}</p>{pd.DataFrame(self).to_html(max_rows=60)}"


def summary_table(posterior: Posterior) -> pd.DataFrame:
    table = Summary(_figures(posterior))
    table.attrs["method"] = posterior.method
    return table


def _figures(posterior: Posterior) -> pd.DataFrame:
    if not (named := columns(posterior, skip_u=True)):
        return pd.DataFrame({"estimate": []})
    draws = torch.stack(list(named.values()), -1)
    pooled = draws.flatten(0, 1)
    figures = {"estimate": pooled.mean(0)}
    if posterior.draws:
        figures |= {"sd": pooled.std(0), "5%": pooled.quantile(0.05, 0), "95%": pooled.quantile(0.95, 0)}
        if draws.shape[1] >= 4:
            figures |= zip(("ess", "r_hat"), convergence(draws), strict=True)
        held = pooled.amax(0) == pooled.amin(0)
        figures = {key: x.where(~held, pooled[0] if key == "estimate" else torch.nan) for key, x in figures.items()}
    return pd.DataFrame({key: x.numpy() for key, x in figures.items()}, list(named))


def _pointwise(fn: Any, y: Tensor, values: dict[str, Tensor]) -> tuple[Likelihood, Likelihood]:
    """Two likelihoods of each row: one to draw y from, and one to score it by.

    An exact GP has no u, so a row is scored given the other rows (Bürkner et al. 2021).
    """
    if not isinstance(fn, Marginal):
        return fn, fn
    rows = fn.rows
    if f"{fn.process.name}.u" in values:
        f: Any = LatentFunction([given_u(fn.process, fn.prior, values)], rows.X.shape[1])  # type: ignore[arg-type]
    else:
        f = fn.condition(y)
    latent: Latent = f(rows.X, rows.task)
    scored = f.leave_one_out() if isinstance(f, ExactFunction) else latent
    return Gaussian(latent, rows.noise, by="row"), Gaussian(scored, rows.noise, by="row")


def _unmasked(score: Tensor, site: dict[str, Any]) -> Tensor:
    """The scores of the rows that count as data."""
    masks = [torch.as_tensor(mask) for mask in (site["mask"], getattr(site["fn"], "_mask", None)) if mask is not None]
    return score[reduce(torch.logical_and, masks).expand_as(score)] if masks else score


def _row_groups(posterior: Posterior, prior: bool = False) -> dict[str, dict[str, Tensor]]:
    """The groups that have a value for each row. For draws from the `prior`, only its predictive."""
    logged = getattr(posterior.model, "transform", None) == "log"

    def at_draw(trace: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {}
        for name in posterior.observed:
            fn, y = unwrapped(trace.nodes[name]["fn"]), trace.nodes[name]["value"]
            if not isinstance(fn, Likelihood | Marginal):
                drawn, score = trace.nodes[name]["fn"].sample(), trace.nodes[name]["fn"].log_prob(y)
            elif prior and isinstance(fn, Marginal) and f"{fn.process.name}.u" not in values:
                drawn = fn.sample()
            else:
                draw_from, scored = _pointwise(fn, y := fn.observed(y), values)
                drawn = draw_from.sample()
                if not prior:
                    score = LogGaussian(scored).log_predictive(y.exp()) if logged else scored.log_predictive(y)
            found[f"{'prior' if prior else 'posterior'}_predictive/{name}"] = posterior.as_given(drawn.double())
            if not prior:
                found[f"log_likelihood/{name}"] = _unmasked(score, trace.nodes[name])
        return found

    groups: dict[str, dict[str, Tensor]] = {}
    for key, value in posterior.over_draws(at_draw, random=True).items():
        groups.setdefault(key.partition("/")[0], {})[key.partition("/")[2]] = value
    return groups


def _from_prior(posterior: Posterior, count: int) -> Posterior:
    """Draws of every latent site from its prior. What is learned or held stays at its fit."""
    held = {name: value for name, value in posterior.trained.points.items() if name in posterior.held}
    with posterior.running():
        program = poutine.condition(posterior.program, held)
        traces = (poutine.trace(program).get_trace(*posterior.args, **posterior.kwargs) for _ in range(count))
        each = [{name: t.nodes[name]["value"] for name in posterior.trained.points} for t in traces]
    draws = {name: torch.stack([values[name] for values in each])[None] for name in each[0]}
    for name, u in posterior.draws.items():
        if name not in draws:
            draws[name] = u.new_empty(1, count, u.shape[-1]).normal_()
    return posterior.with_draws(draws, (1, count))


def _flat(labels: list[Any]) -> list[Any]:
    return [str(label) if isinstance(label, tuple) else label for label in labels]


def arviz_data(posterior: Posterior, count: int) -> Any:
    loaded, at_hand = posterior.loaded, posterior.has_rows and not getattr(posterior.model, "stream", None)
    with seeded(0):
        if posterior.run is None and posterior.has_rows:
            shape = (1, require_count(count, "draws"))
            draws = {name: q.sample(shape) for name, q in posterior.trained.beliefs.items()}
            posterior = posterior.sampled(draws, shape)
        prior = None if loaded else _from_prior(posterior, min(PRIOR_DRAWS, posterior.shape.numel()))
        named = {"posterior": posterior.quantities} | ({"prior": prior.quantities} if prior else {})
        groups = {group: {name: q.values for name, q in own.items()} for group, own in named.items()}
        observed = posterior.observed if at_hand else {}
        if at_hand:
            groups["observed_data"] = {name: posterior.as_given(y) for name, y in observed.items()}
        if 0 < (size := sum(y.numel() for y in observed.values()) * posterior.shape.numel()) <= MAX_ROW_DRAWS:
            groups |= _row_groups(posterior) | (_row_groups(prior, prior=True) if prior else {})
        elif size:
            warnings.warn(
                f"Rows times draws exceed {MAX_ROW_DRAWS:,}, so the log likelihood and predictive draws are left out. "
                "For those, take fewer `draws`.",
                stacklevel=3,
            )
    if posterior.run is not None:
        groups["sample_stats"] = posterior.run.statistics
    dims = {name: list(q.labels) for name, q in named["posterior"].items()}
    coords = {dim: _flat(ticks) for q in named["posterior"].values() for dim, ticks in q.labels.items()}
    if table := hasattr(posterior.model, "schema") and at_hand:
        dims["y"], coords["row"] = ["row"], list(range(len(posterior.model.data)))
    arrays = {group: {name: x.cpu().numpy().copy() for name, x in own.items()} for group, own in groups.items()}
    if table:
        tasks = np.array(_flat(posterior.tasks))[posterior.model.data.task.cpu().numpy()]
        arrays["constant_data"], dims["row_task"] = {"row_task": tasks}, ["row"]
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**arrays, dims=dims, coords=coords)
    return arviz.from_dict(arrays, dims=dims, coords=coords)
