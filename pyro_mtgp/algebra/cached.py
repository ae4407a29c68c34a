"""A cached property that a look under `no_grad` cannot cut off from its gradient."""

from collections.abc import Callable
from typing import Any

import torch


class cached_with_graph[T]:
    """`functools.cached_property`, except that a value found without a graph serves only until one is wanted."""

    def __init__(self, find: Callable[[Any], T]) -> None:
        self.find, self.__doc__ = find, find.__doc__

    def __get__(self, owner: Any, _type: Any = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        name = self.find.__name__ if torch.is_grad_enabled() else f"{self.find.__name__} without a graph"
        if name not in vars(owner):
            vars(owner)[name] = self.find(owner)
        return vars(owner)[name]
