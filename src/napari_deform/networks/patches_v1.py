"""The patch network of version 1 model files: a small U-Net that segments a patch around a shape."""

from collections.abc import Mapping
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_deform.geometry.scan import Array
from napari_deform.networks.boundary.architecture import HIDDEN_WIDTH
from napari_deform.networks.devices import limit_threads

# Per axis, keyed by the number of dimensions.
CELL_COUNT = {2: 16, 3: 12}
CELL_SIZE = {2: 4, 3: 2}  # samples
CELL_PADDING = {2: 2, 3: 1}  # samples that a cell also reads on either side
# The resolution level of each successive state. Each level halves the cell count on every axis.
LAYER_LEVELS = (0, 0, 1, 1, 2, 2, 2, 1, 1, 0, 0)


def get_weight_shapes(dims: int, is_ct: bool) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight for patches of `dims` dimensions. `is_ct` adds an input channel."""
    shapes: dict[str, tuple[int, ...]] = {
        "stem": ((1 + is_ct) * (CELL_SIZE[dims] + 2 * CELL_PADDING[dims]) ** dims, HIDDEN_WIDTH),
        "place": (dims, HIDDEN_WIDTH),
        "depth": (1, HIDDEN_WIDTH),
        "head": (HIDDEN_WIDTH, CELL_SIZE[dims] ** dims),
    }
    for index, (source_level, target_level) in enumerate(pairwise(LAYER_LEVELS)):
        if target_level > source_level:
            tap_count = 2**dims
        elif target_level < source_level:
            tap_count = 1
        else:
            tap_count = 2 * dims + 1
        shapes[f"layer{index}"] = (tap_count * HIDDEN_WIDTH, HIDDEN_WIDTH)
        shapes[f"bias{index}"] = (HIDDEN_WIDTH,)
    return shapes


def get_sample_grid(dims: int) -> Array:
    """Return the sample positions (*sizes, `dims`) of a patch whose cells span -1 to 1."""
    half_size = CELL_COUNT[dims] * CELL_SIZE[dims] / 2
    coordinates = (np.arange(-CELL_PADDING[dims], 2 * half_size + CELL_PADDING[dims]) + 0.5) / half_size - 1
    return np.stack(np.meshgrid(*[coordinates] * dims, indexing="ij"), -1)


def predict_logits(weights: Mapping[str, Array], patch: Array) -> Array:
    """Return the foreground logits (*sizes) of `patch` (channels, *sizes), without its padding.

    `weights` has the shapes of `get_weight_shapes`.
    """
    dims = patch.ndim - 1
    windows = torch.from_numpy(patch)
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
    cell_indices = np.moveaxis(np.indices((CELL_COUNT[dims],) * dims, np.float32), 0, -1)
    position_features = (cell_indices / (CELL_COUNT[dims] - 1) - 0.5) * 4
    with torch.inference_mode(), limit_threads(1):
        for axis in range(1, dims + 1):
            windows = windows.unfold(axis, CELL_SIZE[dims] + 2 * CELL_PADDING[dims], CELL_SIZE[dims])
        embedding = windows.movedim(0, dims).flatten(dims) @ tensors["stem"] + tensors["depth"]
        states = {0: embedding + torch.from_numpy(position_features) @ tensors["place"]}
        for index, (source_level, target_level) in enumerate(pairwise(LAYER_LEVELS)):
            inputs = _gather_layer_inputs(states[source_level].relu(), target_level - source_level)
            residual = inputs @ tensors[f"layer{index}"]
            states[target_level] = states.get(target_level, 0) + residual + tensors[f"bias{index}"]
        logits = (states[0].relu() @ tensors["head"]).unflatten(-1, [CELL_SIZE[dims]] * dims)
        interleaved_axes = [axis + offset for axis in range(dims) for offset in (0, dims)]
        return logits.permute(interleaved_axes).reshape([CELL_COUNT[dims] * CELL_SIZE[dims]] * dims).numpy()


def _gather_layer_inputs(cells: Tensor, level_change: int) -> Tensor:
    """Return the features of `cells` (*sizes, HIDDEN_WIDTH) that each cell of the next state reads."""
    dims = cells.ndim - 1
    if level_change > 0:  # downsampling: all the finer cells that it covers
        subgrids = product([slice(0, None, 2), slice(1, None, 2)], repeat=dims)
        return torch.cat([cells[subgrid] for subgrid in subgrids], -1)
    if level_change < 0:
        mode = "bilinear" if dims == 2 else "trilinear"
        return functional.interpolate(cells.movedim(-1, 0)[None], scale_factor=2, mode=mode)[0].movedim(0, -1)
    # Same level: the cell and its neighbours along each axis.
    padded = functional.pad(cells, [0, 0, *[1] * 2 * dims])
    shifts = [shift for shift in product((-1, 0, 1), repeat=dims) if np.count_nonzero(shift) < 2]
    boxes = [tuple(slice(1 + offset, 1 + offset + len(cells)) for offset in shift) for shift in shifts]
    return torch.cat([padded[box] for box in boxes], -1)
