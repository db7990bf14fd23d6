"""Running a trained U-Net, on the CPU or a GPU."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from threading import Lock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from napari_deform.geometry.scan import Array
from napari_deform.networks.devices import limit_threads, select_device
from napari_deform.networks.unet.architecture import FLOW_SCALE, UNet
from napari_deform.networks.unet.plan import NetworkPlan

logger = logging.getLogger(__name__)

MAX_CPU_BATCH_PIXELS = 2**16  # so that a forward pass stays in the cache
MAX_GPU_BATCH_PIXELS = 2**19

_gpu_lock = Lock()  # Apple's GPU allows only one thread


class InferenceUNet:
    """The U-Net of `plan` with `weights`, on the device `device_name`. Batch norms are fused for speed."""

    def __init__(self, plan: NetworkPlan, weights: Mapping[str, Array], device_name: str | None) -> None:
        self._plan = plan
        self._device_name = device_name
        network = UNet(plan)
        network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, assign=True)
        for block in list(network.eval().modules()):
            if isinstance(block, nn.Sequential) and isinstance(block[1], nn.BatchNorm2d):
                block[0] = fuse_conv_bn_eval(block[0], block[1])  # type: ignore[type-var]
                del block[1]
        self._network = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._gpu_network: UNet | None = None

    @cached_property
    def _device(self) -> torch.device:
        """Selected on first use, so that reading a model does not start a GPU."""
        return select_device(self._device_name)

    @property
    def max_batch_pixels(self) -> int:
        return MAX_CPU_BATCH_PIXELS if self._device.type == "cpu" else MAX_GPU_BATCH_PIXELS

    def predict_probabilities(self, images: Array, scale: float) -> Array:
        """Return probabilities (images, outputs, rows, columns) of `images` (images, rows, columns, inputs).

        The classes get a softmax, a border output a sigmoid, and flows neither. The maps are enlarged by
        `scale` about their centre, and are 0 beyond the images.
        """
        class_count = self._plan.structure_count + 1
        with torch.inference_mode(), limit_threads(1):
            logits = self._compute_logits(torch.from_numpy(images))
            valid_mask = torch.ones(())
            if scale != 1:
                transform = (torch.eye(2, 3) / scale).expand(len(logits), 2, 3)
                grid = functional.affine_grid(transform, list(logits.shape), align_corners=False)
                logits = functional.grid_sample(logits, grid, padding_mode="border", align_corners=False)
                valid_mask = (grid.abs().amax(-1) <= 1)[:, None]
            class_probabilities = logits[:, :class_count].softmax(1)
            extra_outputs = logits[:, class_count:]
            extra_outputs = extra_outputs / FLOW_SCALE if self._plan.flow_classes else extra_outputs.sigmoid()
            return (valid_mask * torch.cat([class_probabilities, extra_outputs], 1)).numpy()

    def _compute_logits(self, images: Tensor) -> Tensor:
        if self._device.type != "cpu":
            try:
                with _gpu_lock:
                    self._gpu_network = self._gpu_network or deepcopy(self._network).to(self._device)
                    return self._gpu_network(images.to(self._device)).cpu()
            except RuntimeError as error:  # the other worker processes may have filled its memory
                logger.warning("The U-Net failed on the GPU (%s); using the CPU", error)
                self._device = torch.device("cpu")
        return self._network(images)
