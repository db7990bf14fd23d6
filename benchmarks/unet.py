"""The baseline: a conventional 2D U-Net, trained for a fixed number of CPU-seconds.

It has the augmentation and the largest-component rule of nnU-Net (Isensee et al. 2021). Mirroring is left
out, as it would make left and right organs indistinguishable in a patch.
"""

import time
from itertools import pairwise

import numpy as np
import torch
from scipy import ndimage
from torch import nn
from torch.nn import functional

from napari_deform.geometry.masks import compute_dice
from napari_deform.networks.devices import enable_mixed_precision

LEVEL_WIDTHS = (16, 32, 64, 128)
TARGET_SIDE_LENGTH = 192  # pixels along the longest side of the median image
PATCH_SIZE = 96
BATCH_SIZE = 8
CPU = torch.device("cpu")


def make_conv_block(input_count, output_count):
    """Return two 3×3 convolutions from `input_count` to `output_count` channels, with batch norm and ReLU."""
    layers = []
    for channel_count in (input_count, output_count):
        layers += [
            nn.Conv2d(channel_count, output_count, 3, padding=1, bias=False),
            nn.BatchNorm2d(output_count),
            nn.ReLU(True),
        ]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, channel_count, class_count):
        super().__init__()
        self.encoder = nn.ModuleList(
            make_conv_block(input_count, width)
            for input_count, width in pairwise((channel_count, *LEVEL_WIDTHS))
        )
        self.decoder = nn.ModuleList(
            make_conv_block(width + deeper_width, width) for width, deeper_width in pairwise(LEVEL_WIDTHS)
        )
        self.head = nn.Conv2d(LEVEL_WIDTHS[0], class_count, 1)

    def forward(self, images):
        skips = [self.encoder[0](images)]
        for block in self.encoder[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for block in reversed(self.decoder):
            features = block(torch.cat([skips.pop(), functional.interpolate(features, scale_factor=2)], 1))
        return self.head(features).float()


class BaselineSegmenter:
    """A `UNet` that is trained on `images` and `labels` for `training_seconds` of CPU time in all."""

    def __init__(self, images, labels, training_seconds):
        start_time = time.process_time()
        rng = np.random.default_rng(0)
        torch.manual_seed(0)
        longest_sides = [(scan.spacing * scan.data.shape)[-2:].max() for scan in images]
        self.pixel_size = np.median(longest_sides) / TARGET_SIDE_LENGTH
        stacks = [self.preprocess(scan) for scan in images]
        masks = [
            functional.interpolate(to_slice_tensor(mask.data, mask), stack.shape[2:], mode="nearest-exact")
            for mask, stack in zip(labels, stacks, strict=True)
        ]
        foreground_indices = [
            [(mask[:, 0] == value).nonzero() for value in mask.unique()[1:]] for mask in masks
        ]
        class_count = 1 + max(int(mask.max()) for mask in masks)
        self.network = UNet(stacks[0].shape[1], class_count).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(self.network.parameters())
        while (elapsed_fraction := (time.process_time() - start_time) / training_seconds) < 1:
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - elapsed_fraction) ** 0.9
            case_indices = rng.integers(len(stacks), size=BATCH_SIZE)
            patches = [
                sample_patch(stacks[index], masks[index], foreground_indices[index], rng)
                for index in case_indices
            ]
            inputs, targets = (torch.cat(tensors) for tensors in zip(*patches, strict=True))
            optimizer.zero_grad()
            compute_loss(self.predict_logits(inputs), targets[:, 0].long()).backward()
            optimizer.step()
        self.network.eval()
        self.single_component_values = select_single_component_values(
            list(map(self.predict_labels, images)), labels, class_count
        )

    def preprocess(self, scan):
        """Return the slices of `scan`, standardised and resampled to sides that are multiples of 8."""
        stack = to_slice_tensor(scan.data if scan.channels is None else scan.channels, scan)
        if scan.is_ct:
            stack = stack.clip(-300, 1000)
        extent = (scan.spacing * scan.data.shape)[-2:]
        size = np.maximum(extent / self.pixel_size / 8, 1).round().astype(int) * 8
        standardised = (stack - stack.mean()) / stack.std()
        return functional.interpolate(standardised, size.tolist(), mode="bilinear", antialias=True)

    def predict_logits(self, images):
        """Return the class logits of `images`, whose shape is (batch, channels, rows, columns)."""
        with enable_mixed_precision(CPU):
            return self.network(images.contiguous(memory_format=torch.channels_last))

    def segment(self, scan):
        """Return the label array of `scan`."""
        labels = self.predict_labels(scan)
        for value in self.single_component_values:
            mask = labels == value
            labels[mask & ~keep_largest_component(mask)] = 0
        return labels

    @torch.inference_mode()
    def predict_labels(self, scan):
        """Return the label array of `scan`, with all components."""
        logits = torch.cat([self.predict_logits(batch) for batch in self.preprocess(scan).split(4)])
        labels = functional.interpolate(logits, scan.data.shape[-2:], mode="bilinear").argmax(1)
        return labels.numpy().reshape(scan.data.shape)


