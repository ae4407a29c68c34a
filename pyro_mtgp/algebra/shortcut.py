"""One differentiable part of a larger program, with its value and its gradient replayed from a tape.

Stock SVI and MCMC run the user's model in Python at every step, so only parts of it can be taped.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from .calls import Missed
from .deferred import gradients
from .recording import MAX_BYTES, record
from .replay import Replay, in_stages
from .tape import may_tape

Function = Callable[..., Sequence[Tensor]]

PATIENCE = 20
"""Calls before the first recording. Each later one waits twice as long as the last."""
_CREDIT, _MISS = 20, 4


@dataclass(eq=False)
class _Tape:
    key: Hashable
    forward: Replay
    backward: Replay
    reached: list[bool]
    """Which inputs get a gradient."""
    holds: object = None
    """The call whose intermediate values are in its memory."""
    credit: int = _CREDIT
    lock: Lock = field(default_factory=Lock)


def _recorded(key: Hashable, function: Function, inputs: Sequence[Tensor]) -> _Tape | None:
    outputs, reached = function(*inputs), list[bool]()
    if not all(y.requires_grad for y in outputs):
        return None

    def both(*tensors: Tensor) -> list[Tensor]:
        leaves = [leaf.requires_grad_(x.requires_grad) for leaf, x in zip(tensors, inputs, strict=False)]
        outputs = function(*leaves)
        with torch.no_grad():
            grads = gradients(outputs, leaves, tensors[len(inputs) :])
        reached.extend(grad is not None for grad in grads)
        return [*outputs, *(grad for grad in grads if grad is not None)]

    if (recording := record(both, *inputs, *map(torch.ones_like, outputs))[1]) is None:
        return None
    with suppress(Missed):
        forward, backward = in_stages(recording, (len(inputs), len(outputs)), (len(outputs), sum(reached)))
        return _Tape(key, forward, backward, reached)
    return None


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: _Tape, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.tape, ctx.function = tape, function
        ctx.save_for_backward(*inputs)
        with tape.lock:
            tape.holds = ctx.call = object()
            return tuple(tape.forward(*inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tape, inputs = ctx.tape, ctx.saved_tensors
        with tape.lock, suppress(Missed):
            if tape.holds is ctx.call and not torch.is_grad_enabled():
                tape.holds = None
                found = iter(tape.backward(*grads))
                return None, None, *(next(found) if reached else None for reached in tape.reached)
        # A later call has taken the memory, or this is for a second derivative.
        tape.credit -= _MISS
        with torch.enable_grad():
            outputs = ctx.function(*(inputs := [x.view_as(x) for x in inputs]))
        return None, None, *gradients(outputs, inputs, grads)


class Shortcut:
    """Keeps one tape, for as long as that pays. Its functions must follow from their `key` and inputs alone."""

    def __init__(self) -> None:
        self.tape: _Tape | None = None
        self.wait = self.interval = PATIENCE

    def __call__(self, key: Hashable, function: Function, *inputs: Tensor) -> Sequence[Tensor] | None:
        """`function(*inputs)`, or None where the caller had better work that out for itself."""
        sloped = [x.requires_grad for x in inputs]
        if not (torch.is_grad_enabled() and any(sloped) and may_tape(inputs)):
            return None
        key = key, tuple(sloped), inputs[0].device
        if (tape := self.tape) is None or tape.credit < 0:
            self.tape, self.wait = None, self.wait - 1
            if self.wait < 0 and sum(x.nbytes for x in inputs) < MAX_BYTES / 16:
                self.wait = self.interval = 2 * self.interval
                self.tape = _recorded(key, function, inputs)
            return None
        if tape.key == key:
            with suppress(Missed):
                outputs = _Replayed.apply(tape, function, *inputs)
                tape.credit = min(tape.credit + 1, _CREDIT)
                return outputs
        self.missed()
        return None

    def missed(self) -> None:
        """Hears that a replay was of no use."""
        if tape := self.tape:
            tape.credit -= _MISS

    def __reduce__(self) -> Any:
        return Shortcut, ()
