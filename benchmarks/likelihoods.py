"""Times each likelihood through `fit` and `predict`: python benchmarks/likelihoods.py ROWS [NAME ...]

The data is synthetic, with 3 columns and one task, and the model has 100 inducing inputs.
"""

import sys
import time

import pyro.distributions as dist
import torch

import pyro_mtgp as mt


def truths(F: torch.Tensor) -> dict:
    f = F[:, 0]
    return {
        "gaussian": dist.Normal(f, 0.3),
        "student_t": dist.StudentT(4.0, f, 0.3),
        "heteroscedastic": dist.Normal(f, 0.3 * (F[:, 1] / 2).exp()),
        "bernoulli": dist.Bernoulli(logits=2 * f),
        "logit": dist.Bernoulli(logits=2 * f),
        "binomial": dist.Binomial(20, logits=f),
        "poisson": dist.Poisson(5 * f.exp()),
        "negative_binomial": dist.NegativeBinomial(3.0, logits=f + 0.5),
        "ordinal": dist.OrderedLogistic(2 * f, torch.tensor([-2.0, -0.5, 0.5, 2.0])),
        "softmax": dist.Categorical(logits=3 * F),
        "robust_max": dist.Categorical(0.01 + 0.95 * torch.eye(5)[F.argmax(1)]),
        "a function": dist.Bernoulli(logits=2 * f),
    }


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


if __name__ == "__main__":
    torch.manual_seed(0)
    rows, new = int(sys.argv[1]), 10_000
    X = torch.randn(rows + new, 3)
    each = truths(1.5 * (X @ torch.randn(3, 5) * 0.7 + torch.rand(5) * 6).sin())
    print("| Likelihood | `fit` | Mean and variance | `log_prob` | `interval` | Score above the truth's |")
    print("| --- " * 6 + "|")
    for name in sys.argv[2:] or each:
        y, options = each[name].sample(), {"trials": 20} if name == "binomial" else {}
        likelihood = (lambda f: dist.Bernoulli(logits=f)) if name == "a function" else name
        model = mt.MultitaskGP(X[:rows], y[:rows], likelihood=likelihood, inducing=100, **options)
        posterior, fitting = timed(lambda: mt.fit(model, progress=False))
        (p, _), moments = timed(lambda: (p := posterior.predict(X[rows:]), p.variance))
        log_prob, scoring = timed(lambda: p.log_prob(y[rows:]))
        excess = each[name].log_prob(y)[rows:].mean() - log_prob.mean()
        seconds = f"{fitting:.1f} | {moments:.2f} | {scoring:.2f} | {timed(p.interval)[1]:.2f}"
        print(f"| {name} | {seconds} | {excess:.3f} |", flush=True)
