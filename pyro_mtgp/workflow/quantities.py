"""What a posterior reports: the quantities that the data identifies, with named dimensions.

W is left out, since any rotation of it gives the same model, and so are the whitened u, which turn with it.
In their place stand B, the tasks' correlations, and each task's f at the inducing inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.tasks import all_loadings
from ..likelihoods.base import Likelihood
from ..processes.conditional import Conditional
from ..processes.induced import InducedProcess
from ..processes.marginal import Marginal
from ..processes.prior import Prior
from ..processes.sites import unwrapped
from ..processes.variational import StandardNormal

if TYPE_CHECKING:
    from .posterior import Posterior

_UNIDENTIFIED = ("W", "diagonal", "cholesky")


@dataclass(frozen=True, eq=False)
class Quantity:
    values: Tensor  # (chains, draws, ...)
    labels: dict[str, list[Any]]
    """Those of its first dimensions after the draws, by the name of each."""

    def columns(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Each element's name and draws."""
        axes = list(self.labels.values())
        for index in np.ndindex(*self.values.shape[2:]):
            where = ", ".join(str(axes[axis][i] if axis < len(axes) else i) for axis, i in enumerate(index))
            yield f"{name}[{where}]" if index else name, self.values[(..., *index)]


def processes_in(trace: Any) -> dict[str, tuple[Any, Prior, Tensor]]:
    """Each GP in one run of a model, by name, with its prior and the inputs at which it is observed."""
    fns = [unwrapped(site["fn"]) if site["is_observed"] else site["fn"] for site in _samples(trace)]
    sources = [source for fn in fns if isinstance(fn, Likelihood) for source in fn.f.flat.sources]
    found = {fn.process.name: (fn.process, fn.prior, fn.rows.X) for fn in fns if isinstance(fn, Marginal)}
    for fn in (site["fn"] for site in _samples(trace) if isinstance(site["fn"], StandardNormal)):
        prior = fn.given[0].prior
        found[fn.gp.name] = fn.gp, prior, next((X for _, f, X, _ in sources if f.particles[0].prior is prior), prior.Z)
    return found


def _samples(trace: Any) -> list[dict[str, Any]]:
    return [site for site in trace.nodes.values() if site["type"] == "sample"]


def given_u(gp: InducedProcess, prior: Prior, values: dict[str, Tensor]) -> Conditional:
    return Conditional.of(prior, gp.jitter, values[f"{gp.name}.u"].double())


def _spaced(count: int, most: int | None) -> slice:
    return slice(None, None, -(-count // most) if most else 1)


def quantities(posterior: Posterior, most: int | None = None) -> dict[str, Quantity]:
    """With `most`, B is its diagonal alone, and the correlations and u are thinned to that many elements.

    Without it, the model's deterministic sites are there too.
    """
    shape, dims = posterior.shape, dict[str, dict[str, list[Any]]]()
    hidden: set[str] = set()

    def derived(trace: Any, values: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {s["name"]: s["value"] for s in _samples(trace) if s["infer"].get("_deterministic") and not most}
        for name, (gp, prior, X) in processes_in(trace).items():
            ((dim, tasks),) = _task_labels(posterior, name, gp.num_tasks).items()
            if len(tasks) > 1:
                hidden.update(f"{name}.{path}" for path in prior.values if path.rpartition(".")[2] in _UNIDENTIFIED)
                B, pairs = prior.task_covariance(X), np.transpose(np.triu_indices(len(tasks), 1))
                i, j = pairs[_spaced(len(pairs), most)].T
                found[f"{name}.B"] = B.diagonal() if most else B
                dims[f"{name}.B"] = {dim: tasks} if most else {dim: tasks, f"other_{dim}": tasks}
                found[f"{name}.correlation"] = B[i, j] / (B[i, i] * B[j, j]).sqrt().clamp(min=1e-300)
                dims[f"{name}.correlation"] = {
                    f"{dim}_pair": [f"{tasks[a]}, {tasks[b]}" for a, b in zip(i, j, strict=True)]
                }
            if (site := f"{name}.u") in values:
                f = given_u(gp, prior, values)
                u, each = all_loadings(prior.terms) @ f.unwhiten(f.v), _spaced(gp.M, most and -(-most // len(tasks)))
                found[site] = u[:, each] if len(tasks) > 1 else u[0, each]
                dims[site] = ({dim: tasks} if len(tasks) > 1 else {}) | {f"{name}_inducing": list(range(gp.M))[each]}
        return found

    found = {name: Quantity(values, dims.get(name, {})) for name, values in posterior.over_draws(derived).items()}
    own = {
        name: Quantity(posterior.draws.get(name, value.expand(shape + value.shape)), _labels(posterior, name, value))
        for name, value in posterior.values.items()
        # Inducing inputs and a module's weights are too many to read, unless they were sampled.
        if name not in hidden and (name in posterior.draws or not (name.endswith(".inducing") or "$$$" in name))
    }
    return own | found


def _task_labels(posterior: Posterior, process: str, count: int) -> dict[str, list[Any]]:
    labels = _labels(posterior, f"{process}.kernel.scale", torch.empty(count))
    return labels or {"task" if process == "f" else f"{process}_task": list(range(count))}


def _labels(posterior: Posterior, name: str, value: Tensor) -> dict[str, list[Any]]:
    """The named dimension that a value starts with, and its labels."""
    schema, kind = getattr(posterior.model, "schema", None), name.rpartition(".")[2]
    if schema and (tasks := posterior.model.responses.tasks_of(name)) is not None:
        dim = "task" if tasks == schema.tasks else f"{name.partition('.')[0]}_task"
        return {dim: tasks} if value.shape[:1] == (len(tasks),) else {}
    if schema and kind in ("lengthscale", "period", "variance") and value.shape == (schema.width,):
        whole = all(getattr(owner, "columns", None) is None for _, owner, _ in posterior.model.kernel.walk())
        return {"column": schema.columns or list(range(schema.width))} if whole else {}
    return {}
