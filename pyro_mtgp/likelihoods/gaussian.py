"""Gaussian noise, in closed form."""

from typing import Any, Literal

import pyro.distributions as dist
import torch
from torch import Tensor

from ..algebra.quadrature import LOG_2PI
from ..checks import as_tensor, holds, require_rows
from ..processes.latent import Latent
from .expected import Likelihood, require_latent

By = Literal["row", "task"] | None


def noise_by_row(variance: Any, name: str, task: Tensor, num_tasks: int, by: By) -> Tensor:
    """A noise variance that broadcasts against the rows: (), (..., 1) or (..., N)."""
    variance, rows = as_tensor(variance, name), len(task)
    # A sampler's proposal may underflow to zero or overflow, which is a divergence and no error.
    if not holds(~(variance < 0) if variance.requires_grad else (variance > 0) & variance.isfinite()):
        raise ValueError(f"`{name}` must be positive and finite. It is a variance, in the squared units of y.")
    if by not in (None, "row", "task"):
        raise ValueError(f'`by` must be "row" or "task", but is {by!r}.')
    count = variance.shape[-1:].numel()
    if count == num_tasks > 1 and by != "row":
        by_task = variance.index_select(-1, task)
        if by is None and count == rows and not holds(by_task == variance):
            raise ValueError(
                f"`{name}` has {count} values, and there are {count} rows and {count} tasks. "
                'Say which it follows, with by="row" or by="task".'
            )
        return by_task
    if count > 1 and (by == "task" or count != rows):
        raise ValueError(
            f"`{name}` has {count} values, but there are {rows} rows and {num_tasks} tasks. "
            f"Give one value, or one for each {by or 'row or task'}."
        )
    require_rows(variance, name, rows, constant=True)
    return variance


class Gaussian(Likelihood):
    """y = f + noise, where the noise `variance` is one number, one for each task or one for each row.

    Its length tells which. Where the rows are as many as the tasks, say `by="row"` or `by="task"`.
    """

    def __init__(self, f: Latent, variance: Any, *, by: By = None) -> None:
        require_latent(f)
        self.noise = noise_by_row(variance, "variance", f.task, f.num_tasks, by)
        super().__init__(f, torch.broadcast_tensors(f.mean, self.noise)[0].shape)

    def given(self, f: Tensor) -> Any:
        return dist.Normal(f, self.noise.sqrt(), validate_args=False)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        return -0.5 * (((y - self.f.mean).square() + self.f.variance) / self.noise + (self.noise.log() + LOG_2PI))

    def log_predictive(self, y: Tensor) -> Tensor:
        return -0.5 * ((y - self.mean).square() / self.variance + self.variance.log() + LOG_2PI)

    @property
    def mean(self) -> Tensor:
        return self.f.mean.expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return (self.f.variance + self.noise).expand(self.batch_shape)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.special.ndtr((y - self.mean) / self.variance.sqrt())