def keep_largest_component(mask):
    components, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return components == 1 + np.bincount(components.ravel())[1:].argmax() if count else mask


def select_single_component_values(predictions, references, class_count):
    """Return the label values whose Dice with `references` does not fall if only one component is kept."""

    def compute_mean_dice(value, postprocess):
        pairs = zip(predictions, references, strict=True)
        return np.mean(
            [compute_dice(postprocess(labels == value), scan.data == value) for labels, scan in pairs]
        )

    return [
        value
        for value in range(1, class_count)
        if compute_mean_dice(value, keep_largest_component) >= compute_mean_dice(value, np.asarray)
    ]


def to_slice_tensor(array, scan):
    """Return `array`, which is on the grid of `scan`, as a (slices, channels, rows, columns) tensor."""
    channel_count = array.size // scan.data.size
    tensor = torch.from_numpy(np.array(array, np.float32)).reshape(-1, *scan.data.shape[-2:], channel_count)
    return tensor.permute(0, 3, 1, 2)


def sample_patch(stack, mask, foreground_indices, rng):
    """Return an (image, target) patch of `stack` and `mask`, with random rotation, scale and intensities.

    Two patches in three are centred on a random class. `foreground_indices` has each class's voxels.
    """
    shape = np.array([len(stack), *stack.shape[2:]])
    if rng.random() < 2 / 3:
        class_indices = foreground_indices[rng.integers(len(foreground_indices))]
        position = class_indices[rng.integers(len(class_indices))].tolist()
    else:
        position = rng.integers(shape)
    slice_index, *centre = position
    angle = rng.uniform(-np.pi, np.pi) if rng.random() < 0.2 else 0
    scale = rng.uniform(0.7, 1.4) if rng.random() < 0.2 else 1
    linear = scale * PATCH_SIZE * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    shift = 2 * (np.array(centre) + rng.normal(0, 10, 2))[::-1] - shape[:0:-1]
    affine = torch.tensor(np.column_stack([linear, shift]) / shape[:0:-1, None], dtype=torch.float32)
    grid = functional.affine_grid(affine[None], [1, 1, PATCH_SIZE, PATCH_SIZE], align_corners=False)
    image = functional.grid_sample(stack[slice_index][None], grid, padding_mode="border", align_corners=False)
    target = functional.grid_sample(mask[slice_index][None], grid, "nearest", align_corners=False)
    return augment_intensities(image, rng), target


def augment_intensities(image, rng):
    """Return `image` (1, channels, rows, columns) with random noise, blur, gain, resolution and gamma."""
    if rng.random() < 0.1:
        image = image + rng.uniform(0, 0.1) * torch.randn_like(image)
    if rng.random() < 0.1:
        image = torch.from_numpy(ndimage.gaussian_filter(image.numpy(), rng.uniform(0.5, 1), axes=(2, 3)))
    if rng.random() < 0.15:
        image = image * rng.uniform(0.75, 1.25)
    if rng.random() < 0.15:
        image = (image.mean() + (image - image.mean()) * rng.uniform(0.75, 1.25)).clip(*image.aminmax())
    if rng.random() < 0.125:
        coarse = functional.interpolate(image, scale_factor=rng.uniform(0.5, 1), mode="nearest-exact")
        image = functional.interpolate(coarse, PATCH_SIZE, mode="bicubic")
    if rng.random() < 0.1:
        image = -apply_gamma(-image, rng.uniform(0.7, 1.5))
    if rng.random() < 0.3:
        image = apply_gamma(image, rng.uniform(0.7, 1.5))
    return image


def apply_gamma(image, gamma):
    """Return `image` after a `gamma` curve, with its mean and standard deviation restored."""
    curved = (image - image.min()) ** gamma
    return (curved - curved.mean()) / (curved.std() + 1e-8) * image.std() + image.mean()


def compute_loss(logits, targets):
    """Return the cross entropy plus the foreground soft Dice loss of `logits` for the classes `targets`."""
    probabilities = logits.softmax(1)
    one_hot_targets = functional.one_hot(targets, logits.shape[1]).permute(0, 3, 1, 2)
    intersections = (probabilities * one_hot_targets).sum((0, 2, 3))
    dice = (2 * intersections + 1) / ((probabilities + one_hot_targets).sum((0, 2, 3)) + 1)
    return functional.cross_entropy(logits, targets) + 1 - dice[1:].mean()
