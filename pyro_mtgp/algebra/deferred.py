"""Computations that keep no graph, and redo their work a block at a time for the gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Pullback = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Takes the outputs' gradients and a fresh leaf for each input, and fills in the leaves' `.grad`."""


def gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
    """`grads` pulled back to each of `inputs` that has a gradient, with a graph unless under `no_grad`."""
    ends, weights = zip(*((y, grad) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad), strict=True)
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(ends, wanted, weights, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]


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
        if torch.is_grad_enabled():  # a second derivative needs the whole graph after all
            inputs = [x.view_as(x) for x in ctx.saved_tensors]
            return None, *gradients(ctx.evaluate(*inputs)[0], inputs, grads)
        needed = ctx.needs_input_grad[1:]
        leaves = [x.detach().requires_grad_(need) for x, need in zip(ctx.saved_tensors, needed, strict=True)]
        ctx.pullback(grads, leaves)
        return None, *(x.grad if need else None for x, need in zip(leaves, needed, strict=True))


def deferred(evaluate: Callable[..., tuple[Sequence[Tensor], Pullback]], *inputs: Tensor) -> Sequence[Tensor]:
    """The outputs of `evaluate(*inputs)`, differentiated by the pullback that it returns beside them."""
    return _Deferred.apply(evaluate, *inputs)
