"""The default kernel for Gaussian noise, chosen by the marginal likelihood of the training data.

The search is greedy: the roughness of one term, then its rank, then the same for two terms at
different lengthscales. A larger kernel must gain a nat for each parameter that it adds (Akaike's criterion).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from ..kernels.hyper import Hyper
from ..kernels.inputs import Matern12, Matern32, Matern52, SquaredExponential
from ..kernels.tasks import LMC
from .model import MultitaskGP
from .optimise import Report
from .posterior import Posterior
from .training import train

RANKS = (1, 2, 3, 4, 6, 8, 12, 16)
CLEAR_GAIN = 5.0
"""Nats by which another family must beat Matérn 3/2. The best of near ties is mostly chance."""
BUDGET = 4e9
"""Operations in one gradient during the search. Larger problems are searched on a sample of their inputs."""


@dataclass(frozen=True)
class _Candidate:
    family: Any
    ranks: tuple[int, ...]
    starts: tuple[dict[str, Tensor], ...]
    """Each term's starting values, by name."""
    noise: Tensor | None = None
    score: float = 0.0

    def build(self, model: MultitaskGP, **changes: Any) -> MultitaskGP:
        inputs, T = [self.family() for _ in self.ranks], len(model.tasks)
        # The defaults return a fresh copy, whose starting values can be set.
        kernel = model.defaults.kernel(LMC(inputs, T, self.ranks) if T > 1 else sum(inputs[1:], inputs[0]))
        for path, owner, name in kernel.walk():
            owner.hypers[name] = _started(owner.hypers[name], self.starts[_term(path)].get(name))
        assert model.noise is not None
        form = self.family.__name__, self.ranks
        return model.changed(kernel=kernel, noise=_started(model.noise, self.noise), form=form, **changes)

    def cost(self, model: MultitaskGP) -> float:
        built = self.build(model)
        return float("inf") if built.joint is None else built.marginal().cost

    def split(self, factor: float) -> _Candidate:
        """Adds a small term at `factor` times the lengthscale. Two scales can pass for roughness, so that restarts."""
        shares = {"lengthscale": factor, "W": 0.4, "diagonal": 0.16, "variance": 0.16}
        second = {name: value * shares[name] for name, value in self.starts[0].items()}
        return _Candidate(Matern32, (*self.ranks, 1), (*self.starts, second), self.noise)


def with_form(model: MultitaskGP, form: tuple[str, tuple[int, ...]]) -> MultitaskGP:
    """`model` with a kernel of the form that an earlier search chose."""
    family = {kind.__name__: kind for kind in (Matern12, Matern32, Matern52, SquaredExponential)}[form[0]]
    return _Candidate(family, form[1], ({},) * len(form[1])).build(model, chooses_kernel=False)


class Interrupted(KeyboardInterrupt):
    """Its argument is the posterior of the trial that was under way."""


def _term(path: str) -> int:
    return int(path[0]) if path[0].isdigit() else 0


def _started(hyper: Hyper, value: Tensor | None) -> Hyper:
    if value is None or hyper.fixed:
        return hyper
    value = value.to(hyper.value.device)
    if value.dim() < 2:
        return replace(hyper, value=value)
    W = 0.3 * hyper.value  # it may have another rank, and new columns start small
    W[:, : value.shape[1]] = value[:, : W.shape[1]]
    return replace(hyper, value=W)


def _sampled(model: MultitaskGP, cost: Callable[[MultitaskGP], float]) -> MultitaskGP:
    """`model` on as many of its rows as the budget allows."""
    sample = model
    while (operations := cost(sample)) > BUDGET and (count := len(sample.data)) > 1000:
        count = max(1000, int(count * max(0.3, min(0.9, (BUDGET / operations) ** (1 / 3)))))
        sample = model.changed(data=model.data[model.scales.order[:count]])
    return sample


def _rough_fit(model: MultitaskGP, report: Report, restarts: bool) -> Posterior:
    program = partial(model.run, model.data, joint=model.joint)
    posterior = Posterior(model, program, (), {}, train(program, 60, report, restarts=restarts, tolerance=1e-4))
    if posterior.trained.interrupted:
        raise Interrupted(posterior)
    return posterior


