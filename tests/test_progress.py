import gc
from concurrent.futures import ThreadPoolExecutor
from threading import Event, current_thread

import pytest
from threadpoolctl import threadpool_info

from napari_deform.core.progress import CancelledError, Progress, SharedTask, map_in_threads
from napari_deform.core.threads import limit_blas_threads

TIMEOUT_SECONDS = 60  # reached only if a test has already failed


def make_cancelled_progress():
    """Return a `Progress` whose next report raises `CancelledError`."""
    progress = Progress()
    progress.cancel_event.set()
    return progress


def test_nested_subranges_scale_fractions_and_convert_previews():
    reports = []
    progress = Progress(lambda fraction, preview: reports.append((fraction, preview)))
    subtask = progress.subrange(0.5, 1, str.upper).subrange(0, 0.5)
    subtask.report(0.5, "preview")
    subtask.report(1)
    assert reports == [(0.625, "PREVIEW"), (0.75, None)]


@pytest.mark.parametrize("on_report", [None, print])
def test_cancel_propagates_to_existing_subrange(on_report):
    progress = Progress(on_report)
    subtask = progress.subrange(0, 0.5)
    progress.cancel_event.set()
    with pytest.raises(CancelledError):
        subtask.report(0)


def test_map_in_threads_preserves_order_and_can_be_cancelled():
    assert map_in_threads(abs, [-3, 2, -1]) == [3, 2, 1]
    with pytest.raises(CancelledError):
        map_in_threads(abs, [-3, 2, -1], make_cancelled_progress())


def test_shared_task_runs_once_across_cancelled_and_concurrent_callers():
    completed = []
    first_caller_cancelled = Event()

    def compute_sum(progress):
        for index in range(500):
            completed.append(index)
            assert first_caller_cancelled.wait(TIMEOUT_SECONDS)
            progress.report(index / 500)
        return sum(completed)

    task = SharedTask(compute_sum)
    with pytest.raises(CancelledError):
        task.get_result(make_cancelled_progress())
    first_caller_cancelled.set()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(task.get_result) for _ in range(3)]
    assert [future.result() for future in futures] == [sum(range(500))] * 3
    assert completed == list(range(500))


def test_paused_shared_task_stops_when_garbage_collected():
    stopped = Event()

    def report_forever(progress):
        try:
            while True:
                progress.report(0)
        finally:
            stopped.set()

    task = SharedTask(report_forever)
    with pytest.raises(CancelledError):
        task.get_result(make_cancelled_progress())
    del task
    gc.collect()
    assert stopped.wait(TIMEOUT_SECONDS)


def test_shared_task_raises_its_error_for_every_caller():
    task = SharedTask(lambda progress: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            task.get_result()


def test_overlapping_jobs_keep_one_blas_thread_and_restore_limit():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first_started = Event()
    second_started = Event()
    first_finished = Event()

    @limit_blas_threads()
    def run_first():
        first_started.set()
        assert second_started.wait(TIMEOUT_SECONDS)

    @limit_blas_threads()
    def run_second():
        second_started.set()
        assert first_finished.wait(TIMEOUT_SECONDS)
        return get_thread_counts()

    with limit_blas_threads():  # loads every BLAS library
        assert get_thread_counts() == {1}
    initial_counts = get_thread_counts()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run_first)
        assert first_started.wait(TIMEOUT_SECONDS)
        second = pool.submit(run_second)
        first.result()
        first_finished.set()
        assert second.result() == {1}
    assert get_thread_counts() == initial_counts


def test_nested_map_stays_in_the_calling_thread():
    def list_threads(_):
        return {current_thread(), *map_in_threads(lambda _: current_thread(), range(4))}

    assert [len(threads) for threads in map_in_threads(list_threads, range(3))] == [1, 1, 1]
