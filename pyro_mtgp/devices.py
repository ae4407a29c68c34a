"""Where work is done: on the device of its tensors, or on torch's default device if those are on the CPU."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.transforms import _InverseTransform

CPU = torch.device("cpu")


def device_of(x: Tensor) -> torch.device:
    return torch.get_default_device() if x.is_cpu else x.device


def read_device(device: Any) -> torch.device:
    try:
        return torch.zeros((), dtype=torch.float64, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f'`device` is {device!r}, which torch cannot use in float64. Pass "cpu". {error}') from None


def on(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` the default for a while. Setting one slows every call to torch, so it is skipped if it can be."""
    return nullcontext() if device == torch.get_default_device() else device


def moved(x: Any, device: torch.device) -> Any:
    """A tensor, or a prior or constraint with its tensors, on `device`. What is there already is not copied."""
    if isinstance(x, Tensor):
        return x.to(device)
    if isinstance(x, list | tuple):
        parts = [moved(part, device) for part in x]
        return x if all(a is b for a, b in zip(parts, x, strict=True)) else type(x)(parts)
    if not isinstance(x, Distribution | Transform | constraints.Constraint):
        return x
    # A transform caches its inverse, which points back at it.
    own = vars(x) | ({"_inv": None} if isinstance(x, Transform) and not isinstance(x, _InverseTransform) else {})
    changed = {name: new for name, old in own.items() if (new := moved(old, device)) is not old}
    if changed:
        vars(x := copy.copy(x)).update(own | changed)
    return x
