"""The default kernel for Gaussian noise, chosen by the marginal likelihood of the training data.

The search is greedy: the roughness of one term, then its rank, then a second term at another
lengthscale. A larger kernel must gain more than one nat for each parameter that it adds (Akaike's criterion).
"""

from collections.abc import Iterable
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

FAMILIES = (Matern12, Matern32, Matern52, SquaredExponential)
RANKS = (1, 2, 3, 4, 6, 8, 12, 16)
SEARCH_BUDGET = 4e9
"""Operations in one gradient during the search. Larger problems are searched on a sample of their inputs."""
SECOND_TERM_BUDGET = 7e10
"""Operations in one gradient on all rows, above which a second term is not tried."""


@dataclass(frozen=True)
class _Term:
    family: Any
    rank: int
    start: dict[str, Tensor]
    """Values to start from, by name."""


@dataclass(frozen=True)
class _Candidate:
    terms: list[_Term]
    noise: Tensor | None = None
    score: float = 0.0


def _started(hyper: Hyper, value: Tensor | None) -> Hyper:
    if value is None or hyper.fixed:
        return hyper
    start = hyper.value.clone()
    if start.dim() == 2:  # a W of another rank: any new columns start small
        start *= 0.3
        start[:, : value.shape[1]] = value[:, : start.shape[1]]
    return replace(hyper, value=start if start.dim() == 2 else value)


def _build(model: MultitaskGP, candidate: _Candidate, **changes: Any) -> MultitaskGP:
    inputs, T = [term.family() for term in candidate.terms], len(model.tasks)
    kernel: Any = LMC(inputs, T, [term.rank for term in candidate.terms]) if T > 1 else sum(inputs[1:], inputs[0])
    kernel = model.defaults.kernel(kernel)  # a fresh copy, whose starting values can be set
    for path, owner, name in kernel.walk():
        start = _started(owner.hypers[name], candidate.terms[_index(path)].start.get(name))
        owner.hypers[name] = start
    assert model.noise is not None
    return model.changed(kernel=kernel, noise=_started(model.noise, candidate.noise), **changes)


def _index(path: str) -> int:
    return int(path[0]) if path[0].isdigit() else 0


class _Search:
    """Fits candidates to as many of the rows as the budget allows one like `largest`."""

    def __init__(self, model: MultitaskGP, largest: _Candidate, report: Report) -> None:
        self.report, inducing = report, model.inducing and replace(model.inducing, fixed=True)
        self.model = trial = _build(model, largest, inducing=inducing)
        while (cost := trial.marginal().cost) > SEARCH_BUDGET and len(trial.data) > 500:
            rows = model.scales.order[: int(len(trial.data) * max(0.3, min(0.9, (SEARCH_BUDGET / cost) ** (1 / 3))))]
            trial = trial.changed(data=model.data[rows])
            if trial.inducing is not None and len(rows) < 2000:  # fewer rows no longer save much
                break
        self.model, self.cost = trial.changed(noise=model.noise), trial.marginal().cost

    def fitted(self, candidate: _Candidate, steps: int = 40, restarts: bool = False) -> _Candidate:
        model = _build(self.model, candidate)
        program = partial(model.run, model.data, joint=model.joint)
        trained = train(program, steps, self.report, restarts=restarts, tolerance=1e-4)
        posterior = Posterior(model, program, (), {}, trained)
        terms, count = [replace(term, start={}) for term in candidate.terms], 0
        for name, value in posterior.values.items():
            if name.startswith("f.kernel."):
                terms[_index(name.removeprefix("f.kernel."))].start[name.rpartition(".")[2]] = value
                # W is defined only up to a rotation of its columns.
                count += value.numel() - (value.shape[1] * (value.shape[1] - 1) // 2 if value.dim() == 2 else 0)
        return _Candidate(terms, posterior.values.get("noise"), posterior.objective - count)

    def best(self, incumbent: _Candidate, rivals: Iterable[_Candidate]) -> _Candidate:
        return max([incumbent, *map(self.fitted, rivals)], key=lambda candidate: candidate.score)

    def roughness(self, best: _Candidate, q: int) -> _Candidate:
        """Moves term q to a neighbouring family for as long as that helps."""
        origin = FAMILIES.index(best.terms[q].family)
        for direction in (FAMILIES[:origin][::-1], FAMILIES[origin + 1 :]):
            for family in direction:
                if (rival := self.best(best, [_with(best, q, family=family)])) is best:
                    break
                best = rival
            if best.terms[q].family is not FAMILIES[origin]:
                break
        return best

    def rank(self, best: _Candidate, q: int) -> _Candidate:
        for rank in (r for r in RANKS if best.terms[q].rank < r < len(self.model.tasks)):
            larger = _with(best, q, rank=rank)
            if _build(self.model, larger).marginal().cost > 5 * SEARCH_BUDGET or (rival := self.best(best, [larger])) is best:
                break
            best = rival
        return best


def _with(candidate: _Candidate, q: int, **changes: Any) -> _Candidate:
    return replace(candidate, terms=[replace(t, **changes) if i == q else t for i, t in enumerate(candidate.terms)])


def _split(candidate: _Candidate, factor: float) -> _Candidate:
    """Adds a small second term, whose lengthscale is `factor` times the first one's."""
    (term,) = candidate.terms
    shares = {"lengthscale": factor, "W": 0.4, "diagonal": 0.16, "variance": 0.16}
    second = _Term(Matern32, 1, {name: value * shares[name] for name, value in term.start.items()})
    return replace(candidate, terms=[term, second])


def choose_kernel(model: MultitaskGP, report: Report) -> MultitaskGP:
    """`model` with the kernel that its data favours, starting where the search ended."""
    best = _Candidate([_Term(Matern32, 1, {})])
    if model.joint is None or (search := _Search(model, best, report)).cost > 25 * SEARCH_BUDGET:
        return model.changed(chooses_kernel=False)
    best = search.rank(search.roughness(search.fitted(best, restarts=True), 0), 0)
    pair = _build(model, _split(best, 1.0))
    batched = len(model.data) > 50_000
    if pair.joint is not None and (batched or pair.marginal().cost <= SECOND_TERM_BUDGET):
        search = _Search(model, _split(best, 1.0), report)
        if search.cost <= 5 * SEARCH_BUDGET:
            single = search.fitted(best)
            two = search.best(search.fitted(_split(single, 1 / 6)), [_split(single, 6.0)])
            two = search.rank(search.roughness(search.roughness(two, 0), 1), 1)
            best = two if two.score > single.score else best
    return _build(model, best, chooses_kernel=False, restarts=False)
