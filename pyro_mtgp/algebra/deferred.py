"""Computations that keep no graph, and redo their work a block at a time for the gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Pullback = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Takes the outputs' gradients and a fresh leaf for each input, and fills in the leaves' `.grad`."""


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evaluate: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.pullback = evaluate(*inputs)
        ctx.evaluate = evaluate
        ctx.save_for_backward(*inputs)
        # Aliases, lest the pullback hold its own outputs in a cycle that is never collected.
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():  # a second derivative needs the whole graph after all
            inputs = [x.view_as(x) for x in ctx.saved_tensors]
            pairs = [(y, g) for y, g in zip(ctx.evaluate(*inputs)[0], grads, strict=True) if y.requires_grad]
            wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
            outputs, cotangents = zip(*pairs, strict=True)
            found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=True, allow_unused=True))
            return None, *(next(found) if need else None for need in needed)
        leaves = [x.detach().requires_grad_(need) for x, need in zip(ctx.saved_tensors, needed, strict=True)]
        ctx.pullback(grads, leaves)
        return None, *(x.grad if need else None for x, need in zip(leaves, needed, strict=True))


def deferred(evaluate: Callable[..., tuple[Sequence[Tensor], Pullback]], *inputs: Tensor) -> Sequence[Tensor]:
    """The outputs of `evaluate(*inputs)`, differentiated by the pullback that it returns beside them."""
    return _Deferred.apply(evaluate, *inputs)
