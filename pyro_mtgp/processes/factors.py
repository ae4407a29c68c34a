"""The factorisation of k(Z, Z) for each term of a prior."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..algebra.cached import cached_with_graph
from ..algebra.linalg import whitener_and_turn
from ..algebra.shortcut import Function, Shortcut
from .prior import Prior


class Factors:
    """Each term's Lz⁻¹, (M, M), and its turn. As a share of the variance, jitter is smooth and has no units.

    With a `shortcut`, they wait until they are needed: its tape may serve the only call of f, and find them itself.
    """

    def __init__(self, prior: Prior, jitter: float, shortcut: Shortcut | None = None) -> None:
        self.prior, self.jitter, self._shortcut, self._spared = prior, jitter, shortcut, False
        if shortcut is None:
            self._pairs = self._pairs  # now, and for every grad mode

    @cached_with_graph
    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        if self._shortcut and self._spared and torch.is_grad_enabled():  # so the work is done twice
            self._shortcut.missed()
        cause, Z = "The kernel may not be positive definite. If it is, raise `jitter`.", self.prior.Z
        return [whitener_and_turn(t.kernel.covariance(Z, Z), "k(Z, Z)", cause, self.jitter) for t in self.prior.terms]

    @property
    def whiteners(self) -> list[Tensor]:
        return [W for W, _ in self._pairs]

    @property
    def turns(self) -> list[Tensor]:
        return [turn for _, turn in self._pairs]

    @property
    def may_be_spared(self) -> bool:
        return not (self._shortcut is None or self._spared or "_pairs" in vars(self))

    def replayed(self, key: Hashable, function: Function, *inputs: Tensor) -> Sequence[Tensor] | None:
        """From the shortcut, the results of a `function` that factorises for itself, where these `may_be_spared`."""
        assert self._shortcut
        found = self._shortcut((self.jitter, key), function, *inputs)
        self._spared = found is not None
        return found
