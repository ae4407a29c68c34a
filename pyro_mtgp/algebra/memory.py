"""Keeping a step's temporaries in the cache, and in the process."""

import torch
from torch import Tensor


def block(like: Tensor, size: int) -> int:
    """`size` on a CPU, where a block of work should stay in cache. A GPU wants fewer and larger launches."""
    return size if like.is_cpu else 64 * size


def keep_heap() -> None:
    """Lets glibc keep freed arrays for reuse, instead of faulting their pages in again at every step.

    It trims the heap beyond twice the largest block under 32 MB that it has seen freed. Freeing one
    such block, untouched, is free and sets nothing. Without it, page faults take a third of a step.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
