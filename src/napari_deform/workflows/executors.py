"""Running one function on many items: in this process, in local processes, or on a Dask cluster."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import Thread
from typing import Any

import loky
import psutil

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.threads import count_cores, limit_blas_threads
from napari_deform.workflows.cluster import map_on_cluster

logger = logging.getLogger(__name__)

# Jobs with less work than this stay in the calling process, as a worker takes seconds to import PyTorch.
MIN_POOL_SECONDS = 12
ALWAYS_POOLED_COUNT = 150  # this many items use a pool, however quick each is
WORKER_DIED_MESSAGE = "the process that worked on it died, perhaps for lack of memory"
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # By default loky restarts a worker that has grown by 300 MB, which one large scan can cause.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}

type IndexedItem = tuple[int, Any]
type Outcomes = Iterator[tuple[int, Any]]  # an item's index, and its result or the exception that it raised


@dataclass(frozen=True)
class Workers:
    """Where to run: on the Dask `scheduler` if there is one, or else in `count` local processes."""

    count: int = 1  # 0 for one on each core
    scheduler: str | None = None

    def map_unordered(
        self, function: Callable[[Any], Any], items: Sequence[Any], is_slow: bool = False
    ) -> Outcomes:
        """Yield the outcome of `function` for each of `items`, in order of completion.

        Unless `is_slow`, items are timed in this process first, so that a short job starts no processes.
        """
        if self.scheduler:
            for index, outcome in map_on_cluster(self.scheduler, partial(_try_call, function), items):
                yield (
                    index,
                    DeformError(WORKER_DIED_MESSAGE) if isinstance(outcome, BrokenExecutor) else outcome,
                )
            return
        queue = deque(enumerate(items))
        worker_count = self.count or count_cores()
        item_seconds = MIN_POOL_SECONDS if is_slow or len(items) >= ALWAYS_POOLED_COUNT else 0.0
        while queue and (min(worker_count, len(queue)) == 1 or item_seconds * len(queue) < MIN_POOL_SECONDS):
            index, item = queue.popleft()
            start_time = time.perf_counter()
            yield index, _try_call(function, item)
            if index > 0:  # the first item also loads libraries
                item_seconds = time.perf_counter() - start_time
        yield from _map_in_processes(function, queue, worker_count)

    def map_ordered(
        self,
        function: Callable[[Any], Any],
        items: Sequence[Any],
        progress: Progress = NO_PROGRESS,
        is_slow: bool = False,
    ) -> list[Any]:
        """Return the results of `map_unordered` in the order of `items`, or raise the first exception."""
        results = {}
        for index, outcome in self.map_unordered(function, items, is_slow):
            if isinstance(outcome, Exception):
                raise outcome
            results[index] = outcome
            progress.report(len(results) / len(items))
        return [results[index] for index in range(len(items))]

    def run[T](self, function: Callable[..., T], *arguments: Any, progress: Progress = NO_PROGRESS) -> T:
        """Return `function(*arguments)`, computed on the cluster if there is one, or else here."""
        if not self.scheduler:
            return function(*arguments, progress=progress)
        return self.map_ordered(partial(_call_with_arguments, function), [arguments], progress)[0]


def _call_with_arguments[T](function: Callable[..., T], arguments: Sequence[Any]) -> T:
    return function(*arguments)


def _try_call(function: Callable[[Any], Any], item: Any) -> Any:
    """Return `function(item)`, or the exception that it raises."""
    try:
        with limit_blas_threads():
            return function(item)
    except Exception as error:
        return error


_worker_function: Callable[[Any], Any]  # it holds the model, so each worker receives it only once


def _initialize_worker(function: Callable[[Any], Any], parent_pid: int) -> None:
    global _worker_function
    _worker_function = function
    Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """End this worker when its parent ends, as a parent that is killed cannot stop its pool."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent_pid).wait()
    os._exit(1)


def _try_call_in_worker(item: Any) -> Any:
    return _try_call(_worker_function, item)


def _map_in_processes(
    function: Callable[[Any], Any], queue: deque[IndexedItem], worker_count: int
) -> Outcomes:
    """Yield every item's outcome. A worker that dies breaks its pool, so those items are retried singly."""
    while queue:
        interrupted_items = yield from _run_pool(function, queue, min(worker_count, len(queue)))
        for index, item in interrupted_items:
            logger.info("A worker process died; retrying item %d alone", index)
            if (yield from _run_pool(function, deque([(index, item)]), 1)):
                yield index, DeformError(WORKER_DIED_MESSAGE)


def _run_pool(
    function: Callable[[Any], Any], queue: deque[IndexedItem], worker_count: int
) -> Generator[tuple[int, Any], None, list[IndexedItem]]:
    """Yield outcomes until `queue` is empty. If the pool breaks, return the items that were in flight."""
    logger.info("Starting %d worker processes for %d items", worker_count, len(queue))
    pool = loky.ProcessPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(function, os.getpid()), env=WORKER_ENVIRONMENT
    )
    in_flight: dict[Future[Any], IndexedItem] = {}
    try:
        while queue or in_flight:
            while queue and len(in_flight) < 2 * worker_count:
                _, item = queue[0]
                future = pool.submit(_try_call_in_worker, item)
                in_flight[future] = queue.popleft()
            for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                outcome = future.result()
                index, _ = in_flight.pop(future)
                yield index, outcome
    except BrokenExecutor:
        return list(in_flight.values())
    finally:
        pool.shutdown(kill_workers=True)
    return []
