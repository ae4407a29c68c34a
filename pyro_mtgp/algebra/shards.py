"""Sums over processes that each hold a shard of the rows, on torch.distributed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor


def num_processes() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


@contextmanager
def talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"Another process has died or stopped answering. Start all of them again: a `fit` with a `checkpoint` "
            f"then goes on from there. torch said: {error}"
        ) from None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        with talking():
            distributed.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * num_processes()  # each has the same `grad`, so its sum needs no message


def summed(parts: Sequence[Tensor]) -> list[Tensor]:
    """Each of `parts` summed over the processes, in one message.

    If all then find the same loss from the sums, its gradient is the average of theirs, as under torch's DDP.
    """
    if num_processes() == 1:
        return list(parts)
    sums = _Sum.apply(torch.cat([part.double().flatten() for part in parts])).split([part.numel() for part in parts])
    return [total.view(part.shape).to(part.dtype) for total, part in zip(sums, parts, strict=True)]
