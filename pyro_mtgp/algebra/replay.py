"""Running a recording again, without the Python that chose its operations.

Each value that Python read, to take a branch, becomes a guard. On a GPU the whole replay is one CUDA graph,
whose guards are judged there, and read once at its end.
"""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map

from .recording import Call, Recording, View, fresh, views_in

Replay = Callable[..., list[Tensor]]
_ARITHMETIC = {"add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"}


class Missed(Exception):
    """The recording does not hold for these inputs."""


def _reads_number(x: Tensor, recorded: Any) -> Tensor:
    return x.reshape(()) if recorded is True else x.reshape(()) == recorded


def _reads_equality(a: Tensor, b: Tensor, recorded: bool) -> Tensor:
    return (a == b).all() == recorded if a.shape == b.shape else a.new_ones((), dtype=torch.bool)


def _all(*verdicts: Tensor) -> Tensor:
    return torch.stack(verdicts).all()


_READS: dict[Any, Any] = {
    torch.ops.aten._local_scalar_dense.default: _reads_number,
    torch.ops.aten.equal.default: _reads_equality,
}


def _expect(found: Any, recorded: Any) -> None:
    if found != recorded:
        raise Missed


class _Program:
    """Builds a Python function from calls. If it `defers`, its last result says whether all its guards held."""

    def __init__(self, inputs: list[View], defers: bool) -> None:
        self.defers, self.verdicts = defers, list[fx.Node]()
        self.graph, self.constants, self.effects = fx.Graph(), list[Any](), set[fx.Node]()
        self.nodes: dict[Any, fx.Node] = {}
        self.owners: dict[int, tuple[fx.Node, torch.dtype]] = {}
        for i, x in enumerate(inputs):
            self.own(x, self.graph.placeholder(f"x{i}"))
        self.table = self.graph.placeholder("constants")

    def own(self, x: View, node: fx.Node) -> None:
        if x.storage not in self.owners:
            self.owners[x.storage], self.nodes[x.key] = (node, x.tensor.dtype), node

    def constant(self, value: Any) -> fx.Node:
        self.constants.append(value)
        return self.graph.call_function(operator.getitem, (self.table, len(self.constants) - 1))

    def node(self, x: Any) -> Any:
        if not isinstance(x, View):
            return x if isinstance(x, int | None) else self.constant(x)
        if x.storage not in self.owners:
            return self.constant(x.tensor)
        if x.key not in self.nodes:
            owner, dtype = self.owners[x.storage]
            if dtype != x.tensor.dtype:
                raise Missed
            self.nodes[x.key] = self.graph.call_method("as_strided", (owner, *x.key[1:4]))
        return self.nodes[x.key]

    def add(self, call: Call) -> None:
        args, kwargs = tree_map(self.node, (_wrapped_numbers(call), call.arguments[1]))
        if self.defers and call.op in _READS:
            self.verdicts.append(self.graph.call_function(_READS[call.op], (*args, self.constant(call.result))))
            return
        made = self.graph.call_function(operator.call, (self.constant(getattr(call.op, "_op", call.op)), *args), kwargs)
        if call.mutates or call.random:  # even an unused draw moves the generator on
            self.effects.add(made)
        if not views_in(call.result):
            return self.guard(made, call.result)
        for i, part in enumerate([call.result] if isinstance(call.result, View) else call.result):
            if part is not None:
                node = made if part is call.result else self.graph.call_function(operator.getitem, (made, i))
                self.own(part, node)
                if torch.Tag.dynamic_output_shape in getattr(call.op, "tags", ()):
                    self.guard(self.graph.call_function(getattr, (node, "shape")), part.tensor.shape)

    def guard(self, node: fx.Node, recorded: Any) -> None:
        self.effects.add(self.graph.call_function(_expect, (node, self.constant(recorded))))

    def function(self, outputs: list[View]) -> Callable[..., list[Tensor]]:
        verdicts = [self.graph.call_function(_all, tuple(self.verdicts))] if self.verdicts else [None] * self.defers
        self.graph.output([*map(self.node, outputs), *verdicts])
        self.graph.eliminate_dead_code(lambda node: node in self.effects or node.op in ("placeholder", "output"))
        forward, constants = fx.GraphModule({}, self.graph).forward, self.constants
        return torch.inference_mode()(lambda *inputs: forward(*map(fresh, inputs), constants))


def _wrapped_numbers(call: Call) -> Any:
    """Its positional arguments. torch would otherwise turn the 2 of x * 2 into a tensor at every call."""
    args, result = call.arguments[0], call.result
    if getattr(call.op, "__name__", "").replace("_", "") in _ARITHMETIC and result.tensor.dtype == torch.float64:
        return args[0], args[1] if isinstance(args[1], View) else torch.tensor(args[1], dtype=torch.float64), *args[2:]
    return args


def _compiled(recording: Recording, defers: bool) -> Replay:
    program = _Program(recording.inputs, defers)
    for call in recording.calls:
        program.add(call)
    return program.function(recording.outputs)


def _never_waits(function: Replay, inputs: list[Tensor]) -> bool:
    """Whether it runs without the host waiting for the GPU, as a graph must."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.cuda.set_sync_debug_mode("error")
            function(*inputs)
        except RuntimeError, Missed:
            return False
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return True


def _captured(function: Replay, examples: list[Tensor]) -> Replay | None:
    slots, graph, device = [fresh(x) for x in examples], torch.cuda.CUDAGraph(), examples[0].device
    with torch.cuda.device(device), torch.random.fork_rng([device]):
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            possible = _never_waits(function, slots)
            stream.synchronize()
            if not possible:
                return None
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                *outputs, held = function(*slots)
            finally:
                graph.capture_end()

    @torch.no_grad()
    def run(*inputs: Tensor, _constants: Replay = function) -> list[Tensor]:
        torch._foreach_copy_(slots, list(inputs))
        graph.replay()
        results = [x.clone() for x in outputs]
        if held is not None and not held:
            raise Missed
        return results

    return run


def replay(recording: Recording) -> Replay:
    """Raises `Missed` if there can be none, and so does the result where one of its guards fails."""
    tensors = [x.tensor for x in (*recording.inputs, *views_in([call.result for call in recording.calls]))]
    if recording.inputs and all(x.is_cuda for x in tensors):
        graph = _captured(_compiled(recording, defers=True), tensors[: len(recording.inputs)])
        if graph is not None:
            return graph
    return _compiled(recording, defers=False)
