"""`sample`: the free-form posterior, by NUTS."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC
from torch import Tensor
from tqdm.auto import tqdm

from ..algebra.trajectory import Point
from ..checks import require_count, require_share
from ..devices import on, read_device
from ..inference.coordinates import NAMES, Coordinates
from ..inference.nuts import NUTS
from ..inference.potential import ModelPotential
from ..processes.sites import TensorObservations, all_rows
from .chains import run_jobs
from .fitting import fit
from .model import MultitaskGP
from .posterior import Posterior, Run
from .state import Snapshot, copied, seeded

Draw = tuple[Point, dict[str, float]]


def sample(
    model: Callable[..., Any],
    *args: Any,
    chains: int = 2,
    warmup: int = 300,
    draws: int = 1000,
    seed: int = 0,
    init: Posterior | None = None,
    hold: bool | Sequence[str] = False,
    coordinates: str = "auto",
    target_accept: float = 0.8,
    max_tree_depth: int = 8,
    cores: int | None = None,
    device: Any = None,
    progress: bool = True,
    **kwargs: Any,
) -> Posterior:
    """Samples every latent site of a `MultitaskGP`, or of any Pyro model that uses our primitives, on all rows.

    It first calls `fit`, whose options it takes too. What is learned rather than sampled stays where that fit
    left it, and the result's `held` lists it. It warns of poor convergence, and Ctrl-C keeps the draws so far.

    Args:
        warmup: Tuning steps before each chain's `draws`. The first quarter is a pilot run that the chains share.
        init: A fit of this model, to use in place of a new one.
        hold: Sites to hold where the fit left them. True holds all but u, which leaves the free-form q(u).
        coordinates: How u moves: "recentred", "whitened", or "auto" for whichever the pilot run finds cheaper.
            With Gaussian noise, "auto" moves θ alone and draws u exactly.
        target_accept: Nearer to one, it takes smaller steps and has fewer divergences.
        max_tree_depth: A draw takes fewer than 2**max_tree_depth gradients.
        cores: How many to share between the chains. By default all.
        device: As in `fit`. On a GPU the chains run in turn.
    """
    for name, count in {"chains": chains, "draws": draws, "max_tree_depth": max_tree_depth}.items():
        require_count(count, name)
    require_count(warmup, "warmup", least=0)
    require_count(1 if cores is None else cores, "cores")
    require_share(target_accept, "target_accept")
    if coordinates not in NAMES:
        raise ValueError(f"`coordinates` is {coordinates!r}. Pass one of {list(NAMES)}.")
    if coordinates != "auto" and isinstance(model, MultitaskGP) and model.joint:
        raise ValueError("With Gaussian noise a MultitaskGP integrates u out, so leave out `coordinates`.")
    if isinstance(model, MultitaskGP):
        model.require_memory("`sample`")
    init = _fitted(model, args, kwargs, init, seed, device, progress)
    cores = cores if init.device.type == "cpu" else 1
    held = poutine.condition(partial(init.program, *init.args, **init.kwargs), _held(init, hold))
    total = warmup // 4 + chains * (warmup - warmup // 4 + draws)
    with (
        _frozen(init.trained.snapshot),
        seeded(seed),
        tqdm(desc="sample", total=total, unit=" draws", disable=not progress) as bar,
    ):
        moving = Coordinates.first(TensorObservations()(held), init.trained.guide_trace, coordinates)
        if moving.potential.start:
            chain = _Chain(init.trained.snapshot, moving.potential, target_accept, max_tree_depth)
            moving, found = _explore(chain, moving, coordinates == "auto", (chains, warmup, draws), cores, bar)
            positions = torch.as_tensor(np.array([[point.position for point, _ in own] for own in found]))
            statistics = {
                name: torch.as_tensor(np.array([[s[name] for _, s in own] for own in found])) for name in found[0][0][1]
            }
        else:  # u alone is left, and is Gaussian
            positions, statistics = torch.zeros(chains, draws, 0), {"diverging": torch.zeros(chains, draws).bool()}
        posterior = init.sampled(moving.draws(positions), positions.shape[:2], Run(statistics, moving.name))
    if not posterior.draws:
        raise ValueError("`model` has nothing to sample. Give its hyperparameters priors, or use `fit`.")
    if posterior.problems:
        warnings.warn(" ".join(posterior.problems), stacklevel=2)
    return posterior


def _fitted(
    model: Any, args: Any, kwargs: Any, init: Posterior | None, seed: int, device: Any, progress: bool
) -> Posterior:
    if init is None:
        init, args, kwargs = fit(model, *args, seed=seed, device=device, progress=progress, **kwargs), (), {}
        if init.trained.interrupted:
            raise KeyboardInterrupt
    if not isinstance(init, Posterior) or getattr(init.model, "origin", init.model) != getattr(model, "origin", model):
        raise ValueError("`init` must be the result of `fit` or `sample` for this same model.")
    if init.loaded:
        raise ValueError("`init` was loaded from a file. Refit first, as init=fit(model, ..., init=loaded).")
    if device is not None and read_device(device) != init.device:
        raise ValueError(f"`device` is {device!r}, but `init` was fitted on {init.device}. Leave out one of the two.")
    if unused := sorted(kwargs.keys() & fit.__kwdefaults__.keys()):  # type: ignore[union-attr]
        raise TypeError(f"With `init`, `sample` makes no fit of its own, so leave out {unused}.")
    if isinstance(model, MultitaskGP) and (args or kwargs):
        raise TypeError(f"With `init` and a MultitaskGP, `sample` takes no more arguments, but got {[*args, *kwargs]}.")
    # After minibatches too, Gaussian noise lets u be integrated out.
    program = partial(init.model.run, joint=init.model.joint) if isinstance(model, MultitaskGP) else init.program
    with on(init.device):
        args, kwargs = (copied(args), copied(kwargs)) if args or kwargs else (init.args, init.kwargs)
    return type(init)(init.model, program, args, kwargs, init.trained)


def _held(init: Posterior, hold: bool | Sequence[str]) -> dict[str, Tensor]:
    points = init.trained.points
    names = list(points) * hold if isinstance(hold, bool) else [hold] if isinstance(hold, str) else list(hold or ())
    if unknown := [name for name in names if name not in points]:
        raise ValueError(f"`hold` names {unknown}, but the sites that can be held are {list(points)}.")
    return {name: points[name] for name in names}


@dataclass(frozen=True, eq=False)
class _Chain:
    """All that another process needs to run one chain."""

    snapshot: Snapshot
    potential: ModelPotential
    target_accept: float
    max_tree_depth: int
    earlier: Sequence[Point] = ()

    def run(self, start: np.ndarray, warmup: int, draws: int, seed: int, send: Callable[[Draw], None]) -> None:
        kernel = NUTS(self.potential, target_accept_prob=self.target_accept, max_tree_depth=self.max_tree_depth)
        kernel.earlier, params = self.earlier, self.potential.unflatten(start)

        def hook(*_: Any) -> None:
            send((kernel.point, kernel.statistics))

        with _frozen(self.snapshot), seeded(seed):
            MCMC(kernel, draws, warmup, initial_params=params, hook_fn=hook, disable_progbar=True).run()


def _explore(
    chain: _Chain, moving: Coordinates, may_whiten: bool, sizes: tuple[int, int, int], cores: int | None, bar: Any
) -> tuple[Coordinates, list[list[Draw]]]:
    """Runs the pilot, and then the chains from some of its draws. Returns their coordinates and their draws."""
    (chains, warmup, draws), start = sizes, moving.potential.flatten(moving.potential.start)
    seeds, found = torch.randint(2**62, (chains + 1,)).tolist(), [list[Draw]() for _ in range(chains + 1)]

    def receive(index: int, draw: Draw) -> None:
        found[index].append(draw)
        bar.update()

    if count := warmup // 4:
        chain.run(start, count - 1, 1, seeds.pop(), partial(receive, chains))
    moving, pilot = moving.improved([point for point, _ in found.pop()[count // 4 :]], may_whiten)
    starts = [pilot[-1 - i * len(pilot) // (2 * chains)].position if pilot else start for i in range(chains)]
    chain, warmup = replace(chain, potential=moving.potential, earlier=pilot), warmup - count
    bar.set_description(f"sample ({moving.name})")
    try:
        jobs = [partial(chain.run, start, warmup, draws, seed) for start, seed in zip(starts, seeds, strict=False)]
        run_jobs(jobs, receive, cores, heavy=chain.potential.taped.too_large)
    except KeyboardInterrupt:
        if max(map(len, found)) <= warmup:
            raise
        return moving, _alike([own[warmup:] for own in found])
    return moving, [own[warmup:] for own in found]


def _alike(chains: list[list[Draw]]) -> list[list[Draw]]:
    """The most draws that chains of one length can keep."""
    length = max(map(len, chains), key=lambda n: n * sum(len(own) >= n for own in chains))
    kept = [own[:length] for own in chains if len(own) >= length]
    warnings.warn(f"Interrupted: this posterior has {length} draws from each of {len(kept)} chain(s).", stacklevel=4)
    return kept


@contextmanager
def _frozen(snapshot: Snapshot) -> Iterator[None]:
    """The fitted parameters in place, without the gradients that a sampler does not need, and all rows in play."""
    params = [p for p in snapshot.values if p.requires_grad]
    with snapshot.restored(), all_rows(), pyro.validation_enabled(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was not registered in the param store")
        try:
            for p in params:
                p.requires_grad_(False)
            yield
        finally:
            for p in params:
                p.requires_grad_(True)
