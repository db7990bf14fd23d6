"""Thread counts, and the BLAS thread limit.

BLAS is limited to one thread while any job runs. The matrices are small, so more threads would only add
synchronisation overhead, and would change the rounding.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import ThreadpoolController

# Most BLAS builds have one limit for the whole process. The first job sets it and the last job restores it,
# both on one dedicated thread, because threadpoolctl lets only the thread that set a limit change it.
_limit_executor = ThreadPoolExecutor(1)
_process_limit = ExitStack()
_job_count_lock = Lock()
_job_count = 0


def count_cores() -> int:
    """Return the number of cores that this process may use. A cluster scheduler may restrict it."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def count_threads() -> int:
    """Return `OMP_NUM_THREADS`, which Dask and the process pool set in workers, or else the core count."""
    requested_count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return int(requested_count or count_cores())


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside the context. Contexts may nest, and may overlap across threads."""
    global _job_count
    with _job_count_lock:
        if not _job_count:
            _limit_executor.submit(_set_process_limit).result()
        _job_count += 1
    try:
        # Some BLAS builds have a separate limit for each thread.
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        with _job_count_lock:
            _job_count -= 1
            if not _job_count:
                _limit_executor.submit(_process_limit.close).result()


def _set_process_limit() -> None:
    _process_limit.enter_context(_get_blas_controller().limit(limits=1))


@cache
def _get_blas_controller() -> ThreadpoolController:
    # SciPy bundles its own BLAS, and threadpoolctl detects only loaded libraries.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")
