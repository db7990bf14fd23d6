"""Scoring one case's predicted structures against its reference annotations."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import EMPTY_MASK, IGNORE, Annotation
from napari_deform.data.labels import MIN_NESTED_FRACTION
from napari_deform.data.structures import DEFAULT_NAME
from napari_deform.evaluation.matching import StructureMatch, count_instance_matches, match_structures
from napari_deform.geometry.masks import compute_bounding_box, paint_masks
from napari_deform.geometry.overlap import SliceLocation, compute_overlap_metrics
from napari_deform.geometry.scan import Array, Plane, Scan

Row = dict[str, object]
DEFAULT_TOLERANCE = 2  # of surface Dice: mm, or pixels if a scan has no unit or is microscopic
MAX_MICROSCOPY_PIXEL_SIZE = 0.02  # mm


def split_prediction(
    grid: Scan, mask: Array, label_values: Mapping[str, int], instance_ids: Array | None = None
) -> list[Annotation]:
    """Return an annotation on `grid` for each name in `label_values`, from its value in `mask`.

    An absent structure's annotation is empty. `instance_ids` has the shape of `mask`.
    """
    annotations = []
    for name, value in label_values.items():
        structure_mask = mask == value
        if not structure_mask.any():
            annotations.append(Annotation(grid, name, value))
            continue
        box = compute_bounding_box(structure_mask)
        cropped_mask = structure_mask[box].copy()
        instances = None if instance_ids is None else instance_ids[box] * cropped_mask
        annotations.append(Annotation(grid, name, value, cropped_mask, box, instances=instances))
    return annotations


def score_case(
    grid: Scan,
    predicted: Sequence[Annotation],
    reference: Sequence[Annotation],
    tolerance: float | None = None,
) -> list[Row]:
    """Return a row of metrics for each structure in `predicted` or in `reference`, which lie on `grid`.

    `tolerance` is that of surface Dice, in the unit of `grid`.
    """
    if tolerance is None:
        pixel_size = float(grid.spacing.min())
        tolerance = DEFAULT_TOLERANCE * (1 if pixel_size > MAX_MICROSCOPY_PIXEL_SIZE else pixel_size)
    if not tolerance >= 0:
        raise DeformError(f"the tolerance must be 0 or more, got {tolerance}")
    is_valid = ~_rasterize(grid, [item for item in reference if item.name.lower() == IGNORE])
    labelled = [item for item in reference if item.name.lower() not in (IGNORE, EMPTY_MASK)]
    matches = match_structures(predicted, labelled)
    rows = []
    for name, match in matches.items():
        other_matches = [other for other in matches.values() if other is not match]
        predicted_mask, true_mask = (mask & is_valid for mask in _rasterize_match(grid, match, other_matches))
        planes = _list_annotated_regions(grid, match.reference or labelled)
        pairs = [
            (_extract_region(grid, predicted_mask, plane), _extract_region(grid, true_mask, plane))
            for plane in planes
        ]
        has_prediction = any(prediction.data.any() for prediction, _ in pairs)
        has_reference = any(truth.data.any() for _, truth in pairs)
        locations = [_locate_region(grid, plane) for plane in planes]
        metrics = compute_overlap_metrics(pairs, tolerance, locations) | {"tolerance": tolerance}
        row: Row = {"structure": name, "outcome": _classify_outcome(has_prediction, has_reference)}
        row |= _add_units_to_names(metrics, pairs[0][0].dims, grid.unit)
        if name == DEFAULT_NAME or any(item.instances is not None for item in match.reference):
            predicted_ids = _rasterize_instances(grid, match.predicted) * is_valid
            reference_ids = _rasterize_instances(grid, match.reference) * is_valid
            row |= _compute_detection_metrics(grid, predicted_ids, reference_ids, planes)
        rows.append(row)
    return rows


def _rasterize(grid: Scan, annotations: Sequence[Annotation]) -> Array:
    """Return the union of `annotations` as a mask on `grid`."""
    masks = [(index, mask, 1) for annotation in annotations for index, mask in annotation.fill_masks()]
    return paint_masks(np.zeros(grid.data.shape, bool), masks)


def _rasterize_match(
    grid: Scan, match: StructureMatch, other_matches: Sequence[StructureMatch]
) -> tuple[Array, Array]:
    """Return the predicted and the reference mask of `match`.

    A label image leaves an inner structure out of the outer one, and outlines or segments do not. If the two
    sides differ so, the inner structure is left out of both.
    """
    predicted_mask = _rasterize(grid, match.predicted)
    true_mask = _rasterize(grid, match.reference)
    nested_predicted = []
    nested_reference = []
    for other in other_matches:
        if not (other.predicted and other.reference):
            continue
        predicted_fraction = _measure_nested_fraction(other.predicted, predicted_mask)
        reference_fraction = _measure_nested_fraction(other.reference, true_mask)
        if reference_fraction >= MIN_NESTED_FRACTION and predicted_fraction == 0:
            nested_reference += other.reference
        if predicted_fraction >= MIN_NESTED_FRACTION and reference_fraction == 0:
            nested_predicted += other.predicted
    predicted_mask = _subtract_nested(grid, predicted_mask, nested_predicted)
    true_mask = _subtract_nested(grid, true_mask, nested_reference)
    return predicted_mask, true_mask


def _measure_nested_fraction(annotations: Sequence[Annotation], outer_mask: Array) -> float:
    """Return the fraction of the pixels of `annotations` that lie in `outer_mask`, or 0 if there are none."""
    masks = [indexed_mask for annotation in annotations for indexed_mask in annotation.fill_masks()]
    inside_count = sum(np.count_nonzero(outer_mask[index] & mask) for index, mask in masks)
    return float(inside_count / max(sum(np.count_nonzero(mask) for _, mask in masks), 1))


def _subtract_nested(grid: Scan, mask: Array, annotations: Sequence[Annotation]) -> Array:
    """Return `mask` without those of `annotations` that are smaller than it."""
    result = mask
    for annotation in annotations:
        inner_mask = _rasterize(grid, [annotation])
        if np.count_nonzero(inner_mask) < np.count_nonzero(mask):
            result = result & ~inner_mask
    return result


def _rasterize_instances(grid: Scan, annotations: Sequence[Annotation]) -> Array:
    """Return a label image of the instances of `annotations`.

    Each outline is an instance. So is each connected component of a mask that has no instance ids.
    """
    instance_ids = np.zeros(grid.data.shape, np.int32)
    last_id = 0
    for annotation in annotations:
        for index, mask in annotation.fill_masks():
            if annotation.instances is not None:
                ids = annotation.instances.astype(np.int32)
            elif annotation.mask is not None:
                ids, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
            else:
                ids = mask.astype(np.int32)
            instance_ids[index][mask] = last_id + ids[mask]
            last_id += int(ids.max(initial=0))
    return instance_ids


def _compute_detection_metrics(
    grid: Scan, predicted_ids: Array, reference_ids: Array, planes: Sequence[Plane]
) -> Row:
    """Return precision, recall and average precision over `planes`, or nothing if each has one object."""
    counts = np.array(
        [
            count_instance_matches(
                _extract_region(grid, predicted_ids, plane).data,
                _extract_region(grid, reference_ids, plane).data,
            )
            for plane in planes
        ]
    )
    if counts.max() <= 1:
        return {}
    matched_count, predicted_count, reference_count = counts.sum(0).tolist()
    row: Row = {"instances": predicted_count, "reference_instances": reference_count}
    if predicted_count:
        row["precision"] = matched_count / predicted_count
    if reference_count:
        row["recall"] = matched_count / reference_count
    return row | {"average_precision": matched_count / (predicted_count + reference_count - matched_count)}


def _classify_outcome(has_prediction: bool, has_reference: bool) -> str:
    if has_reference:
        return "found" if has_prediction else "missed"
    return "not labelled" if has_prediction else "absent"


def _list_annotated_regions(grid: Scan, annotations: Sequence[Annotation]) -> list[Plane]:
    """Return the planes, frames or whole scan to score.

    Outlines and sparse masks give no reference for other slices, and no annotation does for other frames.
    """
    planes = [plane for annotation in annotations for plane in annotation.planes]
    if not all(annotation.is_solid for annotation in annotations):
        return list(dict.fromkeys(planes))
    if not grid.has_time_axis:
        return [(None,) * grid.dims]
    frames = sorted({plane[0] or 0 for plane in planes} or range(len(grid.data)))
    return [(frame, *[None] * grid.dims) for frame in frames]


def _extract_region(grid: Scan, data: Array, plane: Plane) -> Scan:
    """Return the slice, frame or whole of `data` that `plane` selects, as a scan on `grid`."""
    scan = Scan(data, grid.affine, ct=False)
    if plane.count(None) == data.ndim:
        return scan
    return scan.extract_plane(plane) if plane.count(None) == 2 else scan.get_frame(plane[0] or 0)


def _locate_region(grid: Scan, plane: Plane) -> SliceLocation | None:
    """Return where `plane` lies in its volume, or None if it is not a slice of a volume."""
    for axis, index in enumerate(plane[grid.has_time_axis :]):
        if index is not None:
            frame = plane[0] if grid.has_time_axis else None
            return SliceLocation(frame, axis, index * float(grid.spacing[axis]))
    return None


def _add_units_to_names(metrics: Mapping[str, float], dims: int, unit: str) -> Row:
    size_name = "area" if dims == 2 else "volume"
    columns = {name: f"{name}_{unit}" for name in ("mean_distance", "hd95", "tolerance")}
    columns["size"] = f"{size_name}_{unit}{dims}"
    columns["reference_size"] = f"reference_{size_name}_{unit}{dims}"
    columns["size_error_pct"] = f"{size_name}_error_pct"
    return {columns.get(name, name): value for name, value in metrics.items()}
