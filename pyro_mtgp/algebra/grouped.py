"""Products in which each row uses the matrix of its own group."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .linalg import add_symmetric_product, product, strips, whitened
from .recording import opaque

row_dot = torch.linalg.vecdot


def joined(parts: list[Tensor]) -> Tensor:
    """Matrices side by side, with no copy of a single one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def distinct_rows(X: Tensor) -> tuple[Tensor, Tensor]:
    """One index for each distinct row of X, in lexicographic order, and each row's place among those."""
    order = torch.arange(len(X), device=X.device)
    for column in X.T.flip(0):
        order = order[column[order].argsort(stable=True)]
    fresh = torch.cat([order.new_ones(1, dtype=torch.bool), X[order].diff(dim=0).any(1)])
    return order[fresh], torch.empty_like(order).index_copy_(0, order, fresh.cumsum(0) - 1)


def members(group: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each group that occurs in `group`, (N,), with the indices of its rows."""
    ordered, order = group.sort(stable=True)
    present, counts = ordered.unique_consecutive(return_counts=True)
    return zip(present.tolist(), order.split(counts.tolist()), strict=True)


def _spread(A: Tensor, group: Tensor, count: int) -> Tensor | None:
    """On a GPU, where sorting rows costs more than multiplying zeros: each row in its group's slot, (N, count n)."""
    if A.is_cpu or A.numel() * count > 2**26:
        return None
    return (A[:, None] * (group[:, None] == torch.arange(count, device=A.device))[..., None]).flatten(1)


def grouped_product(A: Tensor, P: Tensor, group: Tensor) -> Tensor:
    """Row i is Aᵢ P[groupᵢ], for A of shape (N, n) and P of shape (G, n, n)."""
    return product(A, P[0]) if len(P) == 1 else _product_by_group(A, P, group)


@opaque("group")
def _product_by_group(A: Tensor, P: Tensor, group: Tensor) -> Tensor:
    if (spread := _spread(A, group, len(P))) is not None:
        return spread @ P.flatten(0, 1)
    result = A.new_empty(A.shape)
    for g, rows in members(group):
        result.index_copy_(0, rows, product(A.index_select(0, rows), P[g]))
    return result


@opaque("group")
def _gram_by_group(A: Tensor, weighted: Tensor, group: Tensor, count: int) -> Tensor:
    total = A.new_zeros(count, A.shape[1], A.shape[1])
    if (spread := _spread(A, group, count)) is not None:
        return (spread.T @ weighted).view_as(total)
    for g, rows in members(group):
        add_symmetric_product(total[g], A.index_select(0, rows), weighted.index_select(0, rows))
    return total


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, A: Tensor, weight: Tensor, group: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(A, weight, group)
        if count > 1:
            return _gram_by_group(A, A * weight[:, None], group, count)
        add_symmetric_product((total := A.new_zeros(1, A.shape[1], A.shape[1]))[0], A, A * weight[:, None])
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        A, weight, group = ctx.saved_tensors
        pull = grouped_product(A, grad + grad.mT, group)
        return pull * weight[:, None], row_dot(pull, A) / 2 if ctx.needs_input_grad[1] else None, None, None


def grouped_gram(A: Tensor, weight: Tensor, group: Tensor, count: int) -> Tensor:
    """Σ weightᵢ AᵢᵀAᵢ over the rows of each of `count` groups, (count, n, n)."""
    return _Gram.apply(A, weight, group, count)


def grouped_dot(A: Tensor, weights: Tensor, group: Tensor) -> Tensor:
    """Aᵢ · weights[groupᵢ], (N,). One row of weights serves every group."""
    return A @ weights[0] if len(weights) == 1 else row_dot(A, weights[group])


def grouped_sum(A: Tensor, weight: Tensor, group: Tensor, count: int) -> Tensor:
    """Σ weightᵢ Aᵢ over the rows of each of `count` groups, (count, n)."""
    return weight[None] @ A if count == 1 else A.new_zeros(count, A.shape[1]).index_add(0, group, A * weight[:, None])


class Frame(NamedTuple):
    """A constant lower-triangular W, and the weights and P of `moments` times it."""

    W: Tensor
    weights: Tensor
    P: Tensor


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, K: Tensor, weights: Tensor, P: Tensor, frame: Any, group: Tensor) -> tuple[Tensor, Tensor]:
        A = whitened(K, frame.W) if frame else K
        pull = grouped_product(A, frame.P if frame else P, group)
        ctx.save_for_backward(A, frame.weights if frame else weights, P, group, pull)
        return grouped_dot(A, weights, group).double(), row_dot(pull, K).double()

    @staticmethod
    def backward(ctx: Any, linear: Tensor, quadratic: Tensor) -> tuple[Tensor | None, ...]:
        A, weights, P, group, pull = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the product's own graph
            if A.dtype == torch.float32:
                raise NotImplementedError("A large minibatch has no second derivatives. Use all rows, or fewer.")
            pull = grouped_product(A, P, group)
        linear, quadratic, grad_K, grad_P = linear.to(A.dtype), quadratic.to(A.dtype), None, None
        if ctx.needs_input_grad[0]:
            grad_K = pull * (2 * quadratic[:, None])
            grad_K.addcmul_(linear[:, None], weights if len(P) == 1 else weights[group])
        if ctx.needs_input_grad[2]:
            grad_P = grouped_gram(A, quadratic, group, len(P))
        return grad_K, grouped_sum(A, linear, group, len(P)), grad_P, None, None


def moments(A: Tensor, weights: Tensor, P: Tensor, group: Tensor, frame: Frame | None = None) -> tuple[Tensor, Tensor]:
    """Aᵢ · weights[groupᵢ] and Aᵢ P[groupᵢ] Aᵢᵀ, each (N,), for weights (G, n) and symmetric P (G, n, n).

    With G = 1, that one serves every group. The values and their adjoint take one large product each.
    With a `frame`, AWᵀ takes the place of A, for one product more.
    """
    if torch.is_grad_enabled() or frame or len(P) > 1 or not A.is_cpu:
        return _Moments.apply(A, weights, P, frame, group)
    return _moments_in_strips(A, weights, P[0])


def _moments_in_strips(A: Tensor, weights: Tensor, P: Tensor) -> tuple[Tensor, Tensor]:
    """With no adjoint to serve, P's lower triangle is enough. The weights, (1, n), ride along as its last row."""
    stacked, quadratic = torch.cat([P, weights]), A.new_zeros(len(A))
    for part in strips(len(stacked), 36):
        own, spare = A[:, part], (part.start - part.stop) % 12  # spare rows round the first strip up, and go unread
        strip, width = stacked[part.start : part.stop + spare, : part.stop], own.shape[1]
        strip[:width, : part.start] *= 2  # for their mirror images
        pull = A[:, : part.stop] @ strip.T
        quadratic += pull[:, :width].mul_(own).sum(1)
    return pull[:, -1].clone(), quadratic
