"""Training the U-Net."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.geometry.scan import Array
from napari_deform.networks.devices import (
    arrange_batches,
    enable_mixed_precision,
    limit_threads,
    select_device,
)
from napari_deform.networks.optimizer import (
    ADAM_LEARNING_RATE,
    MICRO_BATCH_COUNT,
    MUON_LEARNING_RATE,
    optimize_weights,
)
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.architecture import UNet, compute_loss
from napari_deform.networks.unet.component_statistics import PostprocessingConfig
from napari_deform.networks.unet.patch_sampling import PatchSource, iter_batches
from napari_deform.networks.unet.plan import NetworkPlan
from napari_deform.networks.unet.stacks import LabelledStack

MAX_BATCH_NORM_BATCHES = 40
MIN_MUON_LEARNING_RATE = 0.012
MAX_FULL_RATE_STEPS = 70
# `scripts/pretrain.py` trains these on synthetic shapes. A saved model does not depend on this file.
PRETRAINED_WEIGHTS_PATH = Path(__file__).with_name("starting_weights.npz")


def train_weights(
    stacks: Sequence[LabelledStack],
    plan: NetworkPlan,
    postprocessing: PostprocessingConfig,
    schedule: Schedule,
    initial_weights: Mapping[str, Array] | None = None,
    lr_scale: float = 1,
    progress: Progress = NO_PROGRESS,
) -> dict[str, Array]:
    """Return the state dict of the U-Net of `plan`, trained on `stacks` for `schedule`.

    `postprocessing` gives the nesting of the classes, and `lr_scale` multiplies the learning rates. If
    `initial_weights` is given, training resumes from it with frozen batch-norm statistics, as a few cases
    would bias them.
    """
    rng = np.random.default_rng(schedule.seed)
    device = select_device(schedule.device)
    network = UNet(plan)
    muon_learning_rate = MUON_LEARNING_RATE
    if initial_weights:
        network.eval().load_state_dict({name: torch.tensor(array) for name, array in initial_weights.items()})
    else:
        _initialize_weights(network, rng)
        if schedule.use_pretrained:
            muon_learning_rate = _select_pretrained_learning_rate(schedule.steps)
            _load_pretrained_weights(network)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    parent_classes = [statistics.parent_class for statistics in postprocessing.structures]

    def compute_batch_loss(model: UNet, batches: Iterator[Sequence[torch.Tensor]]) -> torch.Tensor:
        images, targets, is_annotated = next(batches)
        with enable_mixed_precision(device):
            logits = model(images)
        return compute_loss(logits, targets, is_annotated, parent_classes)

    sources = [
        PatchSource(labelled, plan, postprocessing, rng) for labelled in stacks if labelled.is_annotated.any()
    ]
    micro_batches = [iter_batches(sources, plan, schedule, child) for child in rng.spawn(MICRO_BATCH_COUNT)]
    # A replica shares the weights but has its own batch-norm statistics, so the threads do not race.
    loss_functions = [
        partial(compute_batch_loss, _make_replica(network) if index else network, batches)
        for index, batches in enumerate(arrange_batches(micro_batches, device))
    ]
    muon_weights = network.get_hidden_weights()
    adam_weights = [*(weight for weight in network.parameters() if weight.ndim == 1), network.head.weight]
    learning_rates = (lr_scale * muon_learning_rate, lr_scale * ADAM_LEARNING_RATE)
    optimize_weights(muon_weights, adam_weights, loss_functions, schedule.steps, *learning_rates, progress)
    if not initial_weights:
        batch_count = min(MAX_BATCH_NORM_BATCHES, 5 + schedule.steps // 10)
        with torch.no_grad(), limit_threads(1):
            _recompute_batch_norm_statistics(network, loss_functions[0], batch_count)
    return {name: value.cpu().contiguous().numpy() for name, value in network.state_dict().items()}


def _make_replica(network: UNet) -> UNet:
    return deepcopy(network, {id(weight): weight for weight in network.parameters()})


def _select_pretrained_learning_rate(step_count: int) -> float:
    """Return Muon's rate for `step_count` steps. Over many, the full rate erases the pretrained weights."""
    factor = min(1, (MAX_FULL_RATE_STEPS / step_count) ** 0.5)
    return max(MIN_MUON_LEARNING_RATE, factor * MUON_LEARNING_RATE)


def _initialize_weights(network: UNet, rng: np.random.Generator) -> None:
    """Draw the initial weights from `rng`, as PyTorch's generator is shared between threads."""
    with torch.no_grad():
        for weight in [*network.get_hidden_weights(), network.head.weight]:
            weight.copy_(torch.from_numpy(rng.normal(0, 0.6 / np.sqrt(weight[0].numel()), weight.shape)))
        network.get_parameter("head.bias").zero_()[:4] = 2  # most pixels are background


def _load_pretrained_weights(network: UNet) -> None:
    """Overwrite the randomly initialised weights of `network` with the pretrained ones."""
    with torch.no_grad(), np.load(PRETRAINED_WEIGHTS_PATH) as pretrained_weights:
        for name, weight in network.named_parameters():
            if name not in pretrained_weights:
                continue
            values = torch.from_numpy(pretrained_weights[name]).float()
            if weight.ndim > 1:  # pretraining increased the norm, which would slow further learning
                values = values * weight.norm() / values.norm()
            if weight.shape != values.shape:  # the first layer had one input, which is broadcast to all
                values = values / weight.shape[1] ** 0.5 + weight / 2
            weight.copy_(values)


def _recompute_batch_norm_statistics(
    network: UNet, run_batch: Callable[[], object], batch_count: int
) -> None:
    """Replace the running statistics, which small batches make noisy, by a mean over many batches."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None
    for _ in range(batch_count):
        run_batch()
