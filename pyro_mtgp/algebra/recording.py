"""Recording a function of tensors as torch's own operations."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from .memory import block

MAX_BYTES = 2**27
"""Of a call's temporaries on a CPU. Beyond this, Python is a small part of its time."""

P = ParamSpec("P")
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_NUMBER_READERS = (Tensor.__float__, Tensor.__int__, Tensor.__index__)
_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_SHAPE_ONLY = {f"{a}{kind}{b}" for kind in ("zeros", "ones", "empty", "full") for a, b in (("new_", ""), ("", "_like"))}


class View:
    """Where a tensor's values lie. It keeps them alive, so that no other tensor takes their place."""

    def __init__(self, x: Tensor) -> None:
        self.tensor, self.storage = x.detach(), x.untyped_storage()._cdata


class Call(NamedTuple):
    op: Any
    arguments: Any
    result: Any
    reads: set[int]
    writes: set[int]
    random: bool


def views_in(tree: Any) -> list[View]:
    return [x for x in tree_leaves(tree) if isinstance(x, View)]


def _storages(tree: Any) -> set[int]:
    return {x.storage for x in views_in(tree)}


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[View]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.varying, self.paused = _storages(inputs), False
        self.room = min(2**32, max((block(x.tensor, MAX_BYTES) for x in inputs), default=MAX_BYTES))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def _view(self, x: Tensor) -> View | None:
        if x.layout == torch.strided and not (x.is_complex() or x.is_neg()):
            return View(x)
        self.room = -1  # its storage alone does not give its values
        return None

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if getattr(op, "namespace", "") == "c10d":  # a replay that missed would send its message twice
            self.room = -1
        if self.paused or self.room < 0:
            return op(*args, **kwargs)
        self.paused = True
        try:
            arguments = tree_map_only(Tensor, self._view, (args, kwargs))
            found = tree_map_only(Tensor, self._view, result := op(*args, **kwargs))
        finally:
            self.paused = False
        reads, mutated = _storages(arguments), set()
        made = {x.storage: x.tensor.nbytes for x in views_in(found) if x.storage not in reads}
        if schema := getattr(op, "_schema", None):
            given = dict(zip((a.name for a in schema.arguments), arguments[0], strict=False)) | arguments[1]
            if torch.Tag.inplace_view not in op.tags:
                mutated = _storages([given.get(a.name) for a in schema.arguments if a.is_write])
            reads = set() if op.overloadpacket.__name__ in _SHAPE_ONLY else reads
        if made or mutated or not views_in(found):  # a view is no work, and is made again where it is used
            random, writes = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()), made.keys() | mutated
            self.calls.append(Call(op, arguments, found, reads, writes, random))
            self.varying |= writes if random or self.varying & reads else set()
        self.room -= sum(made.values())
        return result


class _Readers(TorchFunctionMode):
    """Notes the reads that pass by torch's dispatcher."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(mode := _get_current_dispatch_mode(), _Recorder):
            read = args[:1] if function in _READERS else ()
            if function in _MAKERS:
                read = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, list | tuple)]
            elif function in (torch.tensor_split, Tensor.tensor_split):
                read = args[1:], kwargs
            elif function in _NUMBER_READERS:
                mode.run(torch.ops.aten._local_scalar_dense.default, args, {})
            for x in (x for x in tree_leaves(read) if isinstance(x, Tensor)):
                mode.run(Tensor.tolist, (x,), {})
        return function(*args, **kwargs or {})


def opaque(argument: str) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """For a function whose branches follow `argument`. Where that varies, a CPU's tape calls the function itself."""

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        place = list(inspect.signature(function).parameters).index(argument)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Tensor:
            mode, x = _get_current_dispatch_mode(), args[place]
            whole = isinstance(mode, _Recorder) and x.is_cpu and not torch.is_grad_enabled()
            if whole and x.untyped_storage()._cdata in mode.varying:  # type: ignore[union-attr]
                return mode.run(function, args, kwargs)  # type: ignore[union-attr]
            return function(*args, **kwargs)

        return call

    return decorate


def _varying(calls: list[Call], varying: set[int]) -> list[Call]:
    """The calls that touch `varying` storage, or storage that changes after one of those has read it."""
    size = 0
    while size < (size := len(varying)):
        read: set[int] = set()
        for call in calls:
            if varying & (call.reads | call.writes) or read & call.writes:
                varying |= call.writes
                read |= call.reads
    return [call for call in calls if varying & (call.reads | call.writes)]


class Recording(NamedTuple):
    """What a function did that depends on its inputs or on chance. All else is constant."""

    inputs: list[View]
    calls: list[Call]
    outputs: list[View]


def fresh(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def record(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> tuple[Sequence[Tensor], Recording | None]:
    """The function's results, and its recording unless that is too large or cannot be replayed."""
    inputs = tuple(map(fresh, inputs))
    views = [View(x) for x in inputs]
    with _Readers(), _Recorder(views) as recorder:
        outputs = function(*inputs)
    if recorder.room < 0:
        return outputs, None
    return [fresh(x) for x in outputs], Recording(
        views, _varying(recorder.calls, recorder.varying), [View(x) for x in outputs]
    )
