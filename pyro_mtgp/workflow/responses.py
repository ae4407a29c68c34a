"""The likelihood of a whole table: which latent functions each task has, and its family's parameters."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..algebra.grouped import members
from ..checks import at_rows, holds
from ..kernels.base import Kernel
from ..kernels.hyper import Hyper, hyper, in_order
from ..kernels.inputs import Matern52
from ..kernels.tasks import Independent, MultitaskKernel
from ..likelihoods.base import Likelihood
from ..likelihoods.mixed import Stitched
from ..processes.sites import Sites, stacked
from .classes import is_text
from .data import Schema, Table
from .defaults import Defaults
from .families import FAMILIES, Family, Start
from .functions import read_function
from .scales import Scales

_BY_TASK = ("W", "diagonal", "scale", "cholesky", "constant", "intercept", "slope")


@dataclass(frozen=True, eq=False)
class Group:
    """Tasks that have the same likelihood and number of classes, and if those are ordered, the same ones."""

    name: Any
    family: Family
    tasks: list[int]
    classes: list[Any] | None
    start: Start
    parameters: dict[str, Hyper]
    suffix: str
    """Tells its sites from those of the same name in another group."""

    def likelihood(self, values: dict[str, Tensor], latent: list[Any], rows: Table, place: Tensor) -> Likelihood:
        """For `rows` of its tasks, where `place` is each row's task among those."""
        if callable(self.name):
            return self.family.likelihood(*latent, **values)
        each = [value if name == "cutpoints" else at_rows(value, place) for name, value in values.items()]
        options = {self.family.column: getattr(rows, self.family.column)} if self.family.column else {}
        if self.name == "ordinal":
            options["scores"] = None if is_text(self.classes or ()) else self.classes
        return self.family.likelihood(*latent, *each, **options, **self.family.options)