def _holding_inducing(model: MultitaskGP) -> MultitaskGP:
    return model.changed(inducing=model.inducing and replace(model.inducing, fixed=True))


def rehearsed(model: MultitaskGP, report: Report) -> MultitaskGP:
    """A large `model` with a kernel of the user's, starting from the best of several fits to a sample of its rows."""
    if model.joint is None or model.marginal().cost <= 3 * BUDGET:
        return model
    sample = _sampled(_holding_inducing(model), lambda sample: sample.marginal().cost)
    if sample.marginal().cost > 5 * BUDGET:
        return model.changed(restarts=False)
    values, kernel = _rough_fit(sample, report, restarts=True).values, model.kernel.sized(model.schema.width)
    for path, owner, name in kernel.walk("f.kernel."):  # `sized` made a fresh copy
        owner.hypers[name] = _started(owner.hypers[name], values.get(path))
    assert model.noise is not None
    return model.changed(kernel=kernel, noise=_started(model.noise, values.get("noise")), restarts=False)


class _Search:
    """Fits candidates to as many of the rows as the budget allows one like `typical`."""

    def __init__(self, model: MultitaskGP, typical: _Candidate, report: Report) -> None:
        self.model, self.report = _sampled(model, typical.cost), report
        self.cost = typical.cost(self.model)

    def fitted(self, candidate: _Candidate, restarts: bool = False) -> _Candidate:
        posterior = _rough_fit(candidate.build(self.model), self.report, restarts)
        starts: tuple[dict[str, Tensor], ...] = tuple({} for _ in candidate.ranks)
        for name, value in posterior.values.items():
            if name.startswith("f.kernel."):
                starts[_term(name.removeprefix("f.kernel."))][name.rpartition(".")[2]] = value
        rotations = sum(rank * (rank - 1) // 2 for rank in candidate.ranks)  # of W, which change nothing
        score = posterior.objective - sum(value.numel() for own in starts for value in own.values()) + rotations
        return replace(candidate, starts=starts, noise=posterior.values.get("noise"), score=score)

    def roughness(self, middle: _Candidate) -> _Candidate:
        """Moves from Matérn 3/2 to rougher or smoother families, for as long as that helps."""
        for direction in ((Matern12,), (Matern52, SquaredExponential)):
            best = middle
            for family in direction:
                if (rival := self.fitted(replace(best, family=family))).score <= best.score:
                    break
                best = rival
            if best.score > middle.score + CLEAR_GAIN:
                return best
        return middle

    def rank(self, best: _Candidate) -> _Candidate:
        """Raises the last term's rank for as long as that helps."""
        for rank in (rank for rank in RANKS[1:] if rank < len(self.model.tasks)):
            larger = replace(best, ranks=(*best.ranks[:-1], rank))
            if larger.cost(self.model) > 5 * BUDGET or (rival := self.fitted(larger)).score <= best.score:
                break
            best = rival
        return best


def choose_kernel(model: MultitaskGP, report: Report) -> MultitaskGP:
    """`model` with the kernel that its data favours, starting where the search ended."""
    best, trial = _Candidate(Matern32, (1,), ({},)), _holding_inducing(model)
    if model.inducing is not None and model.covered_by(model.inducing.value):
        trial = min(trial, model.changed(inducing=None), key=best.cost)  # the same model, and it may be cheaper
    if (search := _Search(trial, best, report)).cost > 25 * BUDGET:
        return model.changed(chooses_kernel=False)
    best = search.rank(search.roughness(search.fitted(best, restarts=True)))
    # A second term would cost a large grid its Kronecker form.
    affordable = best.split(1.0).cost(trial) <= max(3 * BUDGET, 10 * best.cost(trial))
    if affordable and (search := _Search(trial, best.split(1.0), report)).cost <= 5 * BUDGET:
        single = search.fitted(best)
        pair = max((search.fitted(single.split(factor)) for factor in (1 / 6, 6.0)), key=lambda c: c.score)
        if (pair := search.rank(search.roughness(pair))).score > single.score:
            best = pair
    return best.build(model, chooses_kernel=False, restarts=False)
