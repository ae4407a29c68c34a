"""Running chains side by side, each in a process of its own."""

import multiprocessing
import os
import signal
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import loky
import torch

Job = Callable[[Callable[[Any], None]], None]
"""Does some work, and hands each result to its argument."""


def run_jobs(jobs: Sequence[Job], receive: Callable[[int, Any], None], cores: int | None, heavy: bool) -> None:
    """Calls `receive` with each job's index and each of its results. Jobs are `heavy` if they gain from threads."""
    cores = cores or loky.cpu_count()
    count = min(len(jobs), cores)
    threads, numbered = cores // count if heavy else 1, list(enumerate(jobs))
    shares: list[Any] = [numbered[i::count] for i in range(count)]
    # A fork starts at once and needs no pickling, but it cannot start threads, nor use autograd beside an accelerator.
    forks = count > 1 and threads == 1 and hasattr(os, "fork") and not torch.accelerator.is_available()
    try:
        shares = shares if forks or count == 1 else [cloudpickle.dumps(share) for share in shares]
    except Exception as error:
        warnings.warn(f"The chains run in turn, since the model cannot be pickled: {error}", stacklevel=3)
        count = 1
    if count > 1:
        context = multiprocessing.get_context("fork") if forks else loky.backend.get_context("loky")
        return _supervise(context, shares, threads, receive)
    for index, job in numbered:
        job(partial(receive, index))


def _work(share: Any, threads: int, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to hear
    torch.set_num_threads(threads)
    try:
        for index, job in cloudpickle.loads(share) if isinstance(share, bytes) else share:
            job(lambda result, index=index: pipe.send((index, result)))
    except Exception:
        pipe.send((None, traceback.format_exc()))
    else:
        pipe.send((None, None))


def _supervise(context: Any, shares: list[Any], threads: int, receive: Callable[[int, Any], None]) -> None:
    workers: dict[Any, Any] = {}
    try:
        for share in shares:
            ours, theirs = context.Pipe(duplex=False)
            with theirs, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded")  # the child uses none of the parent's threads
                (worker := context.Process(target=_work, args=(share, threads, theirs), daemon=True)).start()
            workers[ours] = worker
        busy = list(workers)
        while busy:
            ready: list[Any] = wait(busy)
            for pipe in ready:
                try:
                    index, result = pipe.recv()
                except EOFError:
                    index, result = None, "Its process was killed, perhaps for lack of memory. Try cores=1."
                if index is not None:
                    receive(index, result)
                elif result is None:
                    busy.remove(pipe)
                else:
                    raise RuntimeError(f"A chain failed. {result}")
    finally:
        for pipe, worker in workers.items():
            worker.terminate()
            worker.join()
            pipe.close()
