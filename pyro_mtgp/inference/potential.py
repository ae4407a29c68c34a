"""A Pyro model as a function of one vector, whose gradient does not pay for Pyro's handlers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_uniform
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor

from ..algebra.metric import Array
from ..algebra.tape import Taped
from ..checks import NotFinite
from ..processes.sites import TensorObservations


class ModelPotential:
    """Minus the log density of `model`, which takes no arguments, over its latent sites made unconstrained."""

    def __init__(self, model: Callable[[], Any], init_strategy: Any = init_to_uniform) -> None:
        self.model = TensorObservations()(model)
        with poutine.block():  # Pyro would count plates at a draw from the prior, where the model may well fail
            sites = poutine.trace(InitMessenger(init_strategy)(self.model)).get_trace().nodes.values()
        dims = [frame.dim for site in sites for frame in site.get("cond_indep_stack", ()) if frame.vectorized]
        start, self._potential, self.transforms, _ = initialize_model(
            self.model, max_plate_nesting=-min(dims, default=0), init_strategy=init_strategy
        )
        self.start: dict[str, Tensor] = {name: start[name].detach() for name in sorted(start)}
        self._like = torch.zeros((), dtype=torch.float64, device=next((x.device for x in start.values()), None))
        self.taped = Taped(self._value_and_gradient)

    def flatten(self, point: Mapping[str, Tensor]) -> Array:
        return np.concatenate([point[name].numpy(force=True).ravel() for name in self.start] + [np.zeros(0)])

    def unflatten(self, position: Array | Tensor) -> dict[str, Tensor]:
        """From (..., d)."""
        position = torch.as_tensor(position, device=self._like.device)
        parts = position.split([x.numel() for x in self.start.values()], -1) if self.start else ()
        pairs = zip(self.start.items(), parts, strict=True)
        return {name: part.reshape(position.shape[:-1] + x.shape).to(x.dtype) for (name, x), part in pairs}

    def constrained(self, position: Array | Tensor) -> dict[str, Tensor]:
        return {name: self.transforms[name].inv(value) for name, value in self.unflatten(position).items()}

    def unconstrained(self, values: Mapping[str, Tensor]) -> Array:
        return self.flatten({name: self.transforms[name](values[name]) for name in self.start})

    def _value_and_gradient(self, position: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            value = self._potential(self.unflatten(position := position.detach().requires_grad_()))
            return [value.detach(), torch.autograd.grad(value, position)[0]]

    def __call__(self, position: Array) -> tuple[float, Array]:
        try:
            value, gradient = self.taped(torch.as_tensor(position, device=self._like.device))
        except torch.linalg.LinAlgError, NotFinite:
            return math.inf, np.zeros_like(position)
        return value.item(), gradient.numpy(force=True)


def map_draws(
    function: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    draws: dict[str, Tensor],
    lead: torch.Size,
) -> dict[str, Tensor]:
    """`function` of each draw. The first dimensions, `lead`, count draws."""
    names: list[str] = []

    def flat(*values: Tensor) -> list[Tensor]:
        found = function(dict(zip(draws, values, strict=True)))
        names[:] = found
        return list(found.values())

    run, results = Taped(flat) if lead.numel() > 20 else flat, list[Tensor]()
    with torch.no_grad():
        for index in np.ndindex(*lead):
            parts = run(*(value[index] for value in draws.values()))
            results = results or [part.new_empty(lead + part.shape) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[index] = part
    return dict(zip(names, results, strict=True))
