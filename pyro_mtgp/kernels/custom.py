"""A user's own covariance function as a kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .base import Kernel
from .hyper import signed_as_it_starts


class CustomKernel(Kernel):
    """`function(a, b, **hyperparameters)`, which maps float64 inputs, (N, D) and (M, D), to covariances, (N, M).

    Each hyperparameter is a value, a prior or `fixed(value)`. A value that starts positive stays so.
    """

    def __init__(self, function: Callable[..., Tensor], *, columns: Any = None, **hyperparameters: Any) -> None:
        if not callable(function):
            raise TypeError(f"`function` must map two sets of inputs to their covariances, but is {function!r}.")
        if taken := [name for name in hyperparameters if name in ("parts", "hypers") or hasattr(self, name)]:
            raise ValueError(f"`{taken[0]}` is the name of something that every kernel has. Call it something else.")
        super().__init__(columns, (), **{name: signed_as_it_starts(x, name) for name, x in hyperparameters.items()})
        self.function = function

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        K = self.function(self.select(a), self.select(b), **self.tensors())
        if not isinstance(K, Tensor) or K.shape != (len(a), len(b)):
            found = f"shape {tuple(K.shape)}" if isinstance(K, Tensor) else f"a {type(K).__name__}"
            raise ValueError(f"`function` returned {found}. Return a tensor of shape {(len(a), len(b))}.")
        return K.double()

    def __repr__(self) -> str:
        return f"CustomKernel({getattr(self.function, '__name__', '')})"
