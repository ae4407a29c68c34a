"""The processes that share one fit."""

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as distributed
from torch import Tensor

from ..algebra.shards import num_processes, summed, talking

TIMEOUT = timedelta(minutes=10)
"""With a process that is alive but silent. One that dies is noticed at once."""


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> Self:
        """All of torch.distributed's processes, which it connects if torchrun started them and nobody has yet."""
        if num_processes() == 1 < int(os.environ.get("WORLD_SIZE", 1)) and distributed.is_torchelastic_launched():
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
            with talking():
                distributed.init_process_group(backend, timeout=TIMEOUT)
            # Otherwise gloo's threads can outlive the interpreter, and abort a run that has finished.
            atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
        return cls() if num_processes() == 1 else cls(distributed.get_rank(), num_processes())

    def device(self, asked: Any) -> Any:
        """Plain "cuda" means a GPU for each process on a machine."""
        if self.size > 1 and str(asked) == "cuda" and torch.cuda.is_available():
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        return asked

    def seed(self, seed: int) -> int:
        """Another for each process."""
        return seed * self.size + self.rank

    def average(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        return parts if self.size == 1 else [part / self.size for part in summed(parts)]

    def gathered(self, own: Any) -> list[Any]:
        """What each process passes."""
        everyone = [own] * self.size
        if self.size > 1:
            with talking():
                distributed.all_gather_object(everyone, own)
        return everyone

    def require_same(self, own: Any, what: str) -> None:
        if any(other != own for other in self.gathered(own)):
            raise ValueError(
                f"The processes have different {what}. Give each the whole of the same data and model, and `fit` "
                "shares out the rows. For a separate fit in each, pass distributed=False."
            )
