"""Small problems whose sizes all differ, so that swapped axes show, each with its twin in dense algebra."""

import dense
import numpy as np
import pyro
import torch

import pyro_mtgp as mt

T, D = 3, 2
LONG, SHORT = [0.9, 1.6], [0.5]
KERNELS = {
    "independent": lambda: mt.Independent(mt.Matern52(LONG, 1.3), T),
    "icm": lambda: mt.ICM(mt.Matern52(LONG, 1.3), T, rank=2),
    "icm without diagonal": lambda: mt.ICM(mt.Matern52(LONG, 1.3), T, rank=2, diagonal=None),
    "one latent function": lambda: mt.ICM(mt.Matern52(LONG, 1.3), T, rank=1, diagonal=None),
    "cholesky": lambda: mt.ICM(mt.Matern52(LONG, 1.3), T, cholesky=[[1, 0, 0], [0.5, 0.8, 0], [-0.3, 0.2, 0.6]]),
    "lmc": lambda: mt.LMC([mt.Matern52(LONG, 1.3), mt.Matern12(SHORT, 0.4)], T, rank=[2, 1], diagonal=[0.3, 0.2, 0.1]),
    "latent factors": lambda: mt.LMC([mt.Matern52(LONG, 1.3), mt.Matern12(SHORT, 0.4)], T, rank=1, diagonal=None),
    "shared plus own": lambda: (
        mt.ICM(mt.Matern52(LONG, 1.3), T, rank=1, diagonal=None) + mt.Independent(mt.Matern12(SHORT, 0.4), T)
    ),
}


def stored():
    return {name: value.detach().numpy() for name, value in pyro.get_param_store().items()}


def terms(values=None):
    """The dense twin of any of KERNELS, at the values in the param store."""
    values, found = values or stored(), []
    prefixes = ["f.kernel."] if "f.kernel.lengthscale" in values else ["f.kernel.0.", "f.kernel.1."]
    for prefix, family in zip(prefixes, ["Matern52", "Matern12"], strict=False):
        own = {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
        loadings = own.get("W", own.get("cholesky", np.eye(T)))
        if "diagonal" in own:
            loadings = np.hstack([loadings, np.diag(np.sqrt(own["diagonal"]))])
        found.append((loadings, dense.stationary(family, own["lengthscale"], own["variance"])))
    return found


def rows(pattern="disjoint", inputs=7, seed=0):
    """X, task and y, shuffled."""
    rng = np.random.default_rng(seed)
    X, task = np.repeat(2 * rng.normal(size=(inputs, D)), T, 0), np.tile(np.arange(T), inputs)
    keep = rng.permutation(len(X))
    if pattern == "disjoint":
        X = 2 * rng.normal(size=X.shape)
    elif pattern == "partly shared":
        keep = keep[len(X) // 5 :]
    elif pattern == "repeated":
        keep = np.concatenate([keep[2:], keep[2:9]])
    elif pattern == "an empty task":
        keep = keep[task[keep] != 1]
    return X[keep], task[keep], np.sin(X[keep, 0] + task[keep]) + 0.3 * rng.normal(size=len(keep))


def jiggle(scale=0.2):
    """Moves every parameter off its starting value."""
    with torch.no_grad():
        for name, p in pyro.get_param_store().named_parameters():
            p += scale * torch.randn_like(p) / (p.shape[-1] ** 0.5 if name.endswith(".L") else 1)


def assert_gradients(loss, truth, rtol=1e-6):
    """Checks each parameter's gradient along a random direction against differences of `truth()`."""
    params = dict(pyro.get_param_store().named_parameters())
    for name, grad in zip(params, torch.autograd.grad(loss, list(params.values())), strict=True):
        p, values = params[name], []
        start, direction, h = p.data.clone(), torch.randn_like(p), 1e-4
        for step in (-2, -1, 1, 2):
            p.data = start + step * h * direction
            values.append(truth())
        p.data = start
        slope = np.dot([1, -8, 8, -1], values) / (12 * h)
        np.testing.assert_allclose(float((grad * direction).sum()), slope, rtol=rtol, atol=1e-6, err_msg=name)


def close(got, want, tolerance=1e-8):
    np.testing.assert_allclose(got.detach() if torch.is_tensor(got) else got, want, rtol=tolerance, atol=tolerance)


def sparse_model(gp, X, task, y, likelihood, batch_size=None):
    X, task, y = map(torch.as_tensor, (X, task, y))

    def model(batch=None, observe=True):
        f = gp()
        with pyro.plate("data", len(X), subsample=batch, subsample_size=batch_size) as i:
            pyro.sample("y", likelihood(f(X[i], task[i])), obs=y[i] if observe else None)

    return model


def latent(mean, variance):
    """Independent latent values with these moments: far from Z and from each other, and then rescaled."""
    gp = mt.SparseGP("unit", mt.Matern52(mt.fixed(1.0), mt.fixed(1.0)), inducing=mt.fixed([[-1e3]]))
    return variance**0.5 * gp()(1e3 * np.arange(len(mean))) + mean
