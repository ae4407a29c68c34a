"""Bringing each q(u) to its optimum at fixed hyperparameters."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..algebra.natural import natural_step


class Settler:
    """L-BFGS whose first guess at each step is the natural-gradient step.

    That step alone is exact for Gaussian noise. It converges slowly where blocks of q(u) share rows, as classes do,
    or where the best mean and variance depend strongly on each other, as with separable labels.
    """

    def __init__(self, loss: Callable[[], float], pairs: list[Any], others: list[Tensor]) -> None:
        self.loss, self.others, self.params = loss, others, [p for m, L, _ in pairs for p in (m, L)]
        self.sizes = [p.numel() for p in self.params]
        self.history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=min(10, 30_000_000 // (1 + sum(self.sizes))))

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        return [part.view_as(p) for part, p in zip(flat.split(self.sizes), self.params, strict=True)]

    def _natural(self, gradient: Tensor, size: float) -> Tensor:
        grads, changes = self._shaped(gradient), []
        for L, grad_m, grad_L in zip(self.params[1::2], grads[::2], grads[1::2], strict=True):
            change, new_L = natural_step(L, grad_m, grad_L, size)
            changes += [change, new_L - L]
        return _flat(changes)

    @torch.no_grad()
    def _step(self, gradient: Tensor, size: float) -> Tensor:
        gradient, weights = gradient.clone(), []
        for moved, turned, curvature in reversed(self.history):
            weights.append(float(moved @ gradient) / curvature)
            gradient.sub_(turned, alpha=weights[-1])
        step = self._natural(gradient, size)
        for (moved, turned, curvature), weight in zip(self.history, reversed(weights), strict=True):
            step.sub_(moved, alpha=weight + float(turned @ step) / curvature)
        return step

    @torch.no_grad()
    def _move_to(self, point: Tensor) -> None:
        for p, value in zip(self.params, self._shaped(point), strict=True):
            p.copy_(value)

    def __call__(self, tolerance: float) -> float:
        """The loss once a step promises less than `tolerance`, with the other parameters' gradients there."""
        value, size = self.loss(), 1.0
        if not self.params or math.isinf(value):
            return value
        point, gradient = _flat(self.params), _flat([p.grad for p in self.params])
        for _ in range(100):
            step, grads = self._step(gradient, size), [p.grad for p in self.others]
            if 0 <= (promise := -float(step @ gradient)) < tolerance * size:
                break
            self._move_to(point + step)
            if promise > 0 and (trial := self.loss()) < value:
                before, gradient = gradient, _flat([p.grad for p in self.params])
                value, size, point, turned = trial, min(1.0, 1.5 * size), point + step, gradient - before
                if (curvature := float(step @ turned)) > 0:
                    self.history.append((step, turned, curvature))
                continue
            self._move_to(point)
            for p, grad in zip(self.others, grads, strict=True):
                p.grad = grad
            size /= 1.5 if self.history else 3
            self.history.clear()
            if size < 1e-6:
                break
        return value


def _flat(tensors: list[Any]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors])
