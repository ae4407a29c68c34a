"""Everything that depends on Pyro's internals: plates, particles, replay and the param store."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from pyro.ops.provenance import ProvenanceTensor, get_provenance, track_provenance
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import am_i_wrapped, get_plates
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.utils.weak import WeakTensorKeyDictionary

from ..algebra.tape import holding
from ..checks import as_tensor, is_single
from ..kernels.constraints import Logarithmic
from ..kernels.hyper import Hyper, with_labels

_PARTICLE_PLATES = ("num_particles_vectorized", "_num_predictive_samples")
_owners = WeakTensorKeyDictionary()


def plate_shape() -> torch.Size:
    """The batch shape that the enclosing plates give a site."""
    sizes = {frame.dim: frame.size for frame in get_plates() if frame.vectorized}
    return torch.Size(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))


def users_plates() -> dict[str, int]:
    """The dimension of each enclosing plate that the model itself opened."""
    return {f.name: f.dim for f in get_plates() if f.vectorized and f.name not in _PARTICLE_PLATES}


def rows_sampled_from() -> int:
    """The full size of an enclosing plate that takes minibatches, or zero."""
    return max((frame.full_size for frame in get_plates() if (frame.full_size or 0) > frame.size), default=0)


def fixed(value: Any) -> Hyper:
    """Holds a hyperparameter, or the inducing inputs, at `value`.

    Gradients pass through, so `value` may be something that the model itself learns or samples.
    """
    value, labels = with_labels(value)
    single, value, plates = is_single(value), as_tensor(value, "value").clone(), plate_shape()
    if plates.numel() > 1 and value.dim() >= len(plates) and len(value) == plates[0]:
        event = value.shape[len(plates) :] if value.shape[: len(plates)] == plates else value.shape[1:]
        return Hyper(value.reshape(plates.numel(), *event), fixed=True, particles=True, single=single)
    return Hyper(value, fixed=True, single=single, labels=labels)


class Sites:
    """One owner's sample sites and parameters.

    Pyro's store is global, so a second GP of the same name would take over the first one's values.
    Here each keeps its own, and the store shows those of the one that ran last. An owner made
    inside a model is made again at every step, so it goes by name alone, as `pyro.param` does.
    """

    def __init__(self) -> None:
        self.inside_model = am_i_wrapped()
        self._displaced: dict[str, dict[str, Any]] = {}

    def param(self, name: str, start: Any, constraint: constraints.Constraint, event_dim: int | None = None) -> Tensor:
        """`pyro.param`, where `start` is a function that makes the first value."""
        store = pyro.get_param_store()
        if name in store and (owner := _owners.get(store._params[name])) and owner() is not self:
            if (other := owner()) is not None:
                other._displaced[name] = {
                    "params": {name: store._params[name]},
                    "constraints": {name: store._constraints[name]},
                }
            del store[name]
            if name in self._displaced:
                store.set_state(self._displaced.pop(name))
        if name not in store:
            store.setdefault(name, start, Logarithmic() if constraint is constraints.positive else constraint)
            if not self.inside_model:
                _owners[store._params[name]] = weakref.ref(self)
        return pyro.param(name, constraint=store._constraints[name], event_dim=event_dim)

    def assign(self, name: str, value: Tensor, constraint: constraints.Constraint) -> None:
        """Sets a parameter in place, and makes it if need be."""
        current = self.param(name, value.detach().clone, constraint)
        with torch.no_grad():
            current.unconstrained().copy_(transform_to(constraint).inv(value))  # type: ignore[attr-defined]

    def read(self, name: str, hyper: Hyper) -> Sequence[Tensor]:
        """The values that `hyper` takes in this run: one, unless particles differ."""
        if hyper.fixed:
            return hyper.value.unbind() if hyper.particles else [hyper.value]
        if hyper.prior is not None:
            value = pyro.sample(name, hyper.prior, infer={"start": hyper.value})
            return [part.double() for part in by_particle(value, hyper.shape, name)]
        if hyper.live and self.inside_model:
            raise ValueError(
                f"`{name}` was computed inside the model, and learning a copy would cut it off from its source. "
                "Pass it as fixed(value)."
            )
        value = self.param(name, hyper.value.clone, hyper.constraint)
        if value.shape != hyper.shape:
            raise ValueError(
                f"Pyro's param store holds `{name}` with shape {tuple(value.shape)}, not {tuple(hyper.shape)}. "
                "Give this GP another name, or call pyro.clear_param_store()."
            )
        return [value.view_as(value) if value.is_leaf else value]  # a view outlasts a swap of the parameter's data


def stacked(values: Sequence[Tensor]) -> Tensor:
    """What `Sites.read` gives, as one tensor that has the plates' dimensions if particles differ."""
    return values[0] if len(values) == 1 else torch.stack(list(values)).reshape(plate_shape() + values[0].shape)


