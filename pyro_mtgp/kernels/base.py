"""What every input kernel is, and how kernels add and multiply."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..checks import as_inputs
from .hyper import Hyper, Parameterised

Features = Callable[[Tensor], Tensor]
"""Maps inputs, (N, D), to random features φ, (N, F), each of zero mean with E[φ(x) φ(x')] = k(x, x')."""


class Kernel(Parameterised):
    """A covariance function of inputs.

    A subclass defines `covariance`, and `features` if whole functions are to be
    drawn. They read hyperparameters as attributes, and pick their columns with `select`.
    """

    per_column: tuple[str, ...] = ()
    """The hyperparameters that may have a value for each column."""

    def __init__(self, columns: Any = None, parts: Sequence[Kernel] = (), **hypers: Hyper) -> None:
        super().__init__(parts, **hypers)
        self.columns: list[int] | None = None
        if columns is not None:
            self.columns = np.atleast_1d(columns).tolist()
            whole = all(isinstance(c, Integral) and not isinstance(c, bool) for c in self.columns)
            if not (whole and 0 < len(self.columns) == len(set(self.columns))):
                raise ValueError(f"`columns` must be distinct column numbers, but is {columns!r}.")
        for name, h in hypers.items():
            if len(h.shape) > 1:
                raise ValueError(f"`{name}` must be a number or a vector, but has shape {tuple(h.shape)}.")

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """k(aᵢ, bⱼ), (N, M), for float64 inputs of shapes (N, D) and (M, D)."""
        raise NotImplementedError

    def single(self, a: Tensor, b: Tensor) -> Tensor:
        """`covariance`, in float32."""
        return self.covariance(a, b).float()

    def diagonal(self, a: Tensor) -> Tensor:
        """k(aᵢ, aᵢ), (N,)."""
        return torch.cat([self.covariance(part, part).diagonal() for part in a.split(128)])

    def features(self, count: int, like: Tensor) -> Features:
        """Draws `count` random features for inputs with the columns and device of `like`."""
        raise NotImplementedError(f"{type(self).__name__} has no `features`, so functions cannot be drawn from it.")

    def select(self, X: Tensor) -> Tensor:
        return X if self.columns is None else X[:, self.columns]

    def sized(self, width: int) -> Self:
        if self.columns is not None and not all(-width <= c < width for c in self.columns):
            raise ValueError(f"`columns` is {self.columns}, but the inputs have {width} columns, numbered from 0.")
        used = width if self.columns is None else len(self.columns)
        for name in self.per_column:
            if (count := self.hypers[name].shape.numel()) not in (1, used):
                raise ValueError(
                    f"`{name}` has {count} values, but the kernel reads {used} columns. Give one, or one for each."
                )
        return super().sized(width)

    def __call__(self, X: Any, X2: Any = None) -> Tensor:
        """The covariance matrix, (N, M), at the values that this kernel holds."""
        a = as_inputs(X)
        self.sized(a.shape[-1])
        kernel = self.bind({path: value.to(a.device) for path, value in self.tensors().items()})
        return kernel.covariance(a, a if X2 is None else as_inputs(X2, "X2", a.shape[-1], a))

    def __add__(self, other: Kernel) -> Kernel:
        return self._joined(Sum, other)

    def __mul__(self, other: Kernel) -> Kernel:
        return self._joined(Product, other)

    def _joined(self, combination: Any, other: Any) -> Any:
        from .foreign import as_kernel  # which is built on this file

        return combination.of(self, other) if isinstance(other := as_kernel(other), Kernel) else NotImplemented

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.columns is None else f'columns={self.columns}'})"


class Combination(Kernel):
    """Kernels joined by one operation, which joins their random features too."""

    symbol: str
    join: Any

    @classmethod
    def of(cls, *kernels: Kernel) -> Self:
        return cls(parts=[part for k in kernels for part in (k.parts if isinstance(k, cls) else [k])])

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return reduce(self.join, (part.covariance(a, b) for part in self.parts))

    def single(self, a: Tensor, b: Tensor) -> Tensor:
        return reduce(self.join, (part.single(a, b) for part in self.parts))

    def diagonal(self, a: Tensor) -> Tensor:
        return reduce(self.join, (part.diagonal(a) for part in self.parts))

    def features(self, count: int, like: Tensor) -> Features:
        features = [part.features(count, like) for part in self.parts]
        return lambda X: reduce(self.join, (phi(X) for phi in features))

    def __repr__(self) -> str:
        return f"({self.symbol.join(map(repr, self.parts))})"


class Sum(Combination):
    symbol, join = " + ", operator.add


class Product(Combination):
    symbol, join = " * ", operator.mul
