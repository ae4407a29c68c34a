"""A function of tensors that is recorded while it runs, and replayed from then on."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .calls import Missed
from .recording import fresh, record
from .replay import Replay, replay

MAX_TAPES = 6
_STALE = (
    "The model has changed in a way that torch cannot see, so its recent evaluations may have been "
    "out of date. Make it depend on its sites, parameters and arguments alone."
)


_inside_taped = ContextVar("inside_taped", default=False)


def may_tape(inputs: Sequence[Tensor]) -> bool:
    """Whether these are plain tensors, and no tape of a larger function, or other tracer, needs to see the work."""
    plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in inputs)
    return plain and not _inside_taped.get() and _get_current_dispatch_mode() is None


class _Tape(NamedTuple):
    run: Replay
    random: bool

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        rewind = _bookmark(inputs) if self.random else lambda: None
        try:
            return self.run(*inputs)
        except Missed:
            rewind()
            raise


def _bookmark(inputs: Sequence[Tensor]) -> Callable[[], Any]:
    """A function that puts the random generators back where they are now."""
    gpus = {x.device.index for x in inputs if x.is_cuda}
    states = [(g, g.get_state()) for g in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus))]
    return lambda: [generator.set_state(state) for generator, state in states]


class Taped:
    """`function`, sooner. Its results must follow from its inputs and torch's random state alone.

    It waits `patience` calls before it records. A tape is trusted once it has matched `function` at other
    inputs, and is checked again at doubling intervals. A call that no tape fits runs `function` itself.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], patience: int = 0) -> None:
        self.function, self.patience, self.tapes = function, patience, list[_Tape]()
        self.trial: tuple[_Tape, list[Tensor] | None] | None = None
        self.spare, self.credit, self.hits, self.audit, self.too_large = MAX_TAPES, 30, 0, 100, False

    @property
    def gave_up(self) -> bool:
        return not (self.tapes or self.spare or self.trial)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not may_tape(inputs):
            return self.function(*inputs)
        with _inside_taped.set(True):
            return self._soonest(inputs)

    def _soonest(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.patience > 0 or self.gave_up:
            self.patience -= 1
            return self.function(*inputs)
        if self.hits >= self.audit and self.tapes and not self.trial:
            self.trial, self.audit = (self.tapes.pop(0), None), 2 * self.hits
        for i, tape in enumerate(self.tapes):
            with suppress(Missed):
                outputs = tape(*inputs)
                self.tapes.insert(0, self.tapes.pop(i))
                self.hits += 1
                return outputs
        self.credit -= 1
        if self.credit + self.hits < 0:  # its branches change too often for tapes to pay
            self._give_up()
        if self.trial:
            return self._checked(*self.trial, inputs)
        return self._recorded(inputs) if self.spare else self.function(*inputs)

    def _give_up(self) -> None:
        self.tapes, self.spare, self.trial = [], 0, None

    def _recorded(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs, recording = record(self.function, *inputs)
        self.too_large, self.spare = recording is None, 0 if recording is None else self.spare - 1
        if recording is not None and _finite(outputs):
            random = any(call.random for call in recording.calls)
            with suppress(Missed):
                self.trial = _Tape(replay(recording), random), list(map(fresh, inputs))
        return outputs

    def _checked(self, tape: _Tape, recorded_on: list[Tensor] | None, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        rewind, replayed = _bookmark(inputs), None
        with suppress(Missed):
            replayed = tape(*inputs)
        rewind()
        outputs = self.function(*inputs)
        if replayed is None:
            self.trial, self.tapes = None, self.tapes + [tape] * (recorded_on is None)
        elif _finite(outputs) and not (recorded_on and all(map(torch.equal, inputs, recorded_on, strict=True))):
            self.trial, self.tapes = None, [tape, *self.tapes]
            if not all(map(_agree, replayed, outputs, strict=True)):  # it reads something that no tape sees
                self._give_up()
                if recorded_on is None:
                    warnings.warn(_STALE, stacklevel=2)
        return outputs

    def __reduce__(self) -> Any:
        return Taped, (self.function,)


def _finite(outputs: Sequence[Tensor]) -> bool:
    return all(x.isfinite().all() for x in outputs)


def _agree(a: Tensor, b: Tensor) -> bool:
    if not b.is_floating_point():
        return a.equal(b)
    # A GPU adds in no fixed order.
    return bool((a - b).norm() <= torch.finfo(b.dtype).eps ** (0.6 if b.is_cpu else 0.3) * b.norm())


@contextmanager
def holding(values: dict[Tensor, Tensor]) -> Iterator[None]:
    """Puts copies of `values` in their tensors for a while. A module keeps its own tensors, so a scope cannot."""
    before = [(p, p.data, p.grad) for p in values]
    try:
        for p, value in values.items():
            p.data, p.grad = value.detach().clone(), None
        yield
    finally:
        for p, data, grad in before:
            p.data, p.grad = data, grad


class Stateful:
    """`Taped`, for a `function` that also reads the tensors in `state`, and changes them in place if it `writes`."""

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], writes: bool, patience: int
    ) -> None:
        self.function, self.state, self.written = function, list(state), list(state) * writes

        def pure(*inputs: Tensor, written: list[Tensor] = self.written) -> list[Tensor]:
            with holding(dict(zip(state, inputs, strict=False))):
                results = function(*inputs[len(state) :])
                return [*(x.detach() for x in written), *results]

        self.taped = Taped(pure, patience)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.taped.gave_up:
            with _inside_taped.set(True):
                return self.function(*inputs)
        outputs = self.taped(*self.state, *inputs)
        if self.written:
            with torch.no_grad():
                torch._foreach_copy_(self.written, list(outputs[: len(self.written)]))
        return outputs[len(self.written) :]
