"""A tape gives what its function gives, whatever the function does."""

import numpy as np
import pytest
import torch

from pyro_mtgp.algebra import recording
from pyro_mtgp.algebra.calls import Missed
from pyro_mtgp.algebra.replay import replay
from pyro_mtgp.algebra.tape import Taped

CONSTANT = torch.linspace(1, 2, 6).double()
RECURRENT = torch.nn.LSTM(1, 2)


def in_place(x):
    buffer = torch.zeros(2, 6).double()
    before = buffer * x
    buffer[1] += x.exp()
    buffer[0, 2:].add_(1.0)
    return [before + buffer.T.sum(1)]


def gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        K = (x[:, None] - x).square().neg().exp() + torch.eye(6)
        return torch.autograd.grad(torch.linalg.cholesky(K).diagonal().log().sum(), x)


FUNCTIONS = {
    "views": lambda x: [x.view(2, 3).T[1:] * CONSTANT.log()[:2], x[::2]],
    "in place": in_place,
    "a gradient": gradient,
    "a branch": lambda x: [x.sin() if x.sum() > 0 else x.cos()],
    "a mask": lambda x: [x[x > 0].mean().nan_to_num()],
    "a number read out": lambda x: [CONSTANT * x[0].item()],
    "a list read out": lambda x: [CONSTANT * x.tolist()[1]],
    "a new tensor": lambda x: [x + torch.tensor([-5.0 * (x[0] > 1.5)])],
    "a new tensor, by the old name": lambda x: [x + torch.Tensor([-5.0 * (x[0] > 1.5)])],
    "a split": lambda x: [CONSTANT.tensor_split(1 + (x[:1] > 1.5).long())[1].sum() + x],
    "counts": lambda x: [(x > 1.5).unique(return_counts=True)[1].double().mean() + x],
    "a complex number": lambda x: [(1j * x).exp().real],
    "a Fourier transform": lambda x: [torch.fft.irfft(torch.fft.rfft(x).conj() * torch.fft.rfft(x * x))],
    "a Python bool": lambda x: [((x > 0) & True).double()],
    "a sparse matrix": lambda x: [torch.sparse.mm(CONSTANT.diag().to_sparse(), x[:, None])],
    "a recurrent network": lambda x: [RECURRENT(x.float()[:, None])[0]],
    "NumPy": lambda x: [torch.from_numpy(np.sort(x.numpy()))],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_taped_function_is_the_function(name):
    taped = Taped(FUNCTIONS[name])
    for x in torch.randn(60, 6).double():
        for got, want in zip(taped(x), FUNCTIONS[name](x), strict=True):
            torch.testing.assert_close(got, want, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("name", ["views", "in place", "a gradient", "a branch"])
def test_python_soon_stops_running(name):
    calls = []
    taped = Taped(lambda x: calls.append(1) or FUNCTIONS[name](x))
    for x in torch.randn(100, 6).double():
        taped(x)
    assert len(calls) < 25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_replay_gives_the_same_bits(dtype):
    def arithmetic(x, i):
        y = (0.1 * x + x.T / 3 - 0.7) ** 2 / x[0].abs()
        z = (1 - y).neg_().div_(x[0, 0]).add_(i, alpha=2) * CONSTANT.sum()
        return [y, z, z.sum(), z.mean(0), (y > 0.3) & (y != y) | (i < 2), i * 1.5, i // 2, z.sqrt(), 1 / (0 * y)]

    inputs = [(torch.randn(9, 9, dtype=dtype), torch.randint(5, (9,))) for _ in range(3)]
    again = replay(recording.record(arithmetic, *inputs[0])[1])
    results = [again(*each) for each in inputs]  # all are kept, so one that shared the tape's memory would show
    torch.testing.assert_close(results, [arithmetic(*each) for each in inputs], rtol=0, atol=0, equal_nan=True)
    for other in inputs[0][0][:1], inputs[0][0].half():
        with pytest.raises(Missed):
            again(other, inputs[0][1])


def test_a_guard_fails_on_the_other_branch():
    again = replay(recording.record(FUNCTIONS["a branch"], CONSTANT)[1])
    torch.testing.assert_close(again(2 * CONSTANT)[0], (2 * CONSTANT).sin())
    with pytest.raises(Missed):
        again(-CONSTANT)


def test_state_that_no_tape_sees_is_noticed():
    counter = iter(range(100))
    taped = Taped(lambda x: [x + next(counter)])
    gaps = [float((taped(x)[0] - x)[0].round()) for x in torch.randn(20, 6).double()]
    assert gaps == sorted(set(gaps))


def test_state_that_changes_late_is_noticed_too():
    shift = 0.0
    taped = Taped(lambda x: [x + shift])
    with pytest.warns(UserWarning, match="out of date"):
        for i, x in enumerate(torch.randn(220, 6).double()):
            shift = float(i > 120)
            last = taped(x)[0] - x
    assert last.round().eq(1).all()


def test_random_numbers_come_in_the_same_stream():
    def noisy(x):
        torch.rand(2)
        y = x + torch.randn(6)
        return [y.sin() if y.sum() > 0 else y[torch.randperm(6)]]

    streams, taped = [], Taped(noisy)
    for function in (noisy, taped):
        torch.manual_seed(0)
        streams.append(torch.stack([function(x)[0] for x in torch.randn(60, 6).double()]))
    assert streams[0].equal(streams[1]) and taped.hits > 40


def test_a_large_function_is_left_alone(monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 100)
    taped = Taped(gradient)
    for x in torch.randn(5, 6).double():
        torch.testing.assert_close(taped(x)[0], gradient(x)[0])
    assert taped.too_large and not taped.tapes
