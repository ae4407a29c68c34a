"""The quickest way to repeat one of torch's operations on the same memory, with the same bits as its result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

Step = Callable[[], Any]

_SMALL = 8192
# IEEE 754 fixes the results of these, and NumPy takes a quarter of torch's time to start one.
_UFUNCS: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "isnan": np.isnan, "bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or},
}
_TAKE_OUT = {"mm", "bmm", "mv", "addmm", "dot", "cat", "stack", "index_select", "tril", "amax", "amin", "sum", "mean"}
_MAKE_EMPTY = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_MAKE_ZEROS = {"zeros", "zeros_like", "new_zeros"}


class Missed(Exception):
    """A recording does not hold for these inputs."""


def repeated(op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: list[Tensor | None]) -> Step | None:
    """A function that leaves op(*args, **kwargs) in `results`, where None marks one that needs no copy."""
    name = op.overloadpacket.__name__ if hasattr(op, "overloadpacket") else ""
    out = results[0] if len(results) == 1 else None
    if name in _MAKE_EMPTY:
        return None
    if out is not None and name in _MAKE_ZEROS:
        return out.zero_
    if out is not None and name in ("clone", "_to_copy"):
        return partial(out.copy_, args[0])
    in_place = name.endswith("_") and not name.startswith("_") and hasattr(Tensor, name)
    if (target := args[0] if in_place else out) is not None:
        if not kwargs and (step := _by_numpy(name.rstrip("_"), list(args), target)):
            return step
        if name.rstrip("_") in ("add", "sub", "mul", "div") and not isinstance(args[1], Tensor):
            # torch would otherwise turn the 2 of x * 2 into a tensor at every call.
            args = [args[0], _number(args[1], args[0]), *args[2:]]
    if in_place and (name == "copy_" or torch.Tag.pointwise in op.tags):
        return partial(getattr(Tensor, name), *args, **kwargs)
    if out is not None and (name in _TAKE_OUT or _is_plain_pointwise(op, name)):
        every_dim = [None] * (name in ("sum", "mean") and len(args) == 1)
        return partial(getattr(torch, name), *args, *every_dim, **kwargs, out=out)
    return partial(_copied, partial(getattr(op, "_op", op), *args, **kwargs), results)


def _number(value: Any, beside: Tensor) -> Any:
    exact = beside.dtype in (torch.float32, torch.float64) and not isinstance(value, complex)
    return torch.tensor(value, dtype=beside.dtype, device="cpu") if exact else value


def _is_plain_pointwise(op: Any, name: str) -> bool:
    """Whether torch has a pointwise function of that name, which takes `out`."""
    out = getattr(getattr(op, "overloadpacket", None), "out", None)
    own = out is not None and torch.Tag.generated not in out.tags
    return own and torch.Tag.pointwise in op.tags and hasattr(torch, name)


def _by_numpy(name: str, args: list[Any], out: Tensor) -> Step | None:
    if name == "pow" and not isinstance(args[1], Tensor) and args[1] == 2:
        name, args = "mul", [args[0], args[0]]
    dtypes = {x.dtype for x in args if isinstance(x, Tensor)}
    if name not in _UFUNCS or len(args) != _UFUNCS[name].nin or not out.is_cpu or out.numel() > _SMALL:
        return None
    if dtypes not in ([{torch.bool}] if name.startswith("bitwise") else [{torch.float64}, {torch.float32}]):
        return None
    operands = [x if isinstance(x, Tensor) else _number(x, args[0]) for x in (*args, out)]
    if not all(isinstance(x, Tensor) for x in operands):
        return None
    return partial(_UFUNCS[name], *(x.numpy() for x in operands))


def _copied(call: Step, results: list[Tensor | None]) -> None:
    found = call()
    for result, part in zip(results, [found] if isinstance(found, Tensor) else found or (), strict=True):
        if result is not None:
            if result.shape != part.shape:
                raise Missed
            result.copy_(part)
