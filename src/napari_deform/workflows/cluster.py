"""Running one function on many items on a Dask cluster."""

import logging
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from functools import partial
from importlib.metadata import version
from typing import Any

from napari_deform.core.errors import DeformError, prefix_errors

logger = logging.getLogger(__name__)

PACKAGE_NAME = "napari-deform"
CONNECT_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 30  # for the first worker of a cluster that has none


def map_on_cluster(
    address: str, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterator[tuple[int, Any]]:
    """Yield the index and the result of `function` for each of `items`, from the scheduler at `address`.

    Results are in order of completion. An item that kills its workers gives a `BrokenExecutor`.
    """
    try:
        from distributed import Client, KilledWorker, as_completed
    except ModuleNotFoundError as error:
        raise DeformError("--scheduler needs Dask; install napari-deform with its extra `cluster`") from error
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeformError(f"{address}: no Dask scheduler answers there") from error
    logger.info("Sending %d items to the Dask scheduler at %s", len(items), address)
    with client, prefix_errors(address):
        # The scheduler unpickles tasks, so they hold our objects only as bytes, and it needs no package.
        # A task, unlike scattered data, is recomputed if the worker that holds it dies.
        function_bytes = pickle.dumps(partial(_call_with_pickled_item, function))
        function_future = client.submit(pickle.loads, function_bytes, pure=False)
        _check_workers(client)
        indices = {
            client.submit(operator.call, function_future, pickle.dumps(item), pure=False): index
            for index, item in enumerate(items)
        }
        for future in as_completed(indices, loop=client.loop):
            try:
                yield indices[future], future.result()
            except KilledWorker:
                yield indices[future], BrokenExecutor()
            except ImportError as error:  # a worker that joined after the check
                raise DeformError(f"a worker lacks {error.name}; install {PACKAGE_NAME} there") from error
            except (CancelledError, OSError) as error:
                raise DeformError("the Dask scheduler was lost; run again to resume") from error


def _call_with_pickled_item(function: Callable[[Any], Any], item_bytes: bytes) -> Any:
    return function(pickle.loads(item_bytes))


def _check_workers(client: Any) -> None:
    """Raise `DeformError` if no worker joins in time, or one lacks this version of the package."""
    if not client.nthreads():
        logger.warning(
            "The Dask scheduler has no workers; waiting up to %g s for one", WORKER_TIMEOUT_SECONDS
        )
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise DeformError("the Dask scheduler has no workers; start some with `dask worker`") from error
    expected_version = version(PACKAGE_NAME)
    for worker_address, worker_version in client.run(version, PACKAGE_NAME, on_error="return").items():
        # Any other exception means that the worker has died, and the scheduler then avoids it.
        if isinstance(worker_version, str | ImportError) and worker_version != expected_version:
            raise DeformError(f"the worker {worker_address} needs {PACKAGE_NAME} {expected_version}")
