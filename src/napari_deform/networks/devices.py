"""Where the networks run, and in what precision."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array
from napari_deform.networks.schedule import DEVICE_VARIABLE, check_device_name

logger = logging.getLogger(__name__)

PREFETCH_STEPS = 16

_OPENMP = ThreadpoolController().select(user_api="openmp")


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit each operation that the calling thread runs to `count` threads.

    PyTorch's own setting would apply to every other user of it too, and empties its caches.
    """
    torch.get_num_threads()  # it sets up a new thread on first use, which would undo the limit
    with _OPENMP.limit(limits=count):
        yield


def select_device(name: str | None) -> torch.device:
    """Return the device with this `name`, or with None that of `DEVICE_VARIABLE`, or else the fastest."""
    name = name or os.environ.get(DEVICE_VARIABLE) or None
    check_device_name(name)
    device_counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    device = torch.device(name or next(kind for kind, count in device_counts.items() if count))
    if (device.index or 0) >= device_counts[device.type]:
        available = " or ".join(kind for kind, count in device_counts.items() if count)
        raise DeformError(f"PyTorch finds no device {name} on this computer; choose {available}")
    try:
        # PyTorch also lists a GPU that its build or the driver does not support.
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if name:
            raise DeformError(f"PyTorch cannot use the device {name} ({cause}); choose cpu") from error
        logger.warning("PyTorch cannot use the device %s (%s); using the CPU", device, cause)
        device = torch.device("cpu")
    logger.debug("Using the device %s", device)
    return device


def select_precision(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` multiplies it natively, or else float32, as emulation is far slower."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a context that computes in the `select_precision` of `device`."""
    return torch.autocast(device.type, torch.bfloat16, select_precision(device) == torch.bfloat16)


def arrange_batches(
    micro_batches: Sequence[Iterator[Sequence[Array]]], device: torch.device
) -> list[Iterator[Sequence[torch.Tensor]]]:
    """Return the iterators of tensors on `device`, of which each training step takes one item each.

    A CPU runs the `micro_batches` in parallel threads. A GPU is faster on one batch that joins them.
    """
    if device.type != "cpu":
        return [iter_joined_batches(micro_batches, device)]
    return [(list(map(torch.from_numpy, arrays)) for arrays in batches) for batches in micro_batches]


def iter_joined_batches(
    micro_batches: Sequence[Iterator[Sequence[Array]]], device: torch.device
) -> Iterator[Sequence[torch.Tensor]]:
    """Yield the concatenation of one item of each of the endless `micro_batches`, on `device`.

    The next `PREFETCH_STEPS` batches are kept on the device, while threads sample those after them.
    """

    def sample_block(batches: Iterator[Sequence[Array]]) -> list[Array]:
        return [np.stack(arrays) for arrays in zip(*islice(batches, PREFETCH_STEPS), strict=True)]

    with ThreadPoolExecutor(len(micro_batches)) as executor:
        next_blocks = executor.map(sample_block, micro_batches)
        while True:
            blocks = list(next_blocks)
            next_blocks = executor.map(sample_block, micro_batches)
            tensors = [
                torch.cat([torch.from_numpy(array).to(device) for array in arrays], 1)
                for arrays in zip(*blocks, strict=True)
            ]
            for step in range(PREFETCH_STEPS):
                yield [tensor[step] for tensor in tensors]
