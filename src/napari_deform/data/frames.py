"""Telling a time series from a stack of unrelated frames."""

import numpy as np

from napari_deform.geometry.scan import Scan

SAMPLES_PER_AXIS = 48
MAX_COMPARED_FRAMES = 60
MAX_ADJACENT_RATIO = 0.7  # it is about 1 for unrelated frames


def are_frames_unrelated(scan: Scan) -> bool:
    """Return whether adjacent frames of `scan` differ about as much as any two frames do.

    If that is undecidable, as with two frames, it is True: a verdict then covers only the frame that the user
    sees.
    """
    if not scan.has_time_axis or len(scan.data) == 1:
        return False
    strides = [slice(None, None, max(1, size // SAMPLES_PER_AXIS)) for size in scan.data.shape[1:]]
    frames = np.nan_to_num(np.asarray(scan.data[:MAX_COMPARED_FRAMES, *strides], float))
    adjacent_difference = np.square(np.diff(frames, axis=0)).mean()
    any_difference = 2 * frames.var(0, ddof=1).mean()
    return bool(adjacent_difference > MAX_ADJACENT_RATIO * any_difference)
