"""Tuning a sampler's step size and mass matrix during its warm-up."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from .metric import Array, Metric
from .trajectory import Point, Potential


def has_moved(points: Sequence[Point]) -> bool:
    """Whether they say anything of the scale, which those of a stuck chain do not."""
    return len({p.potential for p in points}) > 7


def metric_of(points: Sequence[Point]) -> Metric:
    return Metric.estimate(np.array([p.position for p in points]), np.array([p.gradient for p in points]))


def cloud(potential: Potential, positions: Iterable[Array], ceiling: float = math.inf) -> list[Point]:
    """The points at those of `positions` where the potential is under `ceiling`."""
    points = [Point(x, *potential(x)) for x in positions]
    return [p for p in points if -math.inf < p.potential < ceiling and np.isfinite(p.gradient).all()]


def local_metric(potential: Potential, start: Point, rng: np.random.Generator) -> Metric:
    """From the curvature right at `start`, and then over the width that this suggests."""
    d = len(start.position)
    metric, count = Metric.diagonal(np.full(d, 0.02)), min(d + 10, 60)
    for _ in range(2):
        positions = start.position + 0.5 * metric.push(rng.standard_normal((count, d)))
        if 2 * len(points := cloud(potential, positions, start.potential + 1000 + d)) > count:
            metric = metric_of(points)
    return metric


def steps_needed(points: Sequence[Point]) -> float:
    """In proportion to the leapfrog steps for an effective draw: the widest scale over the narrowest.

    Those are measured on half of the draws, under the mass matrix that the other half give.
    """
    ratios = []
    for fitted, held in ((points[::2], points[1::2]), (points[1::2], points[::2])):
        metric = metric_of(fitted)
        parts = metric.whiten(np.array([p.position for p in held])), metric.pull(np.array([p.gradient for p in held]))
        ratios.append(math.prod(float(np.linalg.norm(x - x.mean(0), 2)) for x in parts) / len(held))
    return sum(ratios) / 2


class Adaptation:
    """The mass matrix is estimated again at doubling intervals, and the last quarter settles the step size."""

    def __init__(self, metric: Metric, warmup: int, target: float, earlier: Sequence[Point] = ()) -> None:
        self.metric, self.warmup, self.target, self.points = metric, warmup, target, list(earlier)
        self.step_size = min(0.5, len(metric.scale) ** -0.25)
        self.updates = {end for halvings in range(10) if (end := int(0.75 * warmup) >> halvings) >= 10}
        self.done, self.log_steps = 0, list[float]()

    def update(self, point: Point, acceptance: float) -> None:
        self.done += 1
        self.points.append(point)
        # Robbins and Monro's steps, whose average is more precise than the last of them.
        self.step_size *= math.exp(1.5 * (acceptance - self.target) / (len(self.log_steps) + 3) ** 0.55)
        self.log_steps.append(math.log(self.step_size))
        if self.done in self.updates and has_moved(recent := self.points[len(self.points) // 4 :]):
            self.metric, self.log_steps = metric_of(recent), []
        if self.done == self.warmup:
            self.step_size = math.exp(np.mean(self.log_steps[len(self.log_steps) // 4 :]))
