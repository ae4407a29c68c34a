"""Hyperparameters that are learned, fixed or sampled, and the trees that carry them."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..checks import as_tensor, holds, is_single, require_finite
from ..devices import CPU, moved, on


@dataclass(frozen=True, eq=False)
class Hyper:
    """Sampled if it has a `prior`, held if it is `fixed`, and otherwise learned, starting from `value`."""

    value: Tensor
    constraint: constraints.Constraint = constraints.real
    prior: Any = None
    fixed: bool = False
    given: bool = True
    """False where the user left the choice to us."""
    particles: bool = False
    """Whether a fixed `value` has a first dimension of vectorised particles."""
    live: bool = False
    """Whether `value` came with a gradient, which learning a copy of it would cut."""
    single: bool = False
    """Whether `value` came in single precision."""
    labels: tuple[Any, ...] | None = None
    """Of its first dimension, if it came as a dict or from pandas."""
    _copies: dict[torch.device, Hyper] = field(default_factory=dict, init=False, repr=False)

    def to(self, device: torch.device) -> Hyper:
        if self.value.device == device:
            return self
        if device not in self._copies or self.value.requires_grad:
            value, constraint, prior = moved((self.value, self.constraint, self.prior), device)
            self._copies[device] = replace(self, value=value, constraint=constraint, prior=prior)
        return self._copies[device]

    @property
    def shape(self) -> torch.Size:
        return self.value.shape[self.particles :]


def with_labels(given: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """The values of a dict or a pandas object, and their labels unless those merely count."""
    if isinstance(given, Mapping):
        return list(given.values()), tuple(given)
    labelled = isinstance(given, pd.Series | pd.DataFrame) and not isinstance(given.index, pd.RangeIndex)
    return given, tuple(given.index) if labelled else None


def in_order(hyper: Hyper, name: str, labels: Sequence[Any]) -> Hyper:
    """`hyper` with its first dimension in the order of `labels`, if it has labels of its own."""
    if hyper.labels is None or list(hyper.labels) == list(labels):
        return hyper
    if len(hyper.labels) != len(labels) or set(hyper.labels) != set(labels) or name == "cholesky":
        raise ValueError(f"`{name}` has the labels {list(hyper.labels)}, but needs {list(labels)}. Or pass an array.")
    return replace(hyper, value=hyper.value[[hyper.labels.index(label) for label in labels]], labels=None)


def _centre(prior: Any) -> Tensor:
    """A repeatable starting point under `prior`: the draw of middling size, which is no saddle as zero can be."""
    with torch.random.fork_rng(devices=[]), on(CPU):
        torch.default_generator.manual_seed(0)
        draws = moved(prior, CPU).sample((101,)).double()
    if (draws > 0).all() and prior.event_dim == 0:
        return draws.median(0).values
    distance = (draws - draws.median(0).values).reshape(len(draws), -1).norm(dim=1)
    return draws[distance.argsort()[10]]


def hyper(
    given: Any,
    name: str,
    constraint: constraints.Constraint = constraints.positive,
    default: Any = 1.0,
    shape: tuple[int, ...] | None = None,
) -> Hyper:
    """Reads the argument `name`: None, a value, a distribution or `fixed(value)`.

    With `shape`, one number or one scalar prior stands for every element.
    """
    if isinstance(given, Distribution):
        if not hasattr(given, "to_event"):
            raise TypeError(f"The prior of `{name}` must come from pyro.distributions, not torch.distributions.")
        prior: Any = given
        if constraint is constraints.positive and not _is_positive(prior.support):
            raise ValueError(f"The prior of `{name}` allows negative values. Use one such as LogNormal or Gamma.")
        result = Hyper(torch.empty(prior.shape()), constraint, prior.to_event())
        result = result if shape is None else shaped(result, name, shape)
        start = _centre(prior.expand(shape) if shape and not prior.shape() else prior)
        return replace(result, value=start, prior=moved(result.prior, CPU))
    if isinstance(given, Hyper):
        result = replace(given, constraint=constraint)
    else:
        given, labels = with_labels(given)
        value = as_tensor(default if given is None else given, name)
        result = Hyper(value.detach().clone(), constraint, given=given is not None, labels=labels)
        result = replace(result, live=value.requires_grad, single=is_single(given))
    result = result if shape is None else shaped(result, name, shape)
    if not result.value.requires_grad:  # a sampler's own proposal may overflow, which is a divergence
        require_finite(result.value, name, "Give it a finite value.")
        if not holds(constraint.check(result.value)):
            kinds = ("positive", "rising", "lower triangular with a positive diagonal")
            kind = "between 0 and 1" if constraint is constraints.unit_interval else kinds[constraint.event_dim]
            raise ValueError(f"`{name}` must be {kind}, but is {result.value.tolist()}.")
    return result


def signed_as_it_starts(given: Any, name: str) -> Hyper:
    """Reads an argument whose constraint is not known. One that starts positive stays so."""
    read = hyper(given, name, constraints.real)
    return replace(read, constraint=constraints.positive) if holds(read.value > 0) else read


def shaped(hyper: Hyper, name: str, shape: tuple[int, ...]) -> Hyper:
    """`hyper` with `shape`, where one number or one scalar prior stands for every element."""
    if hyper.shape == shape:
        return hyper
    if hyper.shape.numel() > 1 or (hyper.prior is not None and hyper.shape):
        raise ValueError(f"`{name}` must have shape {shape}, but has shape {tuple(hyper.shape)}.")
    lead = hyper.value.shape[: hyper.particles]
    value = hyper.value.reshape(lead + (1,) * len(shape)).expand(lead + shape).clone()
    return replace(hyper, value=value, prior=None if hyper.prior is None else hyper.prior.expand(shape).to_event())


def _is_positive(support: Any) -> bool:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return bool((torch.as_tensor(getattr(support, "lower_bound", -1.0)) >= 0).all())


class Parameterised:
    """A recipe: named hyperparameters, and parts that have their own.

    It holds no state that inference changes. `bind` makes a copy whose attributes are given tensors.
    """

    def __init__(self, parts: Sequence[Any] = (), **hypers: Hyper) -> None:
        self.parts, self.hypers = tuple(parts), hypers
        vars(self).update({name: h.value for name, h in hypers.items()})

    def _prefixed_parts(self, prefix: str) -> Iterator[tuple[str, Any]]:
        for i, part in enumerate(self.parts):
            yield (f"{prefix}{i}." if len(self.parts) > 1 else prefix), part

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Parameterised, str]]:
        """The path, owner and name of every hyperparameter in the tree."""
        for path, part in self._prefixed_parts(prefix):
            yield from part.walk(path)
        for name in self.hypers:
            yield prefix + name, self, name

    def tensors(self) -> dict[str, Tensor]:
        """The current values by path, as `bind` takes them."""
        return {path: getattr(owner, name) for path, owner, name in self.walk()}

    def bind(self, values: Mapping[str, Tensor], prefix: str = "") -> Self:
        bound = copy.copy(self)
        bound.parts = tuple(part.bind(values, path) for path, part in self._prefixed_parts(prefix))
        vars(bound).update({name: values[prefix + name] for name in self.hypers})
        return bound

    def replaced(self, parts: Sequence[Any] | None = None, **hypers: Hyper) -> Self:
        """A copy with other parts or hyperparameters."""
        other = copy.copy(self)
        Parameterised.__init__(other, self.parts if parts is None else parts, **self.hypers | hypers)
        return other

    def sized(self, width: int) -> Self:
        """This recipe, checked against inputs of `width` columns and completed for them."""
        return self.replaced([part.sized(width) for part in self.parts])


def flatten[R: Parameterised](recipes: Sequence[R]) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], list[R]]]:
    """The tensors of some bound recipes, and a function that binds them to others in the same order."""
    each = [recipe.tensors() for recipe in recipes]

    def rebuild(tensors: Sequence[Tensor]) -> list[R]:
        values = iter(tensors)
        return [recipe.bind({path: next(values) for path in own}) for recipe, own in zip(recipes, each, strict=True)]

    return [tensor for own in each for tensor in own.values()], rebuild
