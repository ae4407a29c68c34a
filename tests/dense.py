"""Textbook GP algebra in NumPy, with no structure and no code in common with the package.

A model is a list of terms (B, k), where k(X, X2) gives a matrix.
"""

import numpy as np
from scipy import linalg, special, stats

JITTER = 1e-6
PROFILES = {
    "SquaredExponential": lambda r: np.exp(-(r**2) / 2),
    "Matern12": lambda r: np.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
}


def stationary(name, lengthscale, variance):
    return lambda a, b: variance * PROFILES[name](np.linalg.norm((a[:, None] - b) / lengthscale, axis=-1))


def periodic(lengthscale, variance, period):
    return lambda a, b: (
        variance * np.exp(-(np.sin(np.pi * (a[:, None] - b) / period) ** 2 / (2 * lengthscale**2)).sum(-1))
    )


def linear(variance):
    return lambda a, b: (variance * a[:, None] * b).sum(-1)


def covariance(terms, X, task, X2=None, task2=None):
    X2, task2 = (X, task) if X2 is None else (X2, task2)
    return sum((A @ A.T)[np.ix_(task, task2)] * k(X, X2) for A, k in terms)


def inducing(terms, Z, X, task, jitter=JITTER):
    """Kuu and Kfu, with a latent function for each column of each term's loadings A."""
    Kuu = [k(Z, Z) + jitter * np.diag(k(Z, Z)).mean() * np.eye(len(Z)) for A, k in terms for _ in A.T]
    return linalg.block_diag(*Kuu), np.hstack([a[task, None] * k(X, Z) for A, k in terms for a in A.T])


def conditional(terms, Z, X, task, m, S):
    """The mean and covariance of f under q(u) = N(m, S), unwhitened."""
    Kuu, Kfu = inducing(terms, Z, X, task)
    A = np.linalg.solve(Kuu, Kfu.T).T
    return A @ m, covariance(terms, X, task) + A @ (S - Kuu) @ A.T


def kl(m, S, K):
    return (np.trace(np.linalg.solve(K, S)) + m @ np.linalg.solve(K, m) - len(m) + logdet(K) - logdet(S)) / 2


def logdet(K):
    return np.linalg.slogdet(K)[1]


def log_normal(y, K):
    return -(y @ np.linalg.solve(K, y) + logdet(K) + len(y) * np.log(2 * np.pi)) / 2


def expected(log_likelihood, mean, variance):
    """E[log_likelihood(f)] at each row, by the trapezoid rule."""
    e = np.linspace(-10, 10, 801)[:, None]
    return (log_likelihood(mean + np.sqrt(variance) * e) * stats.norm.pdf(e)).sum(0) * 0.025


def probit(y):
    return lambda f: special.log_ndtr((2 * y - 1) * f)


def gaussian(y, noise):
    return lambda f: stats.norm.logpdf(y, f, np.sqrt(noise))


def collapsed(terms, Z, X, task, y, noise, tighter=False):
    Kuu, Kfu = inducing(terms, Z, X, task)
    Q = Kfu @ np.linalg.solve(Kuu, Kfu.T)
    gap = np.diag(covariance(terms, X, task) - Q) / noise
    return log_normal(y, Q + np.diag(noise)) - (np.log1p(gap) if tighter else gap).sum() / 2


def optimal(terms, Z, X, task, y, noise):
    """Titsias's optimal q(u), unwhitened."""
    Kuu, Kfu = inducing(terms, Z, X, task)
    inner = Kuu + Kfu.T @ (Kfu / noise[:, None])
    return Kuu @ np.linalg.solve(inner, Kfu.T @ (y / noise)), Kuu @ np.linalg.solve(inner, Kuu)


def exact(terms, X, task, y, noise, X2, task2):
    K, cross = covariance(terms, X, task) + np.diag(noise), covariance(terms, X2, task2, X, task)
    return cross @ np.linalg.solve(K, y), covariance(terms, X2, task2) - cross @ np.linalg.solve(K, cross.T)
