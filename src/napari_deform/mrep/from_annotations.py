"""Fitting m-reps directly to annotations, with no trained model."""

from collections.abc import Sequence

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.threads import limit_blas_threads
from napari_deform.data.annotations import Annotation
from napari_deform.data.drawings import Drawing
from napari_deform.data.landmarks import Landmark
from napari_deform.geometry.scan import Scan
from napari_deform.mrep.fitting import clean_mask, fit_mask, fit_outlines
from napari_deform.mrep.outlines import interpolate_outlines
from napari_deform.mrep.result import MaskFit
from napari_deform.mrep.target import as_field


@limit_blas_threads()
def fit_annotation(
    annotation: Annotation,
    landmarks: Sequence[Landmark] = (),
    legal: bool = True,
    progress: Progress = NO_PROGRESS,
) -> MaskFit:
    """Return an m-rep fitted to `annotation` and `landmarks`. Unless `legal` is set, it may fold.

    A solid mask is fitted directly. Drawings and scattered painted slices are fitted as outlines.
    """
    if annotation.mask is not None and annotation.scan.is_volume and not annotation.is_sparse:
        return fit_mask(annotation.to_cropped_scan(), landmarks, legal, progress=progress)
    return fit_outlines(_extract_outlines(annotation), annotation.scan, landmarks, legal, progress=progress)


def make_annotation_field(annotation: Annotation) -> Scan:
    """Return a smooth field that is 0.5 on the boundary of `annotation`, and higher inside."""
    if annotation.is_solid:
        cleaned_mask, _ = clean_mask(annotation.to_cropped_scan())
        return as_field(cleaned_mask)
    return interpolate_outlines(_extract_outlines(annotation), annotation.scan)


def _extract_outlines(annotation: Annotation) -> list[Drawing]:
    if not annotation.scan.is_volume:
        raise DeformError("an m-rep needs a 3D mask, and this is a 2D image or a time series")
    return [
        Drawing.from_contour(outer, annotation.scan, plane)
        for plane, (outer, *_) in annotation.get_significant_pieces()
    ]
