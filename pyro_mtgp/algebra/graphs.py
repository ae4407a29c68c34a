"""Work on a GPU as one CUDA graph, which costs one launch."""

import warnings

import torch
from torch import Tensor

from .calls import Missed, Step


def _never_waits(work: Step) -> bool:
    """Whether it runs without the host waiting for the GPU, as a graph must."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.cuda.set_sync_debug_mode("error")
            work()
        except RuntimeError, Missed:
            return False
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return True


def captured(work: Step, held: Tensor) -> Step | None:
    """`work` as a graph, if it can be one. That raises `Missed` where it leaves `held` false."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(held.device), torch.random.fork_rng([held.device]):
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            possible = _never_waits(work)
            stream.synchronize()
            if not possible:
                return None
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()

    def run(_owner_of_its_memory: Step = work) -> None:
        graph.replay()
        if not held:
            raise Missed

    return run
