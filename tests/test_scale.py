"""Rows on disk, several processes, and checkpoints."""

import copy
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from problems import close
from torch.utils.data import DataLoader, TensorDataset

import pyro_mtgp as mt
from pyro_mtgp.workflow import checkpoint, fitting, storage, stream

pytestmark = pytest.mark.filterwarnings("ignore:.*Raise")

rng = np.random.default_rng(0)
N = 6000
x = np.sort(rng.uniform(0, 6, N))
task = rng.choice(["a", "b"], N)
y = np.exp(np.sin(2 * x) * np.where(task == "a", 1, -1) + 0.2 * rng.normal(size=N))
OPTIONS = {"kernel": mt.Matern52(), "inducing": 10, "transform": "log"}
GRID = np.linspace(0, 6, 20)


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 2000)
    monkeypatch.setattr(stream, "SAMPLE", 500)


def on_disk(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / name, array)
    return [np.load(folder / f"{name}.npy", mmap_mode="r") for name in arrays]


def loader(shuffle=True):
    columns = (torch.tensor(a) for a in (x, y, task == "b"))
    return DataLoader(TensorDataset(*columns), batch_size=500, shuffle=shuffle)


@pytest.fixture(scope="module")
def in_memory():
    return mt.fit(mt.MultitaskGP(x, y, task, **OPTIONS), progress=False)


@pytest.mark.parametrize("source", ["memmap", "loader"])
def test_a_streamed_fit_matches_one_in_memory(source, in_memory, tmp_path):
    data = on_disk(tmp_path, x=x, y=y, task=task) if source == "memmap" else [loader()]
    model = mt.MultitaskGP(*data, **OPTIONS)
    assert model.rows == N and len(model.data) < 600
    posterior = mt.fit(model, batch_size=100, progress=False)
    p, want = posterior.predict(GRID, posterior.tasks[1]).latent, in_memory.predict(GRID, "b").latent
    close(p.mean, want.mean, 0.06)
    np.testing.assert_allclose(p.stddev.mean(), want.stddev.mean(), rtol=0.5)
    whole = copy.copy(posterior.model)
    whole.data, whole.stream = in_memory.model.data, None
    close(posterior.objective, type(posterior)(whole, whole.run, (whole.data,), {}, posterior.trained).objective)
    assert in_memory.objective - 0.03 * N < posterior.objective < in_memory.objective + 0.005 * N
    assert len(posterior.summary()) and "f.B" in posterior.to_arviz(5).posterior
    with pytest.raises(ValueError, match="all rows in memory"):
        mt.sample(model)


def test_the_sample_has_every_task_and_label(tmp_path):
    labels, tasks = np.digitize(x, [3]).astype(float), task.copy()
    labels[[4321, 17]], tasks[5678] = [2, np.nan], "c"
    model = mt.MultitaskGP(*on_disk(tmp_path, x=x, y=labels, task=tasks), likelihood="softmax", inducing=3)
    assert model.tasks == ["a", "b", "c"] and model.schema.classes[0] == [0, 1, 2] and model.rows == N - 1


def test_a_bad_row_or_order_is_refused_before_any_fit(tmp_path):
    counts = np.round(300 * y)
    counts[3333] = 0.5
    with pytest.raises(ValueError, match=r"`y` holds 0\.5"):
        mt.MultitaskGP(*on_disk(tmp_path, x=x, y=counts), likelihood="poisson")
    with pytest.raises(ValueError, match="`y` has 5,999 rows"):
        mt.MultitaskGP(*on_disk(tmp_path, x=x, short=y[1:]))
    with pytest.raises(ValueError, match="Shuffle"):
        mt.MultitaskGP(loader(shuffle=False))
    with pytest.raises(ValueError, match="Each batch"):
        mt.MultitaskGP(DataLoader(torch.zeros(9, 2)))


class Crash(Exception):
    pass


@pytest.mark.parametrize("case", ["minibatches", "on disk", "all rows", "collapsed"])
def test_a_resumed_fit_ends_where_an_unbroken_one_does(case, tmp_path, monkeypatch):
    data = on_disk(tmp_path, x=x, y=y, task=task) if case == "on disk" else (x[::30], y[::30], task[::30])
    options = OPTIONS | ({"likelihood": "student_t", "transform": None} if case == "all rows" else {})
    minibatches = {"batch_size": 50, "max_steps": 400} if case in ("minibatches", "on disk") else {"max_steps": 50}

    def fit(data=data, **more):
        return mt.fit(mt.MultitaskGP(*data, **options), progress=False, **minibatches, **more)

    def crash(self, state, save=checkpoint.Checkpoint.save):
        if self.due:
            raise Crash
        save(self, state)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(checkpoint.Checkpoint, "save", crash)
        fit(checkpoint=tmp_path / "fit")
    reports = []
    monkeypatch.setattr(fitting._Plan, "report", lambda _, steps, loss: reports.append(steps))
    resumed, short = fit(checkpoint=tmp_path / "fit").values, sum(reports)
    for name, value in fit().values.items():
        close(resumed[name], value, 1e-6)
    assert short < sum(reports) - short and not list(pyro.get_param_store().keys())
    with pytest.raises(ValueError, match="other data"):
        fit((x[::30], y[::30] ** 2, task[::30]), checkpoint=tmp_path / "fit")


