"""A probit model with u integrated out by EP or mean field, as a Pyro model of all else."""

import copy
from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..algebra.linalg import lower_root
from ..likelihoods.classes import Probit
from ..processes.induced import MAX_FACTOR_ELEMENTS, require_factor_fits
from ..processes.variational import WhitenedNormal
from .labelled import Labelled
from .mean_field import MeanField
from .propagation import ExpectationPropagation

METHODS: dict[str, Callable[[], MeanField | ExpectationPropagation]] = {
    "mean_field": MeanField,
    "ep": ExpectationPropagation,
}


class Integrated:
    """`model` takes no arguments, and `trace` is one run of it without a guide."""

    def __init__(self, model: Callable[[], Any], trace: Any, method: str) -> None:
        self.model, self.solver, asked = model, METHODS[method](), f'`method="{method}"`'
        remedy = 'The default, method="svi", has no such limit.'
        gps = [site["infer"]["gp"] for _, site in trace.iter_stochastic_nodes() if "gp" in site["infer"]]
        observed = [trace.nodes[name] for name in trace.observation_nodes]
        observed = [site for site in observed if not site["infer"].get("_deterministic")]
        if len(observed) != 1 or type(observed[0]["fn"]) is not Probit or observed[0]["mask"] is not None:
            found = ", ".join(type(site["fn"]).__name__ for site in observed) or "nothing"
            raise ValueError(
                f'{asked} serves one unmasked site of Probit labels (likelihood="bernoulli"), '
                f"but this model observes {found}. {remedy}"
            )
        if len(gps) != 1 or len(observed[0]["fn"].f.sources) != 1:
            raise ValueError(f"{asked} serves one SparseGP, but this model has {len(gps)}. Add their kernels. {remedy}")
        (site,), (self.gp,) = observed, gps
        if torch.as_tensor(site["scale"]).ne(1).any():
            raise ValueError(f"{asked} needs all rows at once, so drop `subsample_size` and any scaling. {remedy}")
        if site["fn"].batch_shape.numel() * len(self.gp.layout) * self.gp.M > MAX_FACTOR_ELEMENTS:
            raise ValueError(
                f"{asked} holds a value for each row and inducing input, and the limit is {MAX_FACTOR_ELEMENTS:,}. "
                f"Use fewer `inducing` inputs. {remedy}"
            )
        require_factor_fits(1, self.gp.num_latent * self.gp.M, f"Use fewer `inducing` inputs. {remedy}")
        self.site, self._zeros = site["name"], torch.zeros_like(trace.nodes[self.gp.site]["value"])

    def _rows(self) -> tuple[Labelled, Tensor]:
        with poutine.block(hide=[self.gp.site, self.site]):
            site = (
                poutine.trace(poutine.condition(self.model, {self.gp.site: self._zeros})).get_trace().nodes[self.site]
            )
        labels = site["fn"].observed(site["value"])
        return Labelled.at(site["fn"].f, labels), labels

    def __call__(self) -> None:
        rows, labels = self._rows()
        before = copy.copy(self.solver)
        self.solver.settle(rows, 1e-3)
        if before.converged and not self.solver.converged:  # its value means nothing, so the optimiser must step back
            self.solver = before
            raise torch.linalg.LinAlgError(f"{before.name} does not converge at these hyperparameters.")
        pyro.sample(self.site, dist.Delta(labels, self.solver.objective(rows), event_dim=1), obs=labels)

    def posterior(self) -> tuple[float, WhitenedNormal]:
        """The method's objective, and its Gaussian over the whitened u."""
        rows, _ = self._rows()
        self.solver.settle(rows, 1e-6)
        mean, root = self.solver.posterior(rows)
        return float(self.solver.objective(rows)), WhitenedNormal(mean[None], lower_root(root)[None])
