"""Starting a fit where an earlier posterior ended, on more rows or more tasks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..processes.conditional import Conditional
from .model import MultitaskGP
from .posterior import Posterior
from .search import with_form

_OF_Q = re.compile(r"(.+)\.q(?:_blocks)?\.(m|L)")


@dataclass(frozen=True, eq=False)
class Earlier:
    """Maps a parameter's name and its default start to a better one, or to None."""

    values: dict[str, Tensor]
    beliefs: dict[str, Any]
    places: Callable[[str], list[int] | None] = lambda _: None
    """For a value with a row for each task: the earlier row of each, or -1. By default new rows come last."""

    @classmethod
    def of(cls, init: Posterior) -> Earlier:
        return cls(init.values, init.trained.beliefs)

    def __call__(self, name: str, default: Tensor) -> Tensor | None:
        if (of_q := _OF_Q.fullmatch(name)) and f"{of_q[1]}.u" in self.beliefs:
            old = getattr(self.beliefs[f"{of_q[1]}.u"], of_q[2])
            return old.to(default) if old.shape == default.shape else None
        if (old := self.values.get(name := name.removesuffix(".mode"))) is None or old.dim() != default.dim():
            return None
        old, places, kind = old.to(default), self.places(name), name.rpartition(".")[2]
        if old.shape == default.shape and (places is None or places == list(range(len(old)))):
            return old
        if kind == "cholesky" or (kind != "W" and old.shape[1:] != default.shape[1:]):
            return None
        earlier = torch.tensor(places or [i if i < len(old) else -1 for i in range(len(default))])
        known, start = earlier >= 0, default.clone()
        if kind != "W":
            start[known] = old[earlier[known]]
            return start
        # W is known only up to a rotation, so the new tasks' rows turn with the others.
        old, rank = old[earlier[known], : start.shape[1]], min(old.shape[1], start.shape[1])
        unit = start[known].norm(dim=1, keepdim=True).clamp(min=1e-100)
        U, _, Vh = torch.linalg.svd((start[known, :rank] / unit).T @ (old / unit))
        start[:, :rank] = start[:, :rank] @ U @ Vh
        start[known, :rank] = old
        return start


def continued(model: MultitaskGP, init: Posterior) -> tuple[MultitaskGP, Earlier]:
    """`model` with the kernel that `init` chose, if it leaves that open, and the values at which to start it."""
    before, earlier = init.model, Earlier.of(init)
    if not isinstance(before, MultitaskGP):
        raise ValueError("`init` must be the posterior of a MultitaskGP, since `model` is one.")
    names = before.schema.columns, model.schema.columns
    if before.schema.width != model.schema.width or (all(names) and names[0] != names[1]):
        raise ValueError("`init` was fitted on other columns of X. Pass the same ones, in the same order.")
    if before.transform != model.transform or not set(before.tasks) & set(model.tasks):
        raise ValueError("`init` has another `transform`, or none of this model's tasks. Match them, or leave it out.")
    if model.chooses_kernel:
        if before.form is None:
            raise ValueError("`init` was given its kernel, and `model` has none. Pass it the same `kernel`.")
        model = with_form(model, before.form)

    def places(name: str) -> list[int] | None:
        new, old = (each.responses.tasks_of(name) for each in (model, before))
        if not (new and old and earlier.values[name].shape[:1] == (len(old),)):
            return None
        return [old.index(task) if task in old else -1 for task in new]

    values, same_Z = dict(earlier.values), False
    if model.inducing and before.inducing:
        Z = values.pop("f.inducing", before.inducing.value).to(model.inducing.value)
        same_Z = Z.equal(model.inducing.value) if model.inducing.fixed else _still_serves(Z, model, values)
        values |= {"f.inducing": Z} if same_Z else {}
    beliefs = earlier.beliefs if same_Z and before.tasks == model.tasks else {}
    return model.changed(restarts=False), replace(earlier, values=values, beliefs=beliefs, places=places)


@torch.no_grad()
def _still_serves(Z: Tensor, model: MultitaskGP, values: dict[str, Tensor]) -> bool:
    """Whether Z explains about as much of the prior at this model's rows as its own fresh inducing inputs do."""
    assert model.inducing
    gp, rows = model.gp, model.data[model.scales.order[:2000]]
    starts = {path: h.value.to(Z) for path, h in gp.hypers(gp.width).items()}
    fitted = {path: values.get(f"f.{path}", x).to(x) for path, x in starts.items()}
    starts |= {path: x for path, x in fitted.items() if x.shape == starts[path].shape}

    def unexplained(Z: Tensor) -> Tensor:
        prior = gp.prior_at(starts | {"inducing": Z})
        given = Conditional.of(prior, gp.jitter, Z.new_zeros(gp.num_latent * gp.M))
        return (given.marginals(rows.X, rows.task)[1] / prior.variance(rows.X, rows.task)).nanmean()

    fresh = model.inducing.value
    return Z.shape == fresh.shape and bool(unexplained(Z) < 2 * unexplained(fresh) + 0.01)
