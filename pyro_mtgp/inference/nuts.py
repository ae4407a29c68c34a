"""The No-U-Turn sampler, as a kernel for Pyro's MCMC."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from pyro.infer.autoguide.initialization import init_to_uniform
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from ..algebra.adaptation import Adaptation, cloud, has_moved, local_metric, metric_of
from ..algebra.trajectory import Point, Trajectory
from ..checks import require_count, require_share
from .potential import ModelPotential


class NUTS(MCMCKernel):
    """Takes the place of Pyro's own NUTS in `MCMC`, for any model, and is what `sample` uses.

    It replays the potential from a tape, and estimates a low-rank mass matrix from gradients as well as draws.
    `statistics` holds those of the last draw, under ArviZ's names.
    """

    initial_params: dict[str, Tensor] | None = None

    def __init__(
        self,
        model: Callable[..., Any] | ModelPotential,
        *,
        target_accept_prob: float = 0.8,
        max_tree_depth: int = 8,
        init_strategy: Any = init_to_uniform,
    ) -> None:
        require_share(target_accept_prob, "target_accept_prob")
        self.model, self.init_strategy, self.target = model, init_strategy, target_accept_prob
        self.max_tree_depth = require_count(max_tree_depth, "max_tree_depth")
        self.earlier: Sequence[Point] = ()
        """Draws from a pilot run, which give the first mass matrix."""

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.model, ModelPotential):
            self.potential = self.model
        else:
            self.potential = ModelPotential(partial(self.model, *args, **kwargs), self.init_strategy)
        self.transforms, self.initial_params = self.potential.transforms, self.initial_params or self.potential.start
        if not (found := cloud(self.potential, [self.potential.flatten(self.initial_params)] * 2)):
            raise ValueError("`model` has no finite density or gradient where the chain starts. Check its priors.")
        if not math.isclose(found[0].potential, found[-1].potential, rel_tol=1e-6, abs_tol=1e-6):
            raise ValueError(
                "`model` has a density that changes at random, as with dropout. Call eval() on its modules."
            )
        self.point, self.rng = found[0], np.random.default_rng(torch.randint(2**62, (2,)).tolist())
        piloted = has_moved(self.earlier)
        metric = metric_of(self.earlier) if piloted else local_metric(self.potential, self.point, self.rng)
        self.adaptation = Adaptation(metric, warmup_steps, self.target, self.earlier)
        self.statistics: dict[str, float] = {}
        self._kept: list[dict[str, float]] = []

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        tuned = self.adaptation
        with np.errstate(all="ignore"):  # an overflow is a divergence
            trajectory = Trajectory(self.potential, tuned.metric, tuned.step_size, self.rng)
            self.point, self.statistics = trajectory.draw(self.point, self.max_tree_depth)
        if tuned.done < tuned.warmup:
            tuned.update(self.point, self.statistics["acceptance_rate"])
        else:
            self._kept.append(self.statistics)
        return self.potential.unflatten(self.point.position)

    def logging(self) -> OrderedDict[str, str]:
        return OrderedDict([("step size", f"{self.adaptation.step_size:.2e}")])

    def diagnostics(self) -> dict[str, Any]:
        columns = {name: [draw[name] for draw in self._kept] for name in self.statistics}
        return columns | {"divergences": [i for i, draw in enumerate(self._kept) if draw["diverging"]]}

    def cleanup(self) -> None:
        self.initial_params = None
