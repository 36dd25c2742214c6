"""Spreads calibration over processes or a Dask cluster: a map over shards of the samples."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from ptq.calibration.measures import MEASURES, Measure
from ptq.calibration.observer import observe
from ptq.calibration.store import Key
from ptq.data import Sample, Samples
from ptq.errors import Error
from ptq.isolation import isolated
from ptq.progress import announce
from ptq.threads import CORES

Measures = list[tuple[Key, Measure]]

STAGE = "Calibrating"
SHARD_SAMPLES = 32
"""The most that one task of a cluster gets. It bounds memory, and the work that is redone."""
CONNECT_SECONDS = 10
_MODEL_COPIES_BYTES = 256 << 20
_JOB_BYTES = 512 << 20
"""Model size times samples: the least work that is worth starting a process for."""


@dataclass(frozen=True)
class Workers:
    jobs: int | None = None
    """By default, as many as pay off without changing the result."""
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise Error(f"jobs must be 1 or more, not {self.jobs}")

    def map(self, probe: Path, keys: Sequence[Key], samples: Samples) -> Iterator[Measures]:
        """The measures of each shard, in order."""
        if self.scheduler:
            return _on_cluster(self.scheduler, probe, keys, samples)
        jobs = self.jobs or _useful_jobs(probe, keys, samples)
        return _on_this_machine(min(jobs, len(samples)), probe, keys, samples)


def _useful_jobs(probe: Path, keys: Sequence[Key], samples: Samples) -> int:
    """Processes use cores better than the runtime's threads do, but each holds the model."""
    nbytes = probe.stat().st_size
    if not all(MEASURES[key.kind].IS_EXACT for key in keys):
        return 1
    return max(1, min(CORES, _MODEL_COPIES_BYTES // nbytes, nbytes * len(samples) // _JOB_BYTES))


def measure_shard(
    probe: Path | bytes,
    keys: Sequence[Key],
    samples: Iterable[Sample],
    threads: int = 1,
    after_sample: Callable[[], None] = lambda: None,
) -> Measures:
    measures = []
    with closing(isolated(observe, probe, keys, samples, threads)) as items:
        for item in items:
            if item is None:
                after_sample()
            else:
                measures.append(item)
    return measures


def _on_this_machine(
    jobs: int, probe: Path, keys: Sequence[Key], samples: Samples
) -> Iterator[Measures]:
    done, lock, given_up = count(1), threading.Lock(), threading.Event()

    def after_sample() -> None:
        if given_up.is_set():
            raise Error("calibration was stopped")
        with lock:
            announce(STAGE, next(done), len(samples))

    def measure(shard: Samples) -> Measures:
        return measure_shard(probe, keys, shard, max(1, CORES // jobs), after_sample)

    # Each thread only waits for a child process.
    with ThreadPoolExecutor(jobs) as executor:
        shards = (partial(copy_context().run, measure, samples[job::jobs]) for job in range(jobs))
        try:
            yield from _in_order(executor, [(shard,) for shard in shards], jobs)
        finally:
            given_up.set()


def _on_cluster(
    address: str, probe: Path, keys: Sequence[Key], samples: Samples
) -> Iterator[Measures]:
    with _cluster(address, probe) as (executor, content, threads):
        size = min(SHARD_SAMPLES, -(-len(samples) // (2 * threads)))
        starts = range(0, len(samples), size)
        tasks = ((measure_shard, content, keys, list(samples[i : i + size])) for i in starts)
        for start, measures in zip(starts, _in_order(executor, tasks, 2 * threads), strict=True):
            announce(STAGE, min(start + size, len(samples)), len(samples))
            yield measures


@contextmanager
def _cluster(address: str, probe: Path) -> Iterator[tuple[Executor, object, int]]:
    """An executor, a handle to the model on the cluster, and the number of worker threads."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise Error("a scheduler needs Dask; install ptq with its `dask` extra") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(
            f"no Dask scheduler answers at {address} ({error}); start one with `dask scheduler`"
        ) from None
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            raise Error(f"the cluster has no workers; run `dask worker {address}`") from None
        # Unlike scattered data, the result of a task survives the loss of its worker.
        content = client.submit(bytes, probe.read_bytes())
        try:
            yield client.get_executor(pure=False), content, sum(client.nthreads().values()) or 1
        except (KilledWorker, CancelledError) as error:
            raise Error(f"the cluster gave up on the calibration: {error}") from None


def _in_order(
    executor: Executor, tasks: Iterable[tuple[Any, ...]], ahead: int
) -> Iterator[Measures]:
    """Like `executor.map`, but it holds only `ahead` tasks and results at a time."""
    submitted = (executor.submit(*task) for task in tasks)
    running: deque[Future[Measures]] = deque(islice(submitted, ahead))
    while running:
        yield running.popleft().result()
        running.extend(islice(submitted, 1))
