"""Keeping a step's temporaries in the process."""

import torch


def keep_heap() -> None:
    """Lets glibc keep freed arrays for reuse, instead of faulting their pages in again at every step.

    It trims the heap beyond twice the largest block under 32 MB that it has seen freed. Freeing one
    such block, untouched, is free and sets nothing. Without it, page faults take a third of a step.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
