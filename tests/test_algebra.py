import numpy as np
import pytest
import torch
from problems import close
from scipy import integrate, special, stats
from torch.autograd import gradcheck, gradgradcheck

import pyro_mtgp as mt
from pyro_mtgp.algebra import grouped, linalg, links, quadrature, radial
from pyro_mtgp.algebra.natural import natural_step
from pyro_mtgp.processes.function import blocks


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def spd(A):
    return A @ A.mT + torch.eye(A.shape[-2])


def both_orders(fn, *inputs):
    assert gradcheck(fn, inputs) and gradgradcheck(fn, inputs)


@pytest.mark.parametrize("family", [mt.SquaredExponential, mt.Matern12, mt.Matern32, mt.Matern52])
@pytest.mark.parametrize("lengthscale", [0.8, [0.8, 1.3, 2.0]])
def test_radial_adjoint(family, lengthscale):
    scale, variance = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (lengthscale, 1.7))
    both_orders(lambda *x: radial.radial(*x, family.profile), random(5, 3), random(4, 3), scale, variance)
    both_orders(lambda a, *x: radial.radial(a, a, *x, family.profile), random(4, 3), scale, variance)


@pytest.mark.parametrize("groups", [1, 3])
def test_moments_adjoint(groups):
    group = torch.tensor([2, 0, 0, 2, 2])
    both_orders(
        lambda A, w, P: grouped.moments(A, w, P + P.mT, group), random(5, 4), random(groups, 4), random(groups, 4, 4)
    )


def test_factor_adjoints():
    both_orders(lambda A: linalg.whitener(spd(A), "K", ""), random(2, 4, 4))
    both_orders(lambda A: linalg.whitener(spd(A), "K", "", jitter=0.1), random(4, 4))
    both_orders(lambda L: linalg.outer(L.tril(), lower=True), random(1, 4, 4))
    both_orders(linalg.outer, random(2, 3, 5), random(2, 3))
    both_orders(lambda L, S: spd(linalg.congruence(L.tril(), S + S.mT)), random(4, 4), random(3, 4, 4))


def test_probit_adjoint():
    both_orders(lambda m, s: links.expected_log_ndtr(m, s.exp()), random(5), random(5))


@pytest.mark.parametrize("shape", [(131,), (601,), (1, 530), (3, 400)])
def test_halving_gives_the_plain_results(shape):
    A = random(*shape, shape[-1])
    K, weights = spd(A / 20), torch.randn_like(A)
    got, want = linalg.whitener(K, "K", ""), torch.linalg.cholesky(K).inverse()
    close(got, want.detach(), 1e-10)
    gradients = [torch.autograd.grad((W * weights).sum(), A, retain_graph=True)[0] for W in (got, want)]
    close(*gradients, 1e-9)
    with torch.no_grad():
        close(linalg.lower_product(want, A), want @ A)
        close(linalg.lower_product(want, A, transpose=True), want.mT @ A)
        B = A.reshape(-1, shape[-1])
        close(linalg.add_symmetric_product(torch.ones(B.shape[1], B.shape[1]).double(), B, 2 * B), 1 + 2 * B.T @ B)


def test_a_failed_factorisation_names_its_cause():
    with pytest.raises(RuntimeError, match=r"factorise K.*input is not positive-definite.*the cause"):
        linalg.whitener(-torch.eye(200).double(), "K", "the cause")
    with pytest.raises(RuntimeError, match="overflowed"):
        linalg.whitener(torch.full((3, 3), torch.nan).double(), "K", "the cause")


@pytest.mark.parametrize("size", [4, 300])
def test_natural_step_follows_its_definition(size):
    L = torch.linalg.cholesky(spd(random(2, size, size) / size**0.5)).detach()
    grad_S, grad_m = spd(random(2, size, size) / size**0.5).detach(), random(2, size).detach()
    with torch.no_grad():
        change, new = natural_step(L, grad_m, (2 * grad_S @ L).tril(), 0.3)
    S = ((L @ L.mT).inverse() + 2 * 0.3 * grad_S).inverse()
    close(new, torch.linalg.cholesky(S))
    close(change, -0.3 * (S @ grad_m[..., None])[..., 0])


@pytest.mark.parametrize("mean", [-300.0, -40.0, -3.0, 0.0, 9.0, 60.0])
def test_probit_is_right_in_both_tails(mean):
    m = torch.tensor([mean], dtype=torch.float64, requires_grad=True)
    value = links.expected_log_ndtr(m, torch.tensor([0.7]).double())
    value.backward()

    def expect(fn):
        return integrate.quad(lambda e: fn(mean + 0.7**0.5 * e) * stats.norm.pdf(e), -12, 12)[0]

    close(value, expect(special.log_ndtr), 1e-7)
    close(m.grad, expect(lambda f: np.exp(stats.norm.logpdf(f) - special.log_ndtr(f))), 1e-7)


@pytest.mark.parametrize("share", [0.01, 0.349, 0.351, 0.599, 0.601])
@pytest.mark.parametrize(
    ("curve", "g"),
    [
        (links.expected_log_ndtr, special.log_ndtr),
        (links.expected_log_sigmoid, special.log_expit),
        (links.expected_sigmoid, special.expit),
        (links.expected_log1p_square, lambda f: np.log1p(f**2)),
    ],
)
def test_each_rule_is_right_up_to_where_the_next_takes_over(curve, g, share):
    mean, stddev, e = np.linspace(-6, 6, 49), share * curve.singularity.imag, np.linspace(-12, 12, 2001)
    want = integrate.trapezoid(g(mean[:, None] + stddev * e) * stats.norm.pdf(e), e)
    np.testing.assert_allclose(curve(torch.tensor(mean), torch.tensor(stddev).double() ** 2), want, 1e-7, 3e-7)


@pytest.mark.parametrize("size", [1, 11, 35, 36, 53, 54, 71, 100, 800])
def test_moments_in_strips_are_the_plain_ones(size):
    A, weights, P = random(7, size), random(1, size), spd(random(1, size, size))
    with torch.no_grad():
        mean, variance = grouped.moments(A, weights, P, torch.zeros(7).long())
        close(mean, A @ weights[0])
        close(variance, (A @ P[0] @ A.T).diagonal())


@pytest.mark.parametrize("sloped", [False, True])
def test_blocks_of_rows_give_what_all_rows_give(sloped):
    def several_a_row(X, task):
        return X.T * task, X.flatten().exp()

    X, task = torch.randn(2051, 3, dtype=torch.float64, requires_grad=sloped), torch.arange(2051)
    found = blocks(several_a_row, X, task, 10_000)
    torch.testing.assert_close(found, several_a_row(X, task))
    assert all(x.requires_grad == sloped for x in found)


@pytest.mark.parametrize("noise", [1e-6, 1e-2, 10.0])
def test_log_expectation_resolves_narrow_and_distant_integrands(noise):
    y, mean, variance = torch.tensor([[0.1, 3.0, -14.0], [0.0, 1.0, 0.5], [1.0, 4.0, 2.0]], dtype=torch.float64)
    got = quadrature.log_expectation(lambda f: torch.distributions.Normal(f, noise**0.5).log_prob(y), mean, variance)
    close(got, stats.norm.logpdf(y, mean, (variance + noise).sqrt()), 1e-6)
