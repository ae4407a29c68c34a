"""A posterior as a table, and for ArviZ."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from ..checks import require_count
from .state import seeded

if TYPE_CHECKING:
    from .posterior import Posterior


def _labels(posterior: "Posterior", name: str, shape: tuple[int, ...]) -> dict[str, list[Any]]:
    """The named dimensions that a value starts with, and their labels."""
    schema, kind = getattr(posterior.model, "schema", None), name.rpartition(".")[2]
    if schema and (tasks := posterior.model.responses.tasks_of(name)) is not None:
        return (
            {"task" if tasks == schema.tasks else f"{name.partition('.')[0]}_task": tasks}
            if shape[:1] == (len(tasks),)
            else {}
        )
    if schema and kind in ("lengthscale", "period", "variance") and shape == (schema.width,):
        kernel = posterior.model.kernel
        whole = all(getattr(owner, "columns", None) is None for _, owner, _ in kernel.walk())
        return {"column": schema.columns or list(range(schema.width))} if whole else {}
    return {}


def summary_table(posterior: "Posterior") -> pd.DataFrame:
    rows = {}
    for name, value in posterior.values.items():
        if name.endswith(".inducing") or "$$$" in name:  # too many to read, as are a module's weights
            continue
        figures: dict[str, Tensor] = {"estimate": value}
        if (draws := posterior.draws.get(name)) is not None:
            draws, pooled = draws.double(), draws.double().flatten(0, 1)
            figures = {"estimate": pooled.mean(0), "sd": pooled.std(0)}
            figures |= {"5%": pooled.quantile(0.05, 0), "95%": pooled.quantile(0.95, 0)}
            if draws.shape[1] >= 4:
                figures |= {"ess": effective_sample_size(draws), "r_hat": split_gelman_rubin(draws)}
        labels = list(_labels(posterior, name, value.shape).values())
        for index in np.ndindex(*value.shape):
            where = ", ".join(str(labels[axis][i] if axis < len(labels) else i) for axis, i in enumerate(index))
            rows[f"{name}[{where}]" if index else name] = {key: float(x[index]) for key, x in figures.items()}
    return pd.DataFrame.from_dict(rows, orient="index")


def arviz_data(posterior: "Posterior", count: int) -> Any:
    import arviz  # only here, since it takes seconds to import

    draws, groups = posterior.draws, {}
    if posterior.diverged is None:
        shape = (1, require_count(count, "draws"))
        with seeded(0):
            draws = {
                name: site["fn"].sample(shape) for name, site in posterior.trained.guide_trace.iter_stochastic_nodes()
            }
        draws = draws | {
            name: value.expand(shape + value.shape)
            for name, value in posterior.values.items()
            if not name.endswith(".inducing")
        }
    else:
        groups["sample_stats"] = {"diverging": posterior.diverged.numpy()}
    groups["posterior"] = {name: value.numpy() for name, value in draws.items()}
    labels = {name: _labels(posterior, name, value.shape[2:]) for name, value in draws.items()}
    options = {
        "dims": {name: list(named) for name, named in labels.items() if named},
        "coords": {dim: ticks for named in labels.values() for dim, ticks in named.items()},
    }
    return (
        arviz.from_dict(**groups, **options)
        if arviz.__version__.startswith("0.")
        else arviz.from_dict(groups, **options)
    )
