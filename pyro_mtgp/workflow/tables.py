"""The posterior of a `MultitaskGP`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..likelihoods.base import Likelihood
from ..likelihoods.gaussian import LogGaussian
from ..processes.function import LatentFunction
from ..processes.sites import distribution_at
from .classes import Labels
from .columns import require_aligned
from .model import modelled
from .posterior import Posterior
from .prediction import Prediction, chosen_draws


class TablePosterior(Posterior):
    """The posterior of a `MultitaskGP`, in its data's labels and units."""

    @cached_property
    def method(self) -> str:
        return f"{self.model.method}, {self.model.kernel!r}"

    @cached_property
    def tasks(self) -> list[Any]:
        return self.model.tasks

    @property
    def latent_tasks(self) -> list[Any]:
        """The labels of `task_correlation`: those of `tasks`, with a multiclass task once for each class."""
        return list(self.model.responses.labels)

    def _objective(self) -> float:
        if not self.model.stream:
            return super()._objective() - (float(self.model.data.y.sum()) if self.model.transform else 0.0)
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

    def _in_units(self, component: Any, count: int, task: Tensor, index: Any = None) -> Prediction:
        def logged(draw: int, use: Callable[[Likelihood], Any]) -> Any:
            return component(draw, lambda on_logs: use(LogGaussian(on_logs)))

        schema = self.model.schema

        def read(y: Any) -> Tensor:
            require_aligned(X=None if index is None else pd.Series(0, index), y=y)
            return schema.outputs(y, task)

        labels = Labels(read, task, schema.classes, self.tasks, index)
        return Prediction(logged if self.model.transform else component, count, tuple(task.shape), labels)

    def predict(  # type: ignore[override]
        self,
        X: Any,
        task: Any = None,
        *,
        given: Any = None,
        known_noise: Any = None,
        exposure: Any = None,
        trials: Any = None,
    ) -> Prediction:
        """y at new rows. `task` is a label for each row or one for all. Without it, wide data gets a column a task.

        With Gaussian noise, `given` holds fresh readings to condition on, with no refit: (X, y, task), or (X, y) for
        wide data, and then any known noise.
        """
        rows, shape = self.model.schema.new_rows(X, task, known_noise=known_noise, exposure=exposure, trials=trials)
        component = partial(self._component, "y", (rows,), {}, None if given is None else self._readings(given))
        index = next((x.index for x in (X, task) if isinstance(x, pd.Series | pd.DataFrame)), None)
        return self._in_units(component, self._count, rows.task.view(shape), index)

    def _readings(self, given: Any) -> Any:
        if not self.model.gaussian:
            raise ValueError(
                '`given` needs likelihood="gaussian". For any other, refit with fit(model, init=posterior).'
            )
        if not (isinstance(given, tuple | list) and 2 <= len(given) <= 4):
            raise ValueError("`given` must be (X, y, task), or (X, y) for wide data or a single task.")
        X, y, task, known_noise = (*given, None, None)[:4]
        try:
            rows = self.model.schema.new_rows(X, task, y, known_noise=known_noise)[0]
            return ((modelled(rows, [], self.model.transform),), {}) if len(rows) else None
        except ValueError as error:
            raise ValueError(f"In `given`: {error}") from None

    def leave_one_out(self, site: str | None = None) -> Prediction:
        return self._in_units(partial(self._left_out, "y"), 1, self.model.data.task.cpu())

    def draw_functions(self, count: int) -> Callable[..., Tensor]:
        """Draws whole latent functions, as a map from (X, task) to (count, ...) that is differentiable in X."""
        chosen, order = chosen_draws(self._count, count), torch.randperm(count)
        functions = [self.function(draw).draw_functions(n) for draw, n in chosen]

        def evaluate(X: Any, task: Any = None) -> Tensor:
            rows, shape = replace(self.model.schema, takes={}, constants={}).new_rows(X, task)
            outputs = self.model.responses.outputs(rows.task)
            X = X.reshape(len(X), -1) if isinstance(X, Tensor) else rows.X  # a tensor keeps its graph
            X = X.repeat_interleave(outputs.numel() // len(X), 0)
            values = torch.cat([f(X, outputs.flatten()) for f in functions])[order]
            return values.reshape(count, *shape, *outputs.shape[1:])

        return evaluate
