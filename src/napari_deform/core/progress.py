"""Progress reporting, previews and cancellation for long computations."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from threading import Condition, Event, Thread, current_thread
from typing import Any

from napari_deform.core.threads import count_threads, limit_blas_threads

POLL_SECONDS = 0.05
THREAD_NAME_PREFIX = "napari-deform map"


class CancelledError(Exception):
    """Raised inside a computation whose `Progress` was cancelled."""


@dataclass(frozen=True)
class Progress:
    """The last parameter of every long computation.

    Parameters
    ----------
    on_report : callable, optional
        Called on the computation's thread with the fraction complete, and a preview or None.
    cancel_event : Event
        Once it is set, the next `report` raises `CancelledError`.
    """

    on_report: Callable[[float, Any], object] | None = None
    cancel_event: Event = field(default_factory=Event)

    def report(self, fraction: float, preview: Any = None) -> None:
        """Report `fraction` (0 to 1) and an optional intermediate `preview`, or raise `CancelledError`."""
        if self.cancel_event.is_set():
            raise CancelledError
        if self.on_report is not None:
            self.on_report(fraction, preview)

    def subrange(
        self, start: float, stop: float, convert_preview: Callable[[Any], Any] | None = None
    ) -> Progress:
        """Return the progress of a subtask that covers the fractions from `start` to `stop`.

        `convert_preview` maps the subtask's previews to this task's, or to None to drop them.
        """
        if self.on_report is None:
            return self

        def forward_report(fraction: float, preview: Any) -> None:
            if preview is not None and convert_preview is not None:
                preview = convert_preview(preview)
            self.report(start + fraction * (stop - start), preview)

        return replace(self, on_report=forward_report)


NO_PROGRESS = Progress()


def map_in_threads[T](
    function: Callable[[Any], T], items: Sequence[Any], progress: Progress = NO_PROGRESS
) -> list[T]:
    """Return `function` of each of `items`, in order, using one thread for each core.

    A call from one of those threads stays in it, as the cores are in use.
    """
    is_serial = len(items) == 1 or current_thread().name.startswith(THREAD_NAME_PREFIX)
    pool = ThreadPoolExecutor(count_threads(), THREAD_NAME_PREFIX)
    results = []
    try:
        for result in map(function, items) if is_serial else pool.map(limit_blas_threads()(function), items):
            results.append(result)
            progress.report(len(results) / len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


class SharedTask[T]:
    """A computation that runs once for all callers, in any threads.

    It pauses while no caller waits for it, so a cancelled caller loses no work and leaves the cores free.
    """

    def __init__(self, function: Callable[[Progress], T]) -> None:
        self._runner = _PausableRunner(function)
        # The thread references only the runner, so a paused task can still be collected.
        weakref.finalize(self, self._runner.cancel).atexit = False

    def get_result(self, progress: Progress = NO_PROGRESS) -> T:
        """Return the result, starting or resuming the computation and waiting for it if necessary."""
        runner = self._runner
        runner.add_waiters(1)
        try:
            while not wait([runner.future], POLL_SECONDS).done:
                progress.report(runner.fraction)
        finally:
            runner.add_waiters(-1)
        return runner.future.result()


class _PausableRunner[T]:
    def __init__(self, function: Callable[[Progress], T]) -> None:
        self.future: Future[T] = Future()
        self.fraction = 0.0
        self._waiter_count = 0
        self._condition = Condition()
        self._progress = Progress(self._pause_if_unused)
        self._thread = Thread(target=self._run, args=(function,), daemon=True)

    def add_waiters(self, count: int) -> None:
        with self._condition:
            self._waiter_count += count
            self._condition.notify()
            if self._thread.ident is None:
                self._thread.start()

    def cancel(self) -> None:
        with self._condition:
            self._progress.cancel_event.set()
            self._condition.notify()

    def _run(self, function: Callable[[Progress], T]) -> None:
        try:
            self.future.set_result(function(self._progress))
        except Exception as error:
            self.future.set_exception(error)

    def _pause_if_unused(self, fraction: float, preview: Any) -> None:
        self.fraction = fraction
        with self._condition:
            self._condition.wait_for(lambda: self._waiter_count or self._progress.cancel_event.is_set())
