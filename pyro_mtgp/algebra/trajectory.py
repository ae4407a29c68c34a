"""One transition of the No-U-Turn sampler, with multinomial draws (Hoffman and Gelman 2014; Betancourt 2017).

It is in NumPy, where the bookkeeping of a leapfrog step costs a tenth of what it does on tensors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .metric import Array, Metric

Potential = Callable[[Array], tuple[float, Array]]
"""Minus the log density and its gradient. Where there is none, the value is not finite."""

MAX_ENERGY_ERROR = 1000.0


class Point(NamedTuple):
    position: Array
    potential: float
    gradient: Array


class _State(NamedTuple):
    point: Point
    momentum: Array
    force: Array
    """The gradient where the metric is the identity, as the momentum is."""

    @property
    def energy(self) -> float:
        return self.point.potential + 0.5 * float(self.momentum @ self.momentum)


class _Tree(NamedTuple):
    first: _State
    last: _State
    chosen: _State
    log_weight: float
    momentum: Array
    """The sum over its states."""


def _turns(early: _Tree, late: _Tree) -> bool:
    """Whether the two turn back as a whole, or either does with the next state of the other."""
    spans = (
        (early.first, late.last, early.momentum + late.momentum),
        (early.first, late.first, early.momentum + late.first.momentum),
        (early.last, late.last, early.last.momentum + late.momentum),
    )
    return any(a.momentum @ total <= 0 or b.momentum @ total <= 0 for a, b, total in spans)


@dataclass
class Trajectory:
    potential: Potential
    metric: Metric
    step_size: float
    rng: np.random.Generator
    steps: int = 0
    accepted: float = 0.0
    diverged: bool = False

    def draw(self, point: Point, max_depth: int) -> tuple[Point, dict[str, float]]:
        """The next point, and its statistics under ArviZ's names."""
        start = _State(point, self.rng.standard_normal(len(point.position)), self.metric.pull(point.gradient))
        tree, heading, depth = _Tree(start, start, start, -start.energy, start.momentum), 1, 0
        while depth < max_depth:
            if self.rng.random() < 0.5:
                tree, heading = tree._replace(first=tree.last, last=tree.first), -heading
            late, depth = self._grow(tree.last, heading * self.step_size, depth, start.energy), depth + 1
            if late is None:
                break
            turned, tree = _turns(tree, late), self._join(tree, late, favour_late=True)
            if turned:
                break
        return tree.chosen.point, {
            "lp": -tree.chosen.point.potential,
            "energy": tree.chosen.energy,
            "diverging": self.diverged,
            "tree_depth": depth,
            "reached_max_treedepth": self.steps == 2**max_depth - 1,
            "n_steps": self.steps,
            "step_size": self.step_size,
            "acceptance_rate": self.accepted / self.steps,
        }

    def _leap(self, state: _State, step: float) -> _State:
        momentum = state.momentum - step / 2 * state.force
        position = state.point.position + step * self.metric.push(momentum)
        point = Point(position, *self.potential(position))
        force = self.metric.pull(point.gradient)
        return _State(point, momentum - step / 2 * force, force)

    def _grow(self, edge: _State, step: float, depth: int, energy: float) -> _Tree | None:
        """The 2**depth states after `edge`, or None if they turn back or diverge."""
        if depth == 0:
            state, self.steps = self._leap(edge, step), self.steps + 1
            if not -math.inf < (error := state.energy - energy) < MAX_ENERGY_ERROR:
                self.diverged = True
                return None
            self.accepted += math.exp(min(0.0, -error))
            return _Tree(state, state, state, -energy - error, state.momentum)
        early = self._grow(edge, step, depth - 1, energy)
        late = early and self._grow(early.last, step, depth - 1, energy)
        return None if early is None or late is None or _turns(early, late) else self._join(early, late)

    def _join(self, early: _Tree, late: _Tree, favour_late: bool = False) -> _Tree:
        log_weight = float(np.logaddexp(early.log_weight, late.log_weight))
        log_chance = late.log_weight - (early.log_weight if favour_late else log_weight)
        chosen = late.chosen if -self.rng.exponential() < log_chance else early.chosen
        return _Tree(early.first, late.last, chosen, log_weight, early.momentum + late.momentum)
