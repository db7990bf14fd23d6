"""Loading of unlabelled scans, for self-training."""

from collections.abc import Callable, Sequence

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.geometry.scan import Scan
from napari_deform.io.datasets.cases import Case

MAX_SCANS = 60  # training samples each scan only briefly, so more would add little
MAX_TOTAL_VOXELS = 400_000_000


def read_unlabelled(
    cases: Sequence[Case],
    on_failure: Callable[[str], object] = lambda message: None,
    progress: Progress = NO_PROGRESS,
) -> list[Scan]:
    """Return the scans of an even subsample of `cases`. `on_failure` gets the message of each read error."""
    selected_cases = subsample_evenly(cases, MAX_SCANS)
    scans: list[Scan] = []
    for index, case in enumerate(selected_cases):
        progress.report(index / len(selected_cases))
        if sum(scan.data.size for scan in scans) > MAX_TOTAL_VOXELS:
            break
        try:
            with prefix_errors(case.name):
                scans.append(case.read_image())
        except DeformError as error:
            on_failure(str(error))
    return scans
