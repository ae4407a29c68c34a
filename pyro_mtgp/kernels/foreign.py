"""The kernels of GPyTorch and pyro.contrib.gp as input kernels.

A copy of the module does the arithmetic. Its parameters become hyperparameters, and its priors sample sites.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from .base import Kernel
from .hyper import Hyper, Parameterised, hyper

Slot = tuple[str, Hyper, str, Callable[[Tensor], Tensor]]
"""A hyperparameter's name and recipe, the name of the module's tensor, and the map from one's value to the other's."""


def is_foreign(kernel: Any) -> bool:
    bases = {base.__module__ for base in type(kernel).__mro__}
    return bool(bases & {"gpytorch.kernels.kernel", "pyro.contrib.gp.kernels.kernel"})


def as_kernel(kernel: Any) -> Any:
    return Foreign(kernel) if is_foreign(kernel) else kernel


class _Dense(torch.nn.Module):
    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, *inputs: Tensor, diag: bool) -> Tensor:
        return self.kernel(*inputs, diag=diag).to_dense()  # GPyTorch's is lazy, and must not outlive the values


class Foreign(Kernel):
    def __init__(self, kernel: Any) -> None:
        self.module, self.columns = _Dense(copy.deepcopy(kernel).double()), None
        slots = list((_of_gpytorch if hasattr(kernel, "named_priors") else _of_pyro)(self.module.kernel))
        self.slots = {name: (f"kernel.{tensor}", to_tensor) for name, _, tensor, to_tensor in slots}
        Parameterised.__init__(self, (), **{name: own for name, own, *_ in slots})

    def _evaluate(self, *inputs: Tensor) -> Tensor:
        tensors = {tensor: to_tensor(getattr(self, name)) for name, (tensor, to_tensor) in self.slots.items()}
        K = torch.func.functional_call(self.module, tensors, inputs, {"diag": len(inputs) == 1}, tie_weights=False)
        if K.shape != tuple(map(len, inputs)):
            raise ValueError(
                f"`kernel` gave shape {tuple(K.shape)} for {len(inputs[0])} rows, so it has a batch or "
                "several outputs. Pass a kernel of one output, and wrap it in ICM or Independent."
            )
        return K.double()

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return self._evaluate(a, b)

    def diagonal(self, a: Tensor) -> Tensor:
        return self._evaluate(a)

    def __repr__(self) -> str:
        return type(self.module.kernel).__name__


def _untranslatable(name: str) -> ValueError:
    return ValueError(
        f"`kernel` has a prior on `{name}` that cannot become a Pyro sample site. Use a standard prior, such as "
        "LogNormal or Gamma, on the hyperparameter itself and with no bounds. Or write the kernel as a CustomKernel."
    )


def _require_no_ties(module: torch.nn.Module) -> None:
    if len(list(module.parameters())) < len(list(module.named_parameters(remove_duplicate=False))):
        raise ValueError("`kernel` uses one part twice. Give each place its own, or write it as a CustomKernel.")


def _of_gpytorch(kernel: Any) -> Iterator[Slot]:
    _require_no_ties(kernel)
    priors = {name.removesuffix("_prior"): (own, read(part)) for name, part, own, read, _ in kernel.named_priors()}
    for tensor, raw, bounds in kernel.named_parameters_and_constraints():
        name, value = tensor.replace("raw_", ""), (raw if bounds is None else bounds.transform(raw)).detach()
        constraint = constraints.real if bounds is None else _constraint(bounds)
        own = Hyper(value.squeeze(), constraint, fixed=not raw.requires_grad)
        if name in priors:
            prior, subject = priors.pop(name)
            if constraint not in (constraints.real, constraints.positive) or not subject.equal(value):
                raise _untranslatable(name)
            own = own if own.fixed else hyper(_as_pyro(prior, value, name), name, constraint)
        yield name, own, tensor, partial(_raw, bounds, raw.shape)
    for name in priors:
        raise _untranslatable(name)


def _constraint(bounds: Any) -> constraints.Constraint:
    low, high = bounds.lower_bound.squeeze(), bounds.upper_bound.squeeze()
    if high.isinf().all():
        return constraints.greater_than(low) if low.any() else constraints.positive
    return constraints.less_than(high) if low.isinf().all() else constraints.interval(low, high)


def _raw(bounds: Any, shape: torch.Size, value: Tensor) -> Tensor:
    return value.reshape(shape) if bounds is None else bounds.inverse_transform(value.reshape(shape))


def _as_pyro(prior: Any, like: Tensor, name: str) -> Any:
    """GPyTorch's standard priors are torch's distributions, under another name."""
    family = type(prior).__name__.removesuffix("Prior")
    known = isinstance(prior, getattr(torch.distributions, family, ()))
    if not known or prior.event_shape or getattr(prior, "_transform", None):
        raise _untranslatable(name)
    return getattr(dist, family)(
        **{key: getattr(prior, key).to(like).expand_as(like).squeeze() for key in prior.arg_constraints}
    )


def _of_pyro(kernel: Any) -> Iterator[Slot]:
    _require_no_ties(kernel)
    for path, part in list(kernel.named_modules()):
        if type(part).__name__ == "WhiteNoise":
            raise ValueError("`kernel` holds WhiteNoise, which is no function of its inputs. Use the model's `noise`.")
        found, constrained = {}, getattr(part, "_pyro_params", {})
        for name in getattr(part, "_pyro_samples", ()):
            if not isinstance(prior := getattr(part, "_priors", {}).get(name), torch.distributions.Distribution):
                raise _untranslatable(name)
            found[name] = hyper(prior, name, constraints.real)
        of_guides = tuple(f"{name}_" for name in found)
        for tensor, raw in part.named_parameters(recurse=False):
            if not (name := tensor.removesuffix("_unconstrained")).startswith(of_guides):
                constraint = constrained[name][0] if name in constrained else constraints.real
                found[name] = Hyper(transform_to(constraint)(raw.detach()), constraint, fixed=not raw.requires_grad)
        for name, own in found.items():
            delattr(part, name)
            part.register_buffer(name, own.value)
            yield (whole := f"{path}.{name}".lstrip(".")), own, whole, Tensor.double
