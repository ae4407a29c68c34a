"""Weighted sums of squares of features, for each task, streamed over blocks of rows."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .deferred import Pullback, deferred
from .grouped import grouped_gram, grouped_sum, row_dot
from .linalg import add_symmetric_product
from .memory import block


def _blocks(task: Tensor, size: int) -> Iterator[tuple[Tensor, list[tuple[int, slice]]]]:
    """Row indices in order of task, a block at a time, and each task's run within the block."""
    ordered, order = task.sort(stable=True)
    for tasks, rows in zip(ordered.split(size), order.split(size), strict=True):
        present, counts = tasks.unique_consecutive(return_counts=True)
        runs = zip(present.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
        yield rows, [(t, slice(end - count, end)) for t, count, end in runs]


def summarise(
    features: Callable[..., Callable[[Tensor], Tensor]],
    arguments: Sequence[Tensor],
    X: Tensor,
    task: Tensor,
    weight: Tensor,
    residual: Tensor,
    shape: tuple[int, int],
    norms: int = 0,
) -> Sequence[Tensor]:
    """Σ wᵢ aᵢaᵢᵀ, (T, n, n), and Σ wᵢ rᵢ aᵢ, (T, n), over each task's rows, where `shape` is (T, n).

    The features a of some rows of X are `features(*arguments)(rows)`. A third result, (N, norms),
    holds the squared norms of `norms` equal parts of each aᵢ. No more than a block of them is ever held.
    """
    (T, n), size = shape, max(512, block(X, 2**19) // shape[1])

    def squared(A: Tensor) -> Tensor:
        return A.unflatten(1, (norms, -1)).square().sum(2) if norms else A.new_zeros(len(A), 0)

    if len(X) <= size:  # one block is cheaper to keep than to find again
        A = features(*arguments)(X)
        return grouped_gram(A, weight, task, T), grouped_sum(A, weight * residual, task, T), squared(A)

    def evaluate(X: Tensor, task: Tensor, w: Tensor, r: Tensor, *arguments: Tensor) -> tuple[list[Tensor], Pullback]:
        gram, projection, squares = X.new_zeros(T, n, n), X.new_zeros(T, n), X.new_zeros(len(X), norms)
        blocks, phi = list(_blocks(task, size)), features(*arguments)
        for rows, runs in blocks:
            A, r_rows = phi(X.index_select(0, rows)), r.index_select(0, rows)
            weighted = A * w.index_select(0, rows)[:, None]
            for t, run in runs:
                add_symmetric_product(gram[t], A[run], weighted[run])
                projection[t].addmv_(weighted[run].T, r_rows[run])
            if norms:
                squares[rows] = squared(A)

        def pullback(grads: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
            leaf_X, _, leaf_w, leaf_r, *leaf_arguments = leaves
            grad_gram, grad_projection, phi = grads[0] + grads[0].mT, grads[1], features(*leaf_arguments)
            grad_w, grad_r = torch.empty_like(w), torch.empty_like(r)
            grad_X = torch.empty_like(X) if leaf_X.requires_grad else None
            for rows, runs in blocks:
                X_rows = X.detach().index_select(0, rows).requires_grad_(leaf_X.requires_grad)
                with torch.enable_grad():
                    A = phi(X_rows)
                w_rows, r_rows = w.index_select(0, rows), r.index_select(0, rows)
                pull, along = A.new_empty(A.shape), torch.empty_like(r_rows)
                for t, run in runs:
                    torch.mm(A[run], grad_gram[t], out=pull[run]).addr_(r_rows[run], grad_projection[t])
                    torch.mv(A[run], grad_projection[t], out=along[run])
                grad_w[rows], grad_r[rows] = (row_dot(pull, A) + r_rows * along) / 2, w_rows * along
                pull.mul_(w_rows[:, None])
                if norms:
                    pull.unflatten(1, (norms, -1)).addcmul_(
                        A.unflatten(1, (norms, -1)), grads[2][rows, :, None], value=2
                    )
                if A.requires_grad:
                    A.backward(pull)
                if grad_X is not None:
                    grad_X[rows] = X_rows.grad  # type: ignore[assignment]
            leaf_X.grad, leaf_w.grad, leaf_r.grad = grad_X, grad_w, grad_r

        return [gram, projection, squares], pullback

    return deferred(evaluate, X, task, weight, residual, *arguments)
