"""The share of the machine's matrix-product rate that a stock step reaches: python benchmarks/products.py"""

import timeit
from collections import Counter

import torch
import with_pyro_mtgp
import workloads
from torch.utils._python_dispatch import TorchDispatchMode


class Products(TorchDispatchMode):
    """Counts the operations in matrix products, by dtype."""

    def __init__(self):
        super().__init__()
        self.operations = Counter()

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__.strip("_")
        if name in ("mm", "bmm", "linear_pointwise", "addmm", "baddbmm"):
            self.operations[result.dtype] += 2 * result.numel() * args["add" in name].shape[-1]
        return result


def seconds(work):
    return sorted(timeit.repeat(work, number=1, repeat=21))[10]


if __name__ == "__main__":
    squares = {dtype: torch.randn(1000, 1000, dtype=dtype) for dtype in (torch.float64, torch.float32)}
    rates = {dtype: 2e9 / seconds(lambda A=A: A @ A) for dtype, A in squares.items()}
    print({dtype: f"{rate / 1e9:.0f} GFLOP/s" for dtype, rate in rates.items()})
    for name in list(workloads.STEPS)[:6]:
        svi, _ = with_pyro_mtgp.stock(workloads.synthetic(name))
        seconds(svi.step)  # by when it has its tapes
        step = seconds(svi.step)
        with Products() as counted:
            svi.step()
        least = sum(count / rates[dtype] for dtype, count in counted.operations.items())
        print(f"{name}: its products need {1e3 * least:.1f} ms at that rate, or {least / step:.0%} of the step")
