"""The layers and training of the boundary network, which predicts the boundary's offset on each profile.

A profile is divided into cells of a few samples. Each layer reads a cell, two other cells on the same
profile, and the mean of that cell over neighbouring profiles. So one network handles curves of any length,
or surfaces. Structures share all weights except the structure embeddings.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.geometry.scan import Array
from napari_deform.networks.boundary.profiles import CELL_COUNT, CELL_SIZE
from napari_deform.networks.boundary.sampling import ProfileBatch
from napari_deform.networks.devices import enable_mixed_precision, limit_threads, select_device
from napari_deform.networks.optimizer import optimize_weights
from napari_deform.networks.schedule import Schedule

HIDDEN_WIDTH = 32
TAP_COUNT = 4  # kernel taps of a layer: three along the profile, and one for the neighbours' mean
INITIAL_GAINS = {"stem": 1.4, "place": 0.2, "head": 0.1, "layer": 0.5}  # other weights start at 0
MUON_WEIGHT_PREFIXES = ("stem", "layer")

Dilations = Sequence[tuple[int, int]]  # see `Topology.layer_dilations`


def get_weight_shapes(
    input_count: int, position_feature_count: int, structure_count: int, layer_count: int
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight of a network of `layer_count` layers for `structure_count` structures.

    Each profile sample has `input_count` channels, and each point `position_feature_count` features.
    """
    # These names are keys in model files. "place" and "depth" embed the point's position and the cell index.
    return {
        "stem": (2 * CELL_SIZE * input_count, HIDDEN_WIDTH),
        "place": (structure_count, position_feature_count, HIDDEN_WIDTH),
        "depth": (structure_count, CELL_COUNT, HIDDEN_WIDTH),
        "head": (HIDDEN_WIDTH, CELL_SIZE),
        **{f"layer{index}": (TAP_COUNT * HIDDEN_WIDTH, HIDDEN_WIDTH) for index in range(layer_count)},
        **{f"bias{index}": (HIDDEN_WIDTH,) for index in range(layer_count)},
    }


def predict_probabilities(weights: Mapping[str, Array], dilations: Dilations, batch: ProfileBatch) -> Array:
    """Return the boundary probabilities (points, bins) of `batch`, given `weights` and layer `dilations`.

    One minus a row's sum is the probability that the profile misses the boundary.
    """
    with torch.inference_mode(), limit_threads(1):
        tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
        # Smaller values are denormal, and slow.
        return compute_log_probabilities(tensors, dilations, batch)[:, :-1].clamp(min=-40).exp().numpy()


def compute_log_probabilities(
    weights: Mapping[str, Tensor], dilations: Dilations, batch: ProfileBatch
) -> Tensor:
    """Return the log-probabilities (points, bins + 1) of `batch`, given `weights` and layer `dilations`.

    The last column is for a profile that misses the boundary.
    """
    values, position_features, structure_indices, neighbours = (
        torch.from_numpy(array).to(weights["stem"].device)
        for array in (batch.values, batch.position_features, batch.structure_indices, batch.neighbours)
    )
    stride = CELL_SIZE * values.shape[-1]
    structure_one_hot = functional.one_hot(structure_indices, len(weights["place"])).to(values.dtype)
    state = values.flatten(1).unfold(1, 2 * stride, stride) @ weights["stem"]
    state = state + (structure_one_hot @ weights["depth"].flatten(1)).view_as(state)
    structure_positions = (structure_one_hot[..., None] * position_features[:, None]).flatten(1)
    state = state + (structure_positions @ weights["place"].flatten(0, 1))[:, None]
    # With the cells first, a shift along the profiles is a contiguous slice.
    state = state.transpose(0, 1).contiguous()
    for index, ((dilation, _), layer_neighbours) in enumerate(zip(dilations, neighbours, strict=True)):
        kernel = weights[f"layer{index}"]
        state = _apply_layer(state, kernel, weights[f"bias{index}"], dilation, layer_neighbours)
    logits = (state.relu() @ weights["head"]).transpose(0, 1).flatten(1).float()
    return functional.pad(logits, (0, 1)).log_softmax(1)


def _apply_layer(state: Tensor, kernel: Tensor, bias: Tensor, dilation: int, neighbours: Tensor) -> Tensor:
    """Return `state` (cells, points, HIDDEN_WIDTH) plus a convolution of its activations.

    `kernel` reads the cells `dilation` before and after each one, and the profiles `neighbours` (points,
    count). Matrix products in place take half the time of `conv2d`.
    """
    previous_tap, centre_tap, next_tap, neighbour_tap = kernel.to(state.dtype).split(HIDDEN_WIDTH)
    activations = state.relu()
    neighbour_sum = reduce(torch.add, (activations.index_select(1, indices) for indices in neighbours.T))
    activations = activations.flatten(0, 1)
    shift = dilation * len(neighbours)
    output = (state + bias.to(state.dtype)).flatten(0, 1)
    output.addmm_(activations, centre_tap)
    output.addmm_(neighbour_sum.flatten(0, 1), neighbour_tap, alpha=1 / neighbours.shape[1])
    output[shift:].addmm_(activations[:-shift], previous_tap)
    output[:-shift].addmm_(activations[shift:], next_tap)
    return output.view_as(state)


def train_weights(
    weight_shapes: Mapping[str, tuple[int, ...]],
    dilations: Dilations,
    micro_batch_iterators: Sequence[Iterator[tuple[ProfileBatch, Array]]],
    schedule: Schedule,
    rng: np.random.Generator,
    progress: Progress = NO_PROGRESS,
) -> dict[str, Array]:
    """Return the weights of a new network with `weight_shapes` and `dilations`, trained for `schedule`.

    Each step takes one micro-batch with its targets from each of `micro_batch_iterators`. `rng` draws the
    initial weights.
    """
    device = select_device(schedule.device)
    weights = _initialize_weights(weight_shapes, device, rng)

    def compute_micro_batch_loss(micro_batches: Iterator[tuple[ProfileBatch, Array]]) -> Tensor:
        batch, targets = next(micro_batches)
        targets_with_miss = np.column_stack([targets, 1 - targets.sum(1)])
        distribution = torch.from_numpy(targets_with_miss).to(device, torch.float32)
        with enable_mixed_precision(device):
            return -(distribution * compute_log_probabilities(weights, dilations, batch)).sum() / len(targets)

    muon_weights = [weight for name, weight in weights.items() if name.startswith(MUON_WEIGHT_PREFIXES)]
    adam_weights = [weight for name, weight in weights.items() if not name.startswith(MUON_WEIGHT_PREFIXES)]
    loss_functions = [partial(compute_micro_batch_loss, iterator) for iterator in micro_batch_iterators]
    optimize_weights(muon_weights, adam_weights, loss_functions, schedule.steps, progress=progress)
    return {name: weight.detach().cpu().numpy() for name, weight in weights.items()}


def _initialize_weights(
    weight_shapes: Mapping[str, tuple[int, ...]], device: torch.device, rng: np.random.Generator
) -> dict[str, Tensor]:
    weights = {}
    for name, shape in weight_shapes.items():
        gain = INITIAL_GAINS.get(name.rstrip("0123456789"), 0)
        fan_in = shape[-2:][0]
        values = rng.normal(0, gain / np.sqrt(fan_in), shape)
        weights[name] = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    return weights
