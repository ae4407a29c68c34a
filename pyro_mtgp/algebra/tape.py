"""A function of tensors, recorded as torch's own operations, so that later calls skip the Python that chose them.

Whatever does not depend on the inputs is kept as a constant. Each value that Python read, to take a
branch, becomes a guard, and a call on which a guard fails runs the function itself.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

MAX_BYTES = 2**27
"""Of a call's temporaries. Beyond this, Python is a small part of its time."""
MAX_TAPES = 6

P = ParamSpec("P")
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_ARITHMETIC = {"add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"}
_SHAPE_ONLY = {f"{a}{kind}{b}" for kind in ("zeros", "ones", "empty", "full") for a, b in (("new_", ""), ("", "_like"))}


class Missed(Exception):
    """The tape does not hold for these inputs."""


class _TooLarge(Missed):
    pass


class _View:
    """Where a tensor's values lie. It keeps them alive, so that no other tensor takes their place."""

    def __init__(self, x: Tensor) -> None:
        self.tensor, self.storage = x.detach(), x.untyped_storage()._cdata
        self.key = (self.storage, tuple(x.shape), x.stride(), x.storage_offset(), x.dtype)


class _Call(NamedTuple):
    op: Any
    arguments: Any
    result: Any
    reads: set[int]
    writes: set[int]
    mutates: bool


def _views(tree: Any) -> list[_View]:
    return [x for x in tree_leaves(tree) if isinstance(x, _View)]


def _storages(tree: Any) -> set[int]:
    return {x.storage for x in _views(tree)}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.paused, self.room = False, MAX_BYTES

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.paused or self.room < 0:
            return op(*args, **kwargs)
        self.paused = True
        try:
            arguments = tree_map_only(Tensor, _View, (args, kwargs))
            found = tree_map_only(Tensor, _View, result := op(*args, **kwargs))
        finally:
            self.paused = False
        reads, mutated = _storages(arguments), set()
        made = {x.storage: x.tensor.nbytes for x in _views(found) if x.storage not in reads}
        if schema := getattr(op, "_schema", None):
            given = dict(zip((a.name for a in schema.arguments), arguments[0], strict=False)) | arguments[1]
            if torch.Tag.inplace_view not in op.tags:
                mutated = _storages([given.get(a.name) for a in schema.arguments if a.is_write])
            reads = set() if op.overloadpacket.__name__ in _SHAPE_ONLY else reads
        if made or mutated or not _views(found):  # a view is no work, and is made again where it is used
            self.calls.append(_Call(op, arguments, found, reads, made.keys() | mutated, bool(mutated)))
        self.room -= sum(made.values())
        return result


