"""A `MultitaskGP` as plain data, and back. The format is in docs/saving.md."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pyro.distributions as dist
import torch

from ..kernels import base, inputs, tasks
from ..kernels.hyper import Hyper, Parameterised
from ..processes.means import ConstantMean, LinearMean
from ..processes.sites import Sites
from .data import Schema, Table
from .model import MultitaskGP
from .responses import Responses

_KNOWN = {
    kind.__name__: kind
    for kind in (
        *(inputs.Linear, inputs.SquaredExponential, inputs.Periodic, inputs.Matern12, inputs.Matern32, inputs.Matern52),
        *(base.Sum, base.Product, ConstantMean, LinearMean),
        *(tasks.Independent, tasks.ICM, tasks.LMC, tasks.MultitaskSum, tasks.MultitaskProduct),
    )
}
_SETTINGS = ("columns", "num_tasks", "origin")


def _is_custom(recipe: Any) -> bool:
    return _KNOWN.get(type(recipe).__name__) is not type(recipe)


def _hyper_data(hyper: Hyper) -> dict[str, Any]:
    return {"value": hyper.value, "role": "fixed" if hyper.fixed else "learned" if hyper.prior is None else "sampled"}


def _hyper(data: dict[str, Any]) -> Hyper:
    """The posterior has a value for each sample site, so the site needs no prior."""
    flat = dist.ImproperUniform(dist.constraints.real, (), data["value"].shape)
    return Hyper(data["value"], prior=flat if data["role"] == "sampled" else None, fixed=data["role"] == "fixed")


def _recipe_data(recipe: Any) -> dict[str, Any]:
    return {
        "kind": type(recipe).__name__,
        "custom": _is_custom(recipe),
        "settings": {name: getattr(recipe, name) for name in _SETTINGS if hasattr(recipe, name)},
        "hypers": {name: _hyper_data(hyper) for name, hyper in recipe.hypers.items()},
        "parts": list(map(_recipe_data, recipe.parts)),
    }


def _custom_parts(*recipes: Any) -> Iterator[Any]:
    for recipe in filter(None, recipes):
        yield from _custom_parts(*recipe.parts)
        if _is_custom(recipe):
            yield recipe


def _needs(what: str) -> ValueError:
    return ValueError(
        f"This posterior has {what} of your own, and a file holds no code. Pass `model`: a MultitaskGP that is "
        "built with the same one, on any rows of the same tasks."
    )


def _recipe(data: dict[str, Any], own: Iterator[Any]) -> Any:
    parts, hypers = [_recipe(part, own) for part in data["parts"]], {k: _hyper(h) for k, h in data["hypers"].items()}
    if data["custom"]:
        recipe = next(own, None)
        if recipe is None or type(recipe).__name__ != data["kind"] or recipe.hypers.keys() != hypers.keys():
            raise _needs("a mean" if data["kind"] == "FunctionMean" else "a kernel")
        return recipe.replaced(parts, **hypers)
    recipe = object.__new__(_KNOWN[data["kind"]])
    Parameterised.__init__(recipe, parts, **hypers)
    vars(recipe).update({name: data["settings"][name] for name in _SETTINGS if name in data["settings"]})
    return recipe


def described(model: MultitaskGP, values: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Inducing inputs start at training inputs, so their fitted `values` are kept instead."""
    Z = model.inducing and _hyper_data(model.inducing) | {"value": values.get("f.inducing", model.inducing.value)}
    return {
        "schema": asdict(model.schema),
        "likelihoods": [name if isinstance(name, str) else None for name in model.responses.by_task],
        "parameters": [{k: _hyper_data(h) for k, h in group.parameters.items()} for group in model.responses.groups],
        "kernel": _recipe_data(model.kernel),
        "mean": model.mean and _recipe_data(model.mean),
        "log_noise": list(map(_recipe_data, model.log_noise)),
        "inducing": Z,
        "data": None if Z else model.data.columns,
        **{name: getattr(model, name) for name in ("transform", "tighter", "floor", "form", "method", "rows")},
    }


class LoadedGP(MultitaskGP):
    """As much of a model as its posterior needs. It has no priors, and unless it is exact, no rows."""

    def __init__(self, data: dict[str, Any], own: MultitaskGP | None) -> None:
        self.schema, self.stream, self.sites, self.origin = Schema(**data["schema"]), None, Sites(), object()
        self.transform, self.tighter, self.floor, self.form = (
            data[k] for k in ("transform", "tighter", "floor", "form")
        )
        self._method, self._rows, names = data["method"], data["rows"], data["likelihoods"]
        if None in names:
            given = own.responses.by_task if own and own.tasks == self.tasks else names
            if [callable(name) for name in given] != [name is None for name in names]:
                raise _needs("a likelihood")
            names = [name or function for name, function in zip(names, given, strict=True)]
        self.inducing = data["inducing"] and _hyper(data["inducing"])
        if self.inducing:  # one row, at which to run the model when only its f is wanted
            Z, one = self.inducing.value, torch.ones(1, dtype=torch.float64)
            self.data = Table(Z[:1], torch.zeros(1, dtype=torch.long), 0 * one, exposure=one, trials=one)
        else:
            self.data = Table(**data["data"])
        parameters = [{name: _hyper(h) for name, h in group.items()} for group in data["parameters"]]
        self.responses = Responses(names, self.schema, self.data[:0], {}, priors=False, settled=parameters)
        self.gaussian = self.responses.names == {"gaussian"}
        self.noise = parameters[0]["noise"] if self.gaussian else None
        parts = _custom_parts(own.kernel, own.mean) if own else iter(())
        self.kernel, self.mean = _recipe(data["kernel"], parts), data["mean"] and _recipe(data["mean"], parts)
        self.log_noise = [_recipe(recipe, parts) for recipe in data["log_noise"]]
        self._build()

    @property
    def method(self) -> str:
        return self._method

    @property
    def rows(self) -> int:
        return self._rows

    def require_data(self) -> None:
        raise ValueError(
            "`model` came with a loaded posterior, and has no priors. Build a MultitaskGP on the data, "
            "and start from the posterior with fit(model, init=posterior)."
        )
