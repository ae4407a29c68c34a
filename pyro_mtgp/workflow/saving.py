"""A posterior in a file. The format is in docs/saving.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import constraints

from ..devices import CPU
from ..processes.sites import SavedParameters
from ..processes.variational import WhitenedNormal
from . import storage
from .description import LoadedGP, described
from .model import MultitaskGP
from .posterior import Posterior, Run
from .quantities import Quantity
from .state import Snapshot
from .tables import TablePosterior
from .training import Trained

KIND, VERSION = "posterior", 1
_FINDINGS = ("objective", "estimates", "tasks", "sites", "covariances", "summaries", "method")
_REPORTS = ("quantities", "reported")


def _probe(posterior: Posterior) -> Tensor:
    """Some of f's moments, which tell whether a kernel or mean that is passed to `load` is the one that was fitted."""
    f = posterior.function()
    X = (posterior.model.data.X if posterior.is_exact else f.inducing)[:4]  # type: ignore[attr-defined]
    values = f((2 * X + X.roll(1, 0)) / 3, torch.zeros(len(X), dtype=torch.long))
    return torch.stack([values.mean, values.stddev])


def save(posterior: Posterior, path: Any) -> None:
    storage.require_folder(path := Path(path), "path")
    trained, table = posterior.trained, isinstance(posterior, TablePosterior)
    contents = {
        "model": described(posterior.model, posterior.values) if table else None,
        "probe": _probe(posterior) if table else None,
        "collapsed": table and posterior.program.keywords["joint"] is not None,  # type: ignore[attr-defined]
        "arguments": [posterior.args, posterior.kwargs] if posterior.is_exact and not table else None,
        "points": list(trained.points),
        "of_modules": trained.snapshot.of_modules,
        "beliefs": {site: [q.m, q.L, trained.guide_trace.nodes[site]["value"]] for site, q in trained.beliefs.items()},
        "training": {"loss": trained.loss, "converged": trained.converged, "history": trained.history},
        "draws": posterior.draws,
        "shape": list(posterior.shape),
        "run": posterior.run and vars(posterior.run),
        "findings": {name: getattr(posterior, name) for name in _FINDINGS},
        "reports": {name: {k: vars(q) for k, q in getattr(posterior, name).items()} for name in _REPORTS},
    }
    storage.write(path, KIND, VERSION, contents)


class _Saved(Snapshot):
    """Constrained values by name. A module's own tensors are found as the model registers them."""

    def __init__(self, values: dict[str, Tensor], of_modules: list[str]) -> None:
        plain = {name: value for name, value in values.items() if name not in of_modules}
        self.state = {"params": plain, "constraints": dict.fromkeys(plain, constraints.real)}
        self.values, self.device = {p: p.clone() for p in plain.values()}, CPU
        self.named, self.of_modules = values, of_modules

    @contextmanager
    def restored(self) -> Iterator[None]:
        with super().restored(), SavedParameters(self.named, self.of_modules):
            yield


def _guide(points: dict[str, Tensor], beliefs: dict[str, list[Tensor]]) -> None:
    for name, value in points.items():
        pyro.sample(name, dist.Delta(value, event_dim=value.dim()))
    for name, (m, L, drawn) in beliefs.items():
        pyro.sample(name, dist.Delta(drawn, event_dim=1), infer={"q": WhitenedNormal(m, L)})


def load(path: Any, model: Any = None) -> Posterior:
    """The posterior that `save` wrote, on the CPU. Nothing in the file is run.

    `model` is needed where the posterior has code of yours: it is your own Pyro model, or a
    `MultitaskGP` that is built with your kernel, mean or likelihood.
    """
    saved = storage.read(Path(path), KIND, VERSION)
    values = saved["findings"]["estimates"]
    points = {name: values[name] for name in saved["points"]}
    with poutine.block():
        trace = poutine.trace(_guide).get_trace(points, saved["beliefs"])
    snapshot = _Saved({name: x.clone() for name, x in values.items() if name not in points}, saved["of_modules"])
    trained = Trained(snapshot, trace, **saved["training"])
    if saved["model"]:
        if not isinstance(model, MultitaskGP | None):
            raise TypeError(f"{path} holds the posterior of a MultitaskGP, so `model` must be one, or be left out.")
        own, model = model, LoadedGP(saved["model"], model)
        program = partial(model.run, joint=model.joint if saved["collapsed"] else None)
        posterior: Posterior = TablePosterior(model, program, (model.data,), {}, trained)
        posterior.has_rows = model.inducing is None
    else:
        if not callable(model) or isinstance(model, MultitaskGP):
            raise ValueError(f"{path} holds the posterior of your own Pyro model, and no code. Pass that as `model`.")
        args, kwargs = saved["arguments"] or ((), {})
        posterior = Posterior(model, model, tuple(args), kwargs, trained)
        posterior.has_rows = saved["arguments"] is not None
    posterior = posterior.with_draws(saved["draws"], saved["shape"], saved["run"] and Run(**saved["run"]))
    vars(posterior).update({name: saved["findings"][name] for name in _FINDINGS}, loaded=True)
    vars(posterior).update({name: {k: Quantity(**q) for k, q in saved["reports"][name].items()} for name in _REPORTS})
    if saved["model"] and own and ((_probe(posterior) - saved["probe"]).abs() > 1e-3 * saved["probe"][1]).any():
        raise ValueError("`model` has another kernel or mean than the one that was fitted, or other buffers. Match it.")
    return posterior
