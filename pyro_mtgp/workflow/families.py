"""The likelihoods that `MultitaskGP` knows by name, and where each starts given its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..algebra.grouped import members
from ..kernels.hyper import Hyper
from ..likelihoods.classes import Logit, Ordinal, Probit
from ..likelihoods.counts import Binomial, NegativeBinomial, Poisson
from ..likelihoods.gaussian import Gaussian
from ..likelihoods.mixtures import Heteroscedastic, StudentT
from ..likelihoods.multiclass import RobustMax, Softmax
from .defaults import weak
from .scales import Scales

LOGISTIC = 1.7
"""The logistic function is close to Φ(f / 1.7)."""


@dataclass(frozen=True, eq=False)
class Start:
    centre: Tensor
    """The mean of f for each task, (T,), or each task and class, (T, C)."""
    sd: Tensor | float
    parameters: dict[str, Hyper] = field(default_factory=dict)
    """With their default priors, in the order that the likelihood takes them."""


@dataclass(frozen=True)
class Family:
    likelihood: Callable[..., Any]
    start: Callable[[Scales, int], Start]
    """From the rows of its tasks, and the number of classes."""
    labels: Literal["binary", "ordered", "unordered"] | None = None
    column: str | None = None
    """The value that it takes beside y in each row."""
    options: dict[str, Any] = field(default_factory=dict)


def _gaussian(scales: Scales, _classes: int) -> Start:
    return Start(scales.y_mean, scales.y_sd, {"noise": weak(0.1 * scales.y_sd.square(), 2.5)})


def _heteroscedastic(scales: Scales, _classes: int) -> Start:
    return Start(scales.y_mean, scales.y_sd)


def _student(scales: Scales, _classes: int) -> Start:
    """From quantiles, which outliers do not move. `df` stays above two, so that y has a variance."""
    centre, sd = scales.y_mean.clone(), scales.y_sd.clone()
    for task, rows in members(scales.data.task):
        low, centre[task], high = (
            scales.data.y[rows].sort().values[[round(q * (len(rows) - 1)) for q in (0.1, 0.5, 0.9)]]
        )
        sd[task] = (high - low) / 2.56 if high > low else sd[task]
    return Start(centre, sd, {"df": weak(torch.full_like(sd, 5.0), 1.5, floor=2.0), "scale": weak(0.3 * sd, 1.25)})


def _rate(scales: Scales) -> Tensor:
    trials = scales.counts if scales.data.trials is None else scales.by_task(scales.data.trials)
    return (scales.by_task(scales.data.y) + 1) / (trials + 2)


def _probit(scales: Scales, _classes: int) -> Start:
    return Start(torch.special.ndtri(_rate(scales)), 1.0)


def _logit(scales: Scales, _classes: int) -> Start:
    return Start(_rate(scales).logit(), LOGISTIC)


def _poisson(scales: Scales, _classes: int) -> Start:
    data = scales.data
    exposure = torch.ones_like(data.y) if data.exposure is None else data.exposure
    rate = (scales.by_task(data.y) + 0.5) / scales.by_task(exposure)
    rate = rate.where(scales.counts > 0, rate[scales.counts > 0].log().mean().nan_to_num().exp())
    logs = Scales(replace(data, y=((data.y + 1) / (exposure * rate[data.task] + 1)).log()), scales.num_tasks)
    return Start(rate.log(), logs.y_sd.clamp(min=1))


def _negative_binomial(scales: Scales, classes: int) -> Start:
    start = _poisson(scales, classes)
    return replace(start, parameters={"concentration": weak(torch.full_like(start.centre, 5.0), 2.0)})


def _shares(scales: Scales, classes: int) -> Tensor:
    """Each task's counts of each class, (T, C), with one more of each."""
    data = scales.data
    return data.y.new_ones(scales.num_tasks, classes).index_put_((data.task, data.y.long()), data.y.new_ones(()), True)


def _ordinal(scales: Scales, classes: int) -> Start:
    """The tasks share their cutpoints, and differ by a shift of f."""
    counts = _shares(scales, classes).cumsum(1)
    own, cutpoints = (counts[:, :-1] / counts[:, -1:]).logit(), (counts.sum(0)[:-1] / counts.sum(0)[-1]).logit()
    ordered = dist.transforms.OrderedTransform()
    spread = torch.ones_like(cutpoints).index_fill(0, torch.tensor(0), 5.0)  # of the first, and then of log gaps
    prior = dist.TransformedDistribution(dist.Normal(ordered.inv(cutpoints), spread).to_event(1), [ordered])
    return Start(
        (cutpoints - own).mean(1), LOGISTIC, {"cutpoints": Hyper(cutpoints, dist.constraints.ordered_vector, prior)}
    )


def _softmax(scales: Scales, classes: int) -> Start:
    logs = _shares(scales, classes).log()
    return Start(logs - logs.mean(1, keepdim=True), LOGISTIC)


def _robust_max(scales: Scales, classes: int) -> Start:
    ones = scales.data.y.new_ones(scales.num_tasks)
    epsilon = Hyper(0.02 * ones, constraints.unit_interval, dist.Beta(1.2 * ones, 11 * ones).to_event(1))
    return Start(_softmax(scales, classes).centre / 4, 1.0, {"epsilon": epsilon})


def users_family(likelihood: Callable[..., Any], on_scale_of_y: bool) -> Family:
    """For a function of the user's. Unless f is on the scale of y, it is taken to be on that of a link function."""

    def start(scales: Scales, classes: int) -> Start:
        if on_scale_of_y:
            return replace(_student(scales, classes), parameters={})
        return Start(scales.data.y.new_zeros(scales.num_tasks), 1.0)

    return Family(likelihood, start)


_BY_ROW = {"by": "row"}
FAMILIES = {
    "gaussian": Family(Gaussian, _gaussian, options=_BY_ROW),
    "student_t": Family(StudentT, _student, options=_BY_ROW),
    "heteroscedastic": Family(Heteroscedastic, _heteroscedastic),
    "bernoulli": Family(Probit, _probit, "binary"),
    "logit": Family(Logit, _logit, "binary"),
    "binomial": Family(Binomial, _logit, column="trials"),
    "poisson": Family(Poisson, _poisson, column="exposure"),
    "negative_binomial": Family(NegativeBinomial, _negative_binomial, column="exposure", options=_BY_ROW),
    "ordinal": Family(Ordinal, _ordinal, "ordered"),
    "softmax": Family(Softmax, _softmax, "unordered"),
    "robust_max": Family(RobustMax, _robust_max, "unordered"),
}
