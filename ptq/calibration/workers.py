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
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

from ptq.calibration.measures import Measure, import_kind
from ptq.calibration.observer import Watch, observe
from ptq.calibration.store import Key
from ptq.errors import Error, extra
from ptq.isolation import isolated
from ptq.progress import announce
from ptq.runtime.activations import ActivationCache, Call
from ptq.threads import CORES

Measures = list[tuple[Key, Measure]]
Result = TypeVar("Result")

STAGE = "Calibrating"
SHARD_SAMPLES = 32
"""The most that one task of a cluster gets. It bounds memory, and the work that is redone."""
CONNECT_SECONDS = 10
_MODEL_COPIES_BYTES = 256 << 20
_JOB_BYTES = 512 << 20
"""Model size times samples: the least work that is worth starting a process for."""


@dataclass(frozen=True)
class Workers:
    """Where calibration runs: in processes of this machine, or on a Dask cluster."""

    jobs: int | None = None
    """By default, as many as pay off without changing the result."""
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise Error(f"jobs must be 1 or more, not {self.jobs}")

    def map(self, segments: Path, watch: Watch, cache: ActivationCache) -> Iterator[Measures]:
        """The measures of each shard, in order. The tensors that it stores go in the cache."""
        if self.scheduler:
            return _on_cluster(self.scheduler, segments, watch, cache)
        jobs = self.jobs or _useful_jobs(segments, watch.keys, len(cache))
        return _on_this_machine(min(jobs, len(cache)), segments, watch, cache)


def _useful_jobs(segments: Path, keys: Sequence[Key], samples: int) -> int:
    """How many processes pay off. They use cores better than threads, but each holds the model."""
    nbytes = segments.stat().st_size
    if not all(import_kind(key.kind).IS_EXACT for key in keys):
        return 1
    return max(1, min(CORES, _MODEL_COPIES_BYTES // nbytes, nbytes * samples // _JOB_BYTES))


def _measure_shard(
    segments: Path | bytes,
    watch: Watch,
    calls: Iterable[Call],
    threads: int,
    after_call: Callable[[Call], None],
) -> Measures:
    measures = []
    with closing(isolated(observe, segments, watch, calls, threads)) as items:
        for item in items:
            if isinstance(item, Call):
                after_call(item)
            else:
                measures.append(item)
    return measures


def _on_this_machine(
    jobs: int, segments: Path, watch: Watch, cache: ActivationCache
) -> Iterator[Measures]:
    done, lock, given_up = count(1), threading.Lock(), threading.Event()

    def after_call(call: Call) -> None:
        if given_up.is_set():
            raise Error("calibration was stopped")
        cache.put(call)
        if call.is_first:
            with lock:
                announce(STAGE, next(done), len(cache))

    def measure(shard: ActivationCache) -> Measures:
        return _measure_shard(segments, watch, shard, max(1, CORES // jobs), after_call)

    # Each thread only waits for a child process.
    with ThreadPoolExecutor(jobs) as executor:
        shards = [executor.submit(copy_context().run, measure, cache[i::jobs]) for i in range(jobs)]
        try:
            yield from (shard.result() for shard in shards)
        finally:
            given_up.set()


def _cluster_task(segments: bytes, watch: Watch, calls: list[Call]) -> tuple[Measures, list[Call]]:
    """A worker sees none of our files, so activations travel with the task and its result."""
    done: list[Call] = []
    return _measure_shard(segments, watch, calls, 1, done.append), done


def _on_cluster(
    address: str, segments: Path, watch: Watch, cache: ActivationCache
) -> Iterator[Measures]:
    with _cluster(address, segments) as (executor, content, threads):
        size = min(SHARD_SAMPLES, -(-len(cache) // (2 * threads)))
        starts = range(0, len(cache), size)
        tasks = ((content, watch, list(cache[i : i + size])) for i in starts)
        results = _in_order(executor, _cluster_task, tasks, 2 * threads)
        for start, (measures, calls) in zip(starts, results, strict=True):
            for call in calls:
                cache.put(call)
            announce(STAGE, min(start + size, len(cache)), len(cache))
            yield measures


@contextmanager
def _cluster(address: str, segments: Path) -> Iterator[tuple[Executor, object, int]]:
    """An executor, a handle to the model on the cluster, and the number of worker threads."""
    dask = extra("distributed", "dask")
    try:
        client = dask.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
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
        content = client.submit(bytes, segments.read_bytes())
        try:
            yield client.get_executor(pure=False), content, sum(client.nthreads().values()) or 1
        except (dask.KilledWorker, CancelledError) as error:
            raise Error(f"the cluster gave up on the calibration: {error}") from None


def _in_order(
    executor: Executor, work: Callable[..., Result], tasks: Iterable[tuple[Any, ...]], ahead: int
) -> Iterator[Result]:
    """Like `executor.map`, but it holds only `ahead` tasks and results at a time."""
    submitted = (executor.submit(work, *task) for task in tasks)
    running: deque[Future[Result]] = deque(islice(submitted, ahead))
    while running:
        yield running.popleft().result()
        running.extend(islice(submitted, 1))
