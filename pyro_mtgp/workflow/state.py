"""Keeping a fit apart from Pyro's param store, torch's random state and the user's own modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..algebra.tape import holding
from ..checks import require_count
from ..devices import device_of, on


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Random numbers from `seed`, with the caller's own stream left where it was."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=range(len(gpus))):
        for generator in (torch.default_generator, *gpus):
            generator.manual_seed(require_count(seed, "seed", least=0))
        yield


class Snapshot:
    """The parameters in the store, and their values, at one moment, and the default device then."""

    def __init__(self) -> None:
        self.state, self.device = pyro.get_param_store().get_state(), torch.get_default_device()
        self.values = {p: p.detach().clone() for p in self.state["params"].values()}
        self.of_modules = [name for name, p in self.state["params"].items() if isinstance(p, torch.nn.Parameter)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A store of its own, with these values in it. Whatever changes them meanwhile is undone."""
        state = {key: dict(part) for key, part in self.state.items()}
        with poutine.block(), pyro.get_param_store().scope(state), holding(self.values), on(self.device):
            yield


def first_run(model: Callable[[], Any], guide: Callable[[], Any]) -> tuple[Any, Snapshot]:
    """Runs the model under its guide in an empty store, which checks the data and makes every parameter."""
    with poutine.block(), pyro.get_param_store().scope(), torch.no_grad():
        trace = poutine.trace(poutine.replay(model, poutine.trace(guide).get_trace())).get_trace()
        for site in trace.nodes.values():
            if site["type"] == "sample" and hasattr(site["fn"], "observed") and site["is_observed"]:
                site["fn"].observed(site["value"])
        return trace, Snapshot()


def copied(arguments: Any) -> Any:
    """A model's arguments with every array copied, so that a later edit of the user's cannot reach a posterior.

    Tensors on the CPU go to the default device, and a memory-mapped array stays on disk.
    """

    def copy(x: Any) -> Any:
        if isinstance(x, Tensor) and not x.requires_grad:
            return x.to(device_of(x), copy=True)
        return x.copy() if isinstance(x, np.ndarray) and not isinstance(x, np.memmap) else x

    return {k: copy(v) for k, v in arguments.items()} if isinstance(arguments, dict) else tuple(map(copy, arguments))