def test_a_file_that_is_not_ours_is_refused_and_left_alone(tmp_path):
    model, path = mt.MultitaskGP(x[:9], y[:9]), tmp_path / "file"
    storage.write(path, "checkpoint", 99, {"x": torch.ones(3)})
    whole = path.read_bytes()
    for contents, message in ((whole, "Upgrade"), (whole[:-40], "damaged"), (b"notes", "damaged"), (b"", "damaged")):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            mt.fit(model, checkpoint=path)
        assert path.read_bytes() == contents


SCRIPT = """
import json, os, sys, numpy as np, pyro, torch, torch.distributed, pyro_mtgp as mt
from pyro_mtgp.workflow import fitting
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
rng, found = np.random.default_rng(0), {}
x, task = rng.uniform(0, 6, 601), rng.integers(3, size=601)
y = np.sin(2 * x + task) + 0.2 * rng.normal(size=601)
model = mt.MultitaskGP(x, y, task, kernel=mt.Matern52(), inducing=8)
found["collapsed"] = mt.fit(model, progress=False).objective

gp = mt.CollapsedGP("g", mt.LMC([mt.Matern52(), mt.Matern12()], 3), x[:7], mean="linear", tighter=True)
rows = slice(None) if size == 1 else [slice(90), slice(90, None)][rank]
noise = pyro.param("noise", torch.tensor([0.1, 0.2, 0.3]).double())
bound = gp.marginal(x[rows], task[rows], noise=noise, sharded=True).log_prob(y[rows])
bound.backward()
flat = torch.cat([p.grad.flatten() for _, p in pyro.get_param_store().named_parameters()])
found["bound"], found["gradient"] = bound.item(), flat.tolist()

if os.environ.get("DIE") == str(rank):
    fitting._Plan.report = lambda self, steps, loss: steps == 100 and os._exit(1)
labels = mt.MultitaskGP(x, y > 0, task, likelihood="bernoulli", inducing=8)
found["svi"] = mt.fit(labels, batch_size=200, checkpoint=f"fit{size}", progress=False).objective
try:
    mt.fit(mt.MultitaskGP(x[:9], y[:9] + rank, kernel=mt.Matern52()), progress=False)
except ValueError as error:
    found["refused"] = str(error)
json.dump(found, open(f"found{size}{rank}", "w"))
"""


def test_two_processes_match_one_and_survive_a_death(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    base = os.environ | {"OMP_NUM_THREADS": "1"}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    # By hand, since torchrun would stop the survivor before it could speak.
    doomed = [base | meeting | {"RANK": rank, "DIE": "1", "TORCHELASTIC_RUN_ID": "test"} for rank in "01"]
    runs = [
        subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True)
        for env in [*doomed, base]
    ]
    errors = [run.communicate(timeout=400)[1] for run in runs]
    assert "Another process has died" in errors[0] and runs[2].returncode == 0, errors
    assert (tmp_path / "fit2").exists()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={meeting['MASTER_PORT']}", "script.py"]
    done = subprocess.run(torchrun, cwd=tmp_path, env=base, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    one, first, second = (json.loads((tmp_path / f"found{name}").read_text()) for name in ("10", "20", "21"))
    close([first["bound"], second["bound"]], [one["bound"]] * 2, 1e-10)
    close((np.array(first["gradient"]) + second["gradient"]) / 2, one["gradient"], 1e-8)
    assert first["svi"] == second["svi"] and first["collapsed"] == second["collapsed"]
    assert abs(first["collapsed"] - one["collapsed"]) < 0.1 and abs(first["svi"] - one["svi"]) < 3
    assert "different data" in first["refused"] and "refused" not in one


def test_data_frames_beside_rows_on_disk_keep_their_names(tmp_path):
    (X,), wide = on_disk(tmp_path, x=x), pd.DataFrame({"a": y, "b": y})
    model = mt.MultitaskGP(X, wide, known_noise={"b": 0 * y + 2, "a": 0 * y + 1}, inducing=3)
    assert model.tasks == ["a", "b"] and all(part.known_noise.equal(part.task + 1.0) for part in model.stream.tables())
    assert mt.MultitaskGP(X, y, "b", tasks=["a", "b"], inducing=3).rows == N
    with pytest.raises(ValueError, match="same index"):
        mt.MultitaskGP(X, wide.a, pd.Series(task)[::-1])


def test_a_checkpoint_of_other_inputs_is_refused_and_a_loader_starts_afresh(tmp_path):
    def fit(model, **options):
        return mt.fit(model, batch_size=100, max_steps=5, progress=False, **options)

    options = {"likelihood": "bernoulli", "inducing": mt.fixed(GRID)}
    fit(mt.MultitaskGP(x, y > 1, **options), checkpoint=tmp_path / "fit")
    with pytest.raises(ValueError, match="other data"):
        fit(mt.MultitaskGP(x[::-1], y > 1, **options), checkpoint=tmp_path / "fit")
    model = mt.MultitaskGP(loader(), **OPTIONS)
    assert fit(model).history == fit(model).history


def test_a_default_fit_in_large_minibatches_nears_the_truth():
    X = np.random.default_rng(1).normal(size=(6000, 5))
    labels = 2 * np.sin(X[:, 0]) + X[:, 1] + np.random.default_rng(2).normal(size=6000) > 0
    posterior = mt.fit(mt.MultitaskGP(X, labels, likelihood="bernoulli", inducing=80), max_steps=200, progress=False)
    truth = torch.special.ndtr(torch.tensor(2 * np.sin(X[:, 0]) + X[:, 1]))
    assert (posterior.predict(X).mean - truth).abs().mean() < 0.04
