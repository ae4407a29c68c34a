"""Running a recording again, without the Python that chose its operations.

Every tensor has a fixed place, so a replay is a flat list of calls on the same memory. Each value that Python read,
to take a branch, becomes a guard. On a GPU the list is one CUDA graph, whose guards are judged there.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .calls import Missed, Step, repeated
from .graphs import captured
from .recording import Call, Recording, View, views_in

_ITEM, _EQUAL = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default


def _needed(calls: list[Call], outputs: list[View]) -> list[Call]:
    """Those that an output, a guard or the world outside depends on. Even an unused draw moves the generator on."""
    wanted, kept = {x.storage for x in outputs}, []
    own = {storage for call in calls for storage in call.writes - call.reads}
    for call in reversed(calls):
        sized = torch.Tag.dynamic_output_shape in getattr(call.op, "tags", ())
        if call.random or sized or not call.writes or call.writes & wanted or call.writes - own:
            wanted |= call.reads
            kept.append(call)
    return kept[::-1]


class _Memory:
    """A place for each storage. One that is finished with serves the next of its size, while it is still in cache."""

    def __init__(self) -> None:
        self.places: dict[int, torch.UntypedStorage] = {}
        self.free = defaultdict[Any, list[torch.UntypedStorage]](list)

    def take(self, x: View) -> None:
        if x.storage not in self.places:
            size, device = x.tensor.untyped_storage().nbytes(), x.tensor.device
            free = self.free[size, device]
            self.places[x.storage] = free.pop() if free else torch.UntypedStorage(size, device=device)

    def release(self, storages: Iterable[int]) -> None:
        for place in (self.places[storage] for storage in sorted(storages) if storage in self.places):
            self.free[place.nbytes(), place.device].append(place)

    def tensor(self, x: View) -> Tensor:
        recorded = x.tensor
        if x.storage not in self.places:  # a constant
            return recorded
        layout = recorded.storage_offset(), recorded.shape, recorded.stride()
        return recorded.new_empty(0).set_(self.places[x.storage], *layout)


class _Placed(NamedTuple):
    """A call, with tensors in their places."""

    call: Call
    args: Any
    kwargs: Any
    results: list[Tensor | None]

    def step(self, held: Tensor | None) -> Step | None:
        """A guard that fails raises `Missed`, or where it can, clears `held` instead."""
        call, args, kwargs, results = self
        if views_in(call.result) or call.result is None:
            return repeated(call.op, args, kwargs, results)
        if held is not None and call.op is _ITEM:
            return lambda: held.logical_and_(args[0].reshape(()) == call.result)
        if held is not None and call.op is _EQUAL and args[0].shape == args[1].shape:
            return lambda: held.logical_and_((args[0] == args[1]).all() == call.result)
        return partial(_expect, args[0].item if call.op is _ITEM else partial(call.op, *args, **kwargs), call.result)


def _expect(read: Step, recorded: Any) -> None:
    if read() != recorded:
        raise Missed


def _place(calls: list[Call], memory: _Memory, kept: set[int]) -> list[_Placed]:
    last, placed = {storage: i for i, call in enumerate(calls) for storage in call.reads | call.writes}, []
    for i, call in enumerate(calls):
        parts = call.result if isinstance(call.result, list | tuple) else [call.result] * (call.result is not None)
        made = [x if isinstance(x, View) and x.storage not in call.reads else None for x in parts]
        for x in views_in(made):
            memory.take(x)
        placed.append(_Placed(call, *tree_map_only(View, memory.tensor, (*call.arguments, made))))
        memory.release(storage for storage in (call.reads | call.writes) - kept if last[storage] == i)
    return placed


def _run(steps: list[Step]) -> None:
    try:
        with np.errstate(all="ignore"), torch.inference_mode():
            for step in steps:
                step()
    except Exception as error:  # the function itself runs next, and raises again if the fault is its own
        raise Missed from error


def _runner(placed: list[_Placed], inputs: list[Tensor]) -> Step:
    def listed(held: Tensor | None) -> list[Step]:
        return [step for call in placed if (step := call.step(held))]

    if inputs and all(x.is_cuda for x in (*inputs, *(x for call in placed for x in call.results if x is not None))):
        held = inputs[0].new_ones((), dtype=torch.bool)
        if graph := captured(partial(_run, [partial(held.fill_, True), *listed(held)]), held):
            return graph
    return partial(_run, listed(None))


class Replay(NamedTuple):
    """Calling it gives the outputs for new inputs, or raises `Missed` if it does not hold for them."""

    inputs: list[Tensor]
    run: Step
    outputs: list[Tensor]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        with torch.inference_mode():
            for place, x in zip(self.inputs, inputs, strict=True):
                if x.shape != place.shape or x.dtype != place.dtype:
                    raise Missed
                place.copy_(x)
        self.run()
        return [x.clone() for x in self.outputs]


@torch.inference_mode()
def in_stages(recording: Recording, *sizes: tuple[int, int]) -> list[Replay]:
    """Replays to be called in turn, with these numbers of inputs and outputs. Each starts where its inputs are read."""
    (inputs, calls, outputs), memory, stages = recording, _Memory(), []
    for x in inputs:
        memory.take(x)
        memory.tensor(x).copy_(x.tensor)
    placed = _place(_needed(calls, outputs), memory, {x.storage for x in (*inputs, *outputs)})
    for taken, given in sizes:
        own, inputs = [memory.tensor(x) for x in inputs[:taken]], inputs[taken:]
        later = {x.storage for x in inputs}
        end = next((i for i, each in enumerate(placed) if each.call.reads & later), len(placed))
        stages.append(Replay(own, _runner(placed[:end], own), [memory.tensor(x) for x in outputs[:given]]))
        placed, outputs = placed[end:], outputs[given:]
        if placed:  # capturing the next stage runs it, and unwritten memory could hold any index
            stages[-1].run()
    return stages


def replay(recording: Recording) -> Replay:
    return in_stages(recording, (len(recording.inputs), len(recording.outputs)))[0]
