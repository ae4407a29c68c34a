"""Random Fourier features of a Matérn kernel."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
lazy from scipy.special import betaincinv, chdtri


def _draw_frequencies(count: int, smoothness: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Frequencies ω, (count, D), and weights w, (count,), with E[w cos ωᵀx] = k(x), for points `like`, (N, D).

    Near data, a posterior's variance comes from the far tail of the spectrum, which plain draws would mostly miss.
    So the chance of a higher frequency is t³, for t spread evenly over (0, 1], and the weight 3t² makes up for that.
    """
    t = (torch.randperm(count, device="cpu") + 1 - torch.rand(count, dtype=torch.float64, device="cpu")) / count
    tail, width = t.numpy() ** 3, like.shape[1]
    # |ω|² is χ², or for finite ν that of Student's t with 2ν degrees of freedom.
    if math.isinf(smoothness):
        squares = chdtri(width, tail)
    else:
        squares = 2 * smoothness * (1 / betaincinv(smoothness, width / 2, tail) - 1)
    directions = torch.nn.functional.normalize(like.new_empty(count, width).normal_())
    return directions * torch.from_numpy(squares).to(like).sqrt()[:, None], 3 * t.to(like).square()


def fourier_features(count: int, smoothness: float, variance: Tensor, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Maps points like `like`, (N, D), in lengthscales, to √(2 variance w) cos(ωᵀx + phase), (N, count)."""
    frequencies, weights = _draw_frequencies(half := -(-count // 2), smoothness, like)
    phases = like.new_empty(half).uniform_(0, 2 * math.pi)
    # A sine beside each cosine leaves their variance the same everywhere.
    phases, twice = torch.cat([phases, phases + math.pi / 2])[:count], torch.arange(count, device=like.device) % half
    frequencies, amplitudes = frequencies[twice], (2 * variance * weights[twice]).sqrt()
    return lambda x: torch.addmm(phases, x, frequencies.T).cos_().mul_(amplitudes)