class Responses:
    """A task has one latent function, or one for each class if those are unordered. The kernel counts each as a task.

    Attributes:
        labels: Of those latent functions, K in all.
        centre, sd: Their likely mean and spread, (K,).
        doubt: How far off `centre` may be, (K,), or None where the data gives it.
    """

    def __init__(
        self, names: list[Any], schema: Schema, data: Table, given: dict[str, Any], priors: bool, settled: Any = None
    ) -> None:
        """`settled` has each group's parameters, if they are already known."""
        self.by_task, self.names, self.tasks = names, set(names), schema.tasks
        self.groups: list[Group] = []
        together: dict[Any, list[int]] = {}
        for task, (name, classes) in enumerate(zip(names, schema.classes, strict=True)):
            together.setdefault((name, repr(classes) if name == "ordinal" else len(classes or ())), []).append(task)
        self.group, self.place = torch.zeros(2, len(names), dtype=torch.long)
        for (name, _), tasks in together.items():
            self.group[tasks], self.place[tasks] = len(self.groups), torch.arange(len(tasks))
            rows = data if len(together) == 1 else data[torch.isin(data.task, torch.tensor(tasks))]
            own = settled[len(self.groups)] if settled else {}
            self.groups.append(
                self._group(
                    name, tasks, schema.classes[tasks[0]], rows, own if own and callable(name) else given, priors
                )
            )
            self.groups[-1].parameters.update(own)
        known = {name for group in self.groups for name in group.parameters}
        for name in given.keys() - known:
            raise ValueError(f"`{name}` is no parameter of this likelihood, which has {sorted(known)}. Leave it out.")
        self.labels: list[Any] = []
        centres, spreads, doubts = [], [], []
        for label, classes, index, place in zip(self.tasks, schema.classes, self.group, self.place, strict=True):
            group = self.groups[index]
            centres.append(centre := group.start.centre[place].reshape(-1))
            spreads.append(torch.as_tensor(group.start.sd).to(centre).expand(len(group.tasks))[place].expand_as(centre))
            doubts.append(spreads[-1] * (5 if callable(group.name) else 1))
            each = [label] if len(centre) == 1 else classes
            self.labels += each if len(centre) == 1 or len(names) == 1 else [f"{label}: {c}" for c in each]
        self.centre, self.sd = torch.cat(centres), torch.cat(spreads)
        # Through a link, a task's average is only roughly that of its f, and the gap would bias what it borrows.
        rough = any(map(callable, names)) or (len(names) > 1 and self.names != {"gaussian"})
        self.doubt = torch.cat(doubts) if rough else None
        self.widths = torch.tensor([len(centre) for centre in centres])

    def _group(self, name: Any, tasks: list[int], classes: Any, rows: Table, given: Any, priors: bool) -> Group:
        family, parameters = (
            (FAMILIES[name], {}) if isinstance(name, str) else read_function(name, rows, len(self.tasks), given)
        )
        start = family.start(Scales(replace(rows, task=self.place[rows.task]), len(tasks)), len(classes or ()))
        parameters |= {key: _parameter(key, given.get(key), own, priors) for key, own in start.parameters.items()}
        labels = [self.tasks[task] for task in tasks]
        parameters |= {key: in_order(parameters[key], key, labels) for key in start.parameters if key != "cutpoints"}
        if name == "ordinal":  # f is centred among the cutpoints, wherever the user put them
            shift = parameters["cutpoints"].value.mean() - start.parameters["cutpoints"].value.mean()
            start = replace(start, centre=start.centre + shift.detach())
        suffix = f".{tasks[0]}" if any(group.parameters.keys() & parameters for group in self.groups) else ""
        return Group(name, family, tasks, classes, start, parameters, suffix)

    def across(self, kernel: Kernel | MultitaskKernel) -> tuple[Kernel | MultitaskKernel, int]:
        """The kernel over all latent functions, and the rank of an ICM if it still needs one."""
        count = len(self.labels)
        if isinstance(kernel, MultitaskKernel) and kernel.num_tasks != count:
            raise ValueError(
                f"`kernel` has num_tasks={kernel.num_tasks}, but needs {count}: a multiclass task counts once for "
                "each class. Match it, or pass an input kernel."
            )
        if isinstance(kernel, Kernel) and len(self.tasks) == 1 < count:
            return Independent(kernel, count), 0
        return kernel, max(2, int(self.widths.max()))

    def log_noise(self, defaults: Defaults) -> list[Any]:
        """The kernel and mean of the log noise variance of any heteroscedastic tasks."""
        for group in self.groups:
            if group.name == "heteroscedastic":
                centre = (0.1 * torch.as_tensor(group.start.sd).square()).log()
                defaults = replace(defaults, sd=torch.ones_like(centre))
                return [defaults.kernel(Matern52()), defaults.mean(None, centre, 2.5 * defaults.sd)]
        return []

    def outputs(self, task: Tensor) -> Tensor:
        """The latent functions of each row, (N,), or (N, C) for multiclass tasks."""
        if len(self.labels) == len(self.tasks):
            return task
        first, widths = torch.stack([self.widths.cumsum(0) - self.widths, self.widths]).to(task.device)[:, task]
        if widths.max() == 1:
            return first
        if widths.min() != widths.max():
            raise ValueError("These tasks have different numbers of latent values. Pass one `task` at a time.")
        return first[:, None] + torch.arange(int(widths[0]), device=task.device)

    def read(self, sites: Sites, device: torch.device) -> list[dict[str, Tensor]]:
        """Samples or looks up each group's parameters."""
        return [
            {key: stacked(sites.read(key + g.suffix, h.to(device))) for key, h in g.parameters.items()}
            for g in self.groups
        ]

    def likelihood(self, parameters: list[dict[str, Tensor]], f: Any, log_noise: Any, rows: Table) -> Likelihood:
        def part(index: int, rows: Table) -> Likelihood:
            group, place = self.groups[index], self.place.to(rows.X.device)[rows.task]
            latent = [f(rows.X, self.outputs(rows.task))]
            latent += [log_noise(rows.X, place)] if group.name == "heteroscedastic" else []
            return group.likelihood(parameters[index], latent, rows, place)

        if len(self.groups) == 1:
            return part(0, rows)
        parts = [(own, part(index, rows[own])) for index, own in members(self.group.to(rows.X.device)[rows.task])]
        return parts[0][1] if len(parts) == 1 else Stitched(parts)

    def tasks_of(self, site: str) -> list[Any] | None:
        """The labels along the first dimension of a site's value, where those are tasks."""
        process, kind = site.partition(".")[0], site.rpartition(".")[2]
        if process == "f" and kind in _BY_TASK:
            return self.labels
        for group in self.groups:
            own = site in [key + group.suffix for key in group.parameters if key != "cutpoints"]
            if own or (process == "log_noise" and kind in _BY_TASK and group.name == "heteroscedastic"):
                return [self.tasks[task] for task in group.tasks]
        return None


def require_counts(names: list[Any], rows: Table) -> None:
    """Refuses any y that is no count, in the tasks whose family, among `names`, takes counts."""
    for name in (name for name, family in FAMILIES.items() if family.column and name in names):
        own = rows[torch.tensor([other == name for other in names])[rows.task]]
        most, span = (own.trials, "from 0 to `trials`") if name == "binomial" else (torch.inf, "zero or more")
        if not holds(fine := (own.y >= 0) & (own.y <= most) & (own.y == own.y.round())):
            raise ValueError(f'`y` holds {float(own.y[~fine][0])}, but "{name}" takes whole counts, {span}.')


def _parameter(name: str, given: Any, default: Hyper, priors: bool) -> Hyper:
    if given is None:
        return default if priors else replace(default, prior=None)
    allowed = constraints.positive if isinstance(default.constraint, constraints.greater_than) else default.constraint
    held_noise = name == "noise" and isinstance(given, Hyper)  # it may be zero beside `known_noise`
    return hyper(given, name, constraints.nonnegative if held_noise else allowed, shape=tuple(default.shape))
