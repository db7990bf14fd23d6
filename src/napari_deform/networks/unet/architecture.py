"""The U-Net's layers and loss function."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_deform.networks.unet.plan import NetworkPlan

FLOW_SCALE = 5  # the length of a unit vector in the output, which is then comparable to a logit
FLOW_LOSS_WEIGHT = 0.25


def _make_conv_block(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(True),
    )


class UNet(nn.Module):
    """A U-Net that works at half resolution from its first layer on, and ends in a 2 × 2 pixel shuffle."""

    def __init__(self, plan: NetworkPlan) -> None:
        super().__init__()
        widths = plan.widths
        stem = _make_conv_block(plan.input_count, widths[0], stride=2, kernel_size=4)
        encoder_levels = [
            nn.Sequential(
                _make_conv_block(width, next_width, stride=2), _make_conv_block(next_width, next_width)
            )
            for width, next_width in pairwise(widths)
        ]
        # These four attribute names are keys in model files and in `starting_weights.npz`.
        self.down = nn.ModuleList([stem, *encoder_levels])
        self.narrow = nn.ModuleList(
            nn.Conv2d(next_width, width, 1, bias=False) for width, next_width in pairwise(widths)
        )
        self.up = nn.ModuleList(_make_conv_block(width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], 4 * plan.output_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits (images, outputs, rows, columns) of `images` (images, rows, columns, inputs)."""
        features = (4 * images - 1.5).permute(0, 3, 1, 2)
        skip_features = []
        for level in self.down:
            features = level(features)
            skip_features.append(features)
        for depth in reversed(range(len(self.up))):
            upsampled = functional.interpolate(self.narrow[depth](features), scale_factor=2)
            features = self.up[depth](skip_features[depth] + upsampled)
        return functional.pixel_shuffle(self.head(features).contiguous(), 2).float()

    def get_hidden_weights(self) -> list[Tensor]:
        """Return the convolution kernels of all layers except the head."""
        return [weight for weight in self.parameters() if weight.ndim > 1 and weight is not self.head.weight]


def compute_loss(
    logits: Tensor, targets: Tensor, is_annotated: Tensor, parent_classes: Sequence[int]
) -> Tensor:
    """Return the cross-entropy plus Dice loss of `logits` and `targets` (patches, outputs, rows, columns).

    Where `is_annotated` (patches, structures) is false, a structure's probability is added to the class that
    would be labelled instead. `parent_classes` has that class for each structure, with 0 for the background.
    One more output is of instance borders, with a weighted binary cross-entropy. Two more are flows, with a
    squared error.
    """
    class_count = is_annotated.shape[1] + 1
    logits = logits.flatten(2)
    targets = targets.flatten(2)
    extra_output_count = logits.shape[1] - class_count
    class_targets = targets[:, :class_count]
    class_logits = logits[:, :class_count] if extra_output_count else logits
    log_probabilities = class_logits.log_softmax(1)
    probabilities = log_probabilities.exp()
    if not is_annotated.all():
        effective_classes = _resolve_unannotated_classes(is_annotated, parent_classes)
        probabilities = functional.one_hot(effective_classes, class_count).mT.float() @ probabilities
        log_probabilities = (probabilities + 1e-9).log()
    pixel_weights = class_targets.sum(1, keepdim=True)
    loss = -torch.dot(class_targets.flatten(), log_probabilities.flatten()) / (pixel_weights.sum() + 1)

    intersections = (probabilities * class_targets).sum((0, 2))
    predicted_areas = (probabilities @ pixel_weights.mT).sum((0, 2))
    soft_dice = (2 * intersections + 1) / (predicted_areas + class_targets.sum((0, 2)) + 1)
    loss += 1 - soft_dice[1:].mean()

    if extra_output_count == 2:
        flow_errors = (logits[:, class_count:] - FLOW_SCALE * targets[:, class_count:]).square()
        loss += FLOW_LOSS_WEIGHT * (flow_errors * pixel_weights).sum() / (pixel_weights.sum() + 1)
    elif extra_output_count:
        border_targets = targets[:, -1]
        border_losses = functional.binary_cross_entropy_with_logits(
            logits[:, -1], border_targets, reduction="none"
        )
        loss += 3 * (border_losses * (1 + 2 * border_targets) * pixel_weights[:, 0]).mean()
    return loss


def _resolve_unannotated_classes(is_annotated: Tensor, parent_classes: Sequence[int]) -> Tensor:
    """Return (patches, classes): each class if it is annotated, or else its nearest annotated ancestor."""
    class_count = is_annotated.shape[1] + 1
    classes = torch.arange(class_count, device=is_annotated.device).repeat(len(is_annotated), 1)
    for _ in range(3):  # a parent may be unannotated too
        is_unannotated = ~functional.pad(is_annotated, (1, 0), value=True).gather(1, classes)
        classes = torch.where(is_unannotated, classes.new_tensor([0, *parent_classes])[classes], classes)
    return classes