def by_particle(value: Tensor, event: torch.Size, name: str) -> Sequence[Tensor]:
    """Each particle's part of `value`. Particles that are copies of one value, as a point guide makes, count as one."""
    batch = value.dim() - len(event)
    if batch < 0 or value.shape[batch:] != event:
        raise ValueError(f"`{name}` must have shape {tuple(event)}, but has shape {tuple(value.shape)}.")
    if not any(value.stride(i) for i in range(batch) if value.shape[i] > 1):
        return [value[(0,) * batch] if batch else value]
    return value.reshape(-1, *event).unbind()


def register_module(name: str, module: torch.nn.Module) -> None:
    """`pyro.module`, except that these parameters replace others of the same name in the store."""
    store = pyro.get_param_store()
    for key, parameter in module.named_parameters():
        if parameter.requires_grad:
            if store._params.get(key := f"{name}.{key}", parameter) is not parameter:
                del store[key]
            pyro.param(key, parameter)


def drawn_from(value: Tensor, sources: Iterable[Tensor]) -> Tensor:
    """Tells `render_model` what `value` depends on, since it cannot follow work that is done in place."""
    tracked = [x for x in sources if isinstance(x, ProvenanceTensor)]
    return track_provenance(value, get_provenance(tracked)) if tracked else value


def constraint_of(name: str) -> constraints.Constraint:
    return pyro.get_param_store()._constraints[name]


class _Watch(Messenger):
    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        self.infer = message["infer"]


def sample_with_guide(name: str, prior: Any, infer: dict[str, Any]) -> tuple[Tensor, Any]:
    """Samples a site, and returns the q that a guide left in its `infer`, which replay hands on."""
    with _Watch() as watch:
        value = pyro.sample(name, prior, infer=infer)
    return value, watch.infer.get("q")


class TensorObservations(Messenger):
    """Lets `obs` be a NumPy array or a series, which Pyro's samplers do not."""

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if message["is_observed"] and not isinstance(message["value"], Tensor):
            message["value"] = as_tensor(message["value"], "obs")


class AtSites(Messenger):
    """Shows each sample site to `visit`, before it takes a value."""

    def __init__(self, visit: Callable[[dict[str, Any]], None]) -> None:
        self._pyro_sample = visit


class SavedParameters(Messenger):
    """Refuses a model whose parameters are not among `values`, and lends those `of_modules` to their modules."""

    def __init__(self, values: dict[str, Tensor], of_modules: list[str]) -> None:
        self.values, self.of_modules, self.loans = values, of_modules, ExitStack()

    def _require(self, matches: bool, name: str) -> None:
        if not matches:
            raise ValueError(
                f"`model` has a `{name}` that is not in the saved posterior. Pass the one that was fitted."
            )

    def _pyro_param(self, message: dict[str, Any]) -> None:
        name, own = message["name"], message["args"][-1]
        self._require(name in self.values, name)
        if name in self.of_modules:
            message["value"] = saved = self.values[name]
            if isinstance(own, torch.nn.Parameter):
                self._require(own.shape == saved.shape, name)
                self.loans.enter_context(holding({own: saved.to(own)}))
                message["value"] = own

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        self._require(message["value"] is not None or not {"start", "gp"} & message["infer"].keys(), message["name"])

    def __exit__(self, *error: Any) -> None:
        self.loans.close()
        super().__exit__(*error)


class _Reached(Exception):
    pass


class _StopAt(Messenger):
    def __init__(self, name: str) -> None:
        self.name = name

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if message["name"] == self.name:
            raise _Reached(message["fn"], message["value"])


def unwrapped(fn: Any) -> Any:
    """A site's distribution, without any `mask` or `to_event` around it."""
    return unwrapped(fn.base_dist) if hasattr(fn, "base_dist") else fn


def distribution_at(name: str, model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Runs the model as far as the site `name`, and returns its distribution and any observed value."""
    try:
        with _StopAt(name):
            model(*args, **kwargs)
    except _Reached as reached:
        return unwrapped(reached.args[0]), reached.args[1]
    raise ValueError(f'The model did not reach the site "{name}" with these arguments.')


@contextmanager
def all_rows() -> Iterator[None]:
    """Makes every plate whole. A handler cannot: a plate refuses any index longer than it asked for."""
    subsample = SubsampleMessenger._subsample

    def whole(name: str, size: int | None, _count: Any, _index: Any, *device: Any) -> Any:
        return subsample(name, size, None, None, *device)

    SubsampleMessenger._subsample = staticmethod(whole)
    try:
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(subsample)