class _Readers(TorchFunctionMode):
    """Notes the reads that pass by torch's dispatcher."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READERS:
            _whole(Tensor.tolist, args[:1], {})
        return function(*args, **kwargs or {})


def _whole(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    mode = _get_current_dispatch_mode()
    return mode.run(function, args, kwargs) if isinstance(mode, _Recorder) else function(*args, **kwargs)


def opaque(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Where it has no gradient to record, a tape calls `function` itself, and so needs no guard on its branches."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return function(*args, **kwargs) if torch.is_grad_enabled() else _whole(function, args, kwargs)

    return call


def _varying(calls: list[_Call], inputs: set[int]) -> list[_Call]:
    """The calls that touch storage which depends on the inputs, or which changes after one of those has read it."""
    varying, size = set(inputs), 0
    while size < (size := len(varying)):
        read: set[int] = set()
        for call in calls:
            if varying & (call.reads | call.writes) or read & call.writes:
                varying |= call.writes
                read |= call.reads
    return [call for call in calls if varying & (call.reads | call.writes)]


def _expect(found: Any, recorded: Any) -> None:
    if found != recorded:
        raise Missed


class _Program:
    """Builds a Python function from calls."""

    def __init__(self, inputs: list[_View]) -> None:
        self.graph, self.constants, self.effects = fx.Graph(), list[Any](), set[fx.Node]()
        self.nodes: dict[Any, fx.Node] = {}
        self.owners: dict[int, tuple[fx.Node, torch.dtype]] = {}
        for i, x in enumerate(inputs):
            self.own(x, self.graph.placeholder(f"x{i}"))
        self.table = self.graph.placeholder("constants")

    def own(self, x: _View, node: fx.Node) -> None:
        if x.storage not in self.owners:
            self.owners[x.storage], self.nodes[x.key] = (node, x.tensor.dtype), node

    def constant(self, value: Any) -> fx.Node:
        self.constants.append(value)
        return self.graph.call_function(operator.getitem, (self.table, len(self.constants) - 1))

    def node(self, x: Any) -> Any:
        if not isinstance(x, _View):
            return x if isinstance(x, int | None) else self.constant(x)
        if x.storage not in self.owners:
            return self.constant(x.tensor)
        if x.key not in self.nodes:
            owner, dtype = self.owners[x.storage]
            if dtype != x.tensor.dtype:
                raise Missed
            self.nodes[x.key] = self.graph.call_method("as_strided", (owner, *x.key[1:4]))
        return self.nodes[x.key]

    def add(self, call: _Call) -> None:
        args, kwargs = tree_map(self.node, (_wrapped_numbers(call), call.arguments[1]))
        made = self.graph.call_function(operator.call, (self.constant(getattr(call.op, "_op", call.op)), *args), kwargs)
        if call.mutates:
            self.effects.add(made)
        if isinstance(call.result, _View):
            self.own(call.result, made)
            if torch.Tag.dynamic_output_shape in getattr(call.op, "tags", ()):
                self.guard(self.graph.call_function(getattr, (made, "shape")), call.result.tensor.shape)
        elif _views(call.result):
            for i, part in enumerate(call.result):
                if part is not None:
                    self.own(part, self.graph.call_function(operator.getitem, (made, i)))
        else:
            self.guard(made, call.result)

    def guard(self, node: fx.Node, recorded: Any) -> None:
        self.effects.add(self.graph.call_function(_expect, (node, self.constant(recorded))))

    def function(self, outputs: list[_View]) -> Callable[..., list[Tensor]]:
        self.graph.output([self.node(x) for x in outputs])
        self.graph.eliminate_dead_code(lambda node: node in self.effects or node.op in ("placeholder", "output"))
        forward, constants = fx.GraphModule({}, self.graph).forward, self.constants
        return torch.inference_mode()(lambda *inputs: forward(*map(_fresh, inputs), constants))


def _wrapped_numbers(call: _Call) -> Any:
    """Its positional arguments. torch would otherwise turn the 2 of x * 2 into a tensor at every call."""
    args, result = call.arguments[0], call.result
    if getattr(call.op, "__name__", "").replace("_", "") in _ARITHMETIC and result.tensor.dtype == torch.float64:
        return args[0], args[1] if isinstance(args[1], _View) else torch.tensor(args[1], dtype=torch.float64), *args[2:]
    return args


def _fresh(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def record(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Callable[..., list[Tensor]]:
    """Raises `Missed` if `function` cannot be taped, and so does the result where one of its guards fails."""
    inputs = tuple(map(_fresh, inputs))
    views = [_View(x) for x in inputs]
    with _Readers(), _Recorder() as recorder:
        outputs = function(*inputs)
    if recorder.room < 0:
        raise _TooLarge
    program = _Program(views)
    for call in _varying(recorder.calls, _storages(views)):
        program.add(call)
    return program.function([_View(x) for x in outputs])


class Taped:
    """`function`, sooner. It must give the same results for the same inputs, which keep their shapes.

    A tape is trusted only once it has matched `function` on other inputs than those that it was recorded on.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self.function, self.tapes = function, list[Any]()
        self.trial: Any = None
        self.spare, self.credit, self.too_large = MAX_TAPES, 30, False

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for i, tape in enumerate(self.tapes):
            try:
                outputs = tape(*inputs)
            except Missed:
                continue
            self.tapes.insert(0, self.tapes.pop(i))
            self.credit += 1
            return outputs
        outputs = self.function(*inputs)
        self.credit -= 1
        if self.credit < 0:  # its branches change too often for tapes to pay
            self.tapes, self.spare = [], 0
        if (self.spare or self.trial) and all(x.isfinite().all() for x in outputs):
            self._learn(inputs, outputs)
        return outputs

    def _learn(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if self.trial:
            tape, recorded_on = self.trial
            if all(map(torch.equal, inputs, recorded_on)):
                return
            self.trial = None
            with suppress(Missed):
                if all(map(_agree, tape(*inputs), outputs)):
                    self.tapes.insert(0, tape)
                else:  # it reads its inputs in some way that no tape sees
                    self.tapes, self.spare = [], 0
                return
        if self.spare:
            try:
                self.trial = record(self.function, *inputs), list(map(_fresh, inputs))
                self.spare -= 1
            except Missed as missed:
                self.spare, self.too_large = 0, isinstance(missed, _TooLarge)

    def __reduce__(self) -> Any:
        return Taped, (self.function,)


def _agree(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() <= torch.finfo(b.dtype).eps ** 0.6 * b.norm())
