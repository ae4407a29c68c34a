"""An optimiser's state, kept in a file so that an interrupted fit can go on."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import storage
from .loss import Loss
from .team import Team

KIND, VERSION = "checkpoint", 1


class Checkpoint:
    """With no `path` it keeps nothing. Only the first of a team touches the file."""

    def __init__(self, path: Any = None, team: Team | None = None) -> None:
        self.path, self.team, self.due = None if path is None else Path(path), team or Team(), 0.0
        self.saved: Any = None
        if self.path is None:
            return
        if self.team.rank == 0:
            storage.require_folder(self.path, "checkpoint")
        found = self.team.rank == 0 and self.path.exists()
        self.saved = self.team.gathered(storage.read(self.path, KIND, VERSION) if found else None)[0]

    def resume(self, loss: Loss) -> Any:
        """Any saved state. The loss near the start, and the parameters' shapes, tell whether it is this fit's."""
        if self.path is None:
            return None
        params = loss.params
        self.fit: dict[str, Any] = {"loss": loss.fingerprint(), "shapes": [list(p.shape) for p in params]}
        if self.saved is None:
            return None
        fit = self.saved["fit"]
        if fit["shapes"] != self.fit["shapes"] or not math.isclose(fit["loss"], self.fit["loss"], rel_tol=1e-7):
            raise ValueError(
                f"`checkpoint` {self.path} is from a fit with other data, model, options or number of processes. "
                "Pass another path, or delete that file to start afresh."
            )
        return tree_map_only(Tensor, lambda x: x.to(params[0].device), self.saved["state"])

    def save(self, state: Callable[[], Any]) -> None:
        """As often as it can while taking under 5% of the time."""
        if self.path is not None and self.team.rank == 0 and (start := time.monotonic()) >= self.due:
            storage.write(self.path, KIND, VERSION, {"fit": self.fit, "state": state()})
            self.due = start + 20 * (time.monotonic() - start)
