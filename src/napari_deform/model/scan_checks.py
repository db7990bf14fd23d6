"""Checks of a whole scan, whose failure makes every result doubtful, however certain it looks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_deform.core.progress import Progress
from napari_deform.data.assessment import Flag, FlagKind
from napari_deform.geometry.scan import Scan
from napari_deform.model.quality import MAX_RELATIVE_UNCERTAINTY
from napari_deform.model.result import Segmentation
from napari_deform.networks.unet.inference import Predictor
from napari_deform.networks.unet.network import NetworkClass
from napari_deform.networks.unet.stacks import Stack

# A wrong header mirrors a volume from left to right, or, if it confuses RAS with LPS, turns it by 180°.
WRONG_HEADER_FLIPS = ((2,), (1, 2))


def is_inverted(
    scan: Scan, target_classes: Sequence[NetworkClass], max_uncertainty: float, progress: Progress
) -> bool:
    """Return whether the negative of `scan` shows `target_classes` with at most `max_uncertainty`.

    If only the negative is as bright as the training scans, any uncertainty that is not flagged suffices.
    """
    plan = target_classes[0].network.plan
    frame = scan.get_frame(len(scan.data) // 2) if scan.has_time_axis else scan
    stack = Stack.from_scan(frame, plan.axis, plan.channel_count)
    # Brightness alone proves nothing, as another field of view changes it too.
    if plan.is_inverted(stack.brightness):
        max_uncertainty = MAX_RELATIVE_UNCERTAINTY
    if not max_uncertainty:
        return False
    offset = stack.levels[:2].mean(1).sum()
    channels = None if frame.channels is None else offset - frame.channels
    negative = replace(frame, data=offset - frame.data, channels=channels, ct=None, levels=None)
    return Predictor(negative).estimate_relative_uncertainty(target_classes, progress) <= max_uncertainty


def is_misoriented(
    volume: Scan, target_classes: Sequence[NetworkClass], max_uncertainty: float, progress: Progress
) -> bool:
    """Return whether a flipped copy of `volume` shows `target_classes` with at most `max_uncertainty`."""
    for axes in WRONG_HEADER_FLIPS:
        channels = None if volume.channels is None else np.flip(volume.channels, axes)
        flipped = replace(volume, data=np.flip(volume.data, axes), channels=channels)
        if Predictor(flipped).estimate_relative_uncertainty(target_classes, progress) <= max_uncertainty:
            return True
    return False


def flag_all_structures(result: Segmentation, kind: FlagKind) -> Segmentation:
    """Return `result` with a flag of `kind` on each structure, and each expected Dice halved."""
    assessments = {
        name: replace(
            assessment,
            flags=(Flag(kind), *assessment.flags),
            expected_dice=assessment.expected_dice and assessment.expected_dice / 2,
        )
        for name, assessment in result.assessments.items()
    }
    return result.with_assessments(assessments)
