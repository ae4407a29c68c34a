"""Whether chains have converged, and what to do if not (Vehtari et al. 2021)."""

import math

import torch
from pyro.ops.stats import effective_sample_size, gelman_rubin
from torch import Tensor

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_DIVERGENT = 0.005


def _normal_scores(draws: Tensor) -> Tensor:
    """Each chain's halves as two chains, with each value's rank among all of them as a normal quantile."""
    half = draws.shape[1] // 2
    split = torch.cat([draws[:, :half], draws[:, -half:]])
    pooled = split.flatten(0, 1).T.contiguous()
    ordered = pooled.sort().values
    ranks = (torch.searchsorted(ordered, pooled) + torch.searchsorted(ordered, pooled, right=True)).double() / 2
    return torch.special.ndtri((ranks + 0.125) / (pooled.shape[1] + 0.25)).T.reshape(split.shape)


def convergence(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The bulk effective size and the rank-normalised R-hat of draws, (chains, draws, K), each (K,)."""
    bulk, tails = _normal_scores(draws), _normal_scores((draws - draws.flatten(0, 1).quantile(0.5, 0)).abs())
    count = math.prod(bulk.shape[:2])
    ess = effective_sample_size(bulk)
    return ess.where(~(ess < 0), torch.inf).clamp(max=count * 4), gelman_rubin(bulk).fmax(gelman_rubin(tails))


def problems(names: list[str], draws: Tensor, statistics: dict[str, Tensor]) -> list[str]:
    """A sentence or two on each sign of trouble, given the named columns of `draws`, (chains, draws, K)."""
    found, diverged = [], statistics["diverging"]
    if diverged.double().mean() > MAX_DIVERGENT:
        found.append(
            f"{int(diverged.sum())} of {diverged.numel()} draws followed a divergence, so they may be biased. "
            "Raise `target_accept`, say to 0.95, or tighten the priors."
        )
    if draws.shape[1] < 8:
        return [*found, "There are too few draws to judge convergence. Raise `draws`."]
    if "lp" not in statistics:  # the draws are exact
        return found
    if statistics["lp"].diff().eq(0).all(1).any():
        return [*found, "A chain never moved, so its draws mean nothing. Raise `warmup`, or tighten the priors."]
    ess, r_hat = convergence(draws)
    if (r_hat := r_hat.nan_to_num(1.0)).max() > MAX_R_HAT:
        remedy = "Raise `draws`." if r_hat.max() < 1.1 else "Raise `warmup` and `draws`, or simplify the kernel."
        found.append(
            f"The chains disagree on {names[int(r_hat.argmax())]}: R-hat is {r_hat.max():.3f}, "
            f"and should be under {MAX_R_HAT}. {remedy}"
        )
    if (ess := ess.nan_to_num(torch.inf)).min() < MIN_ESS:
        needed = 100 * (1 + int(1.3 * MIN_ESS / ess.min() * draws.shape[1]) // 100)
        found.append(
            f"The draws of {names[int(ess.argmin())]} are worth only {ess.min():.0f} independent ones, and intervals "
            f"need about {MIN_ESS}. Raise `draws` to about {needed}."
        )
    if found and statistics["reached_max_treedepth"].double().mean() > 0.25:
        found.append("Many trajectories were cut short. Raise `max_tree_depth`.")
    return found
