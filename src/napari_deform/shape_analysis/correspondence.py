"""Fitting shapes with corresponding points to labels, with no trained model."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress, map_in_threads
from napari_deform.data.annotations import EMPTY_MASK, IGNORE, Annotation
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.geometry.scan import Array, Scan
from napari_deform.mrep.fitting import compute_mask_dice
from napari_deform.mrep.from_annotations import make_annotation_field
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.population import MIRROR, ParallelMap, fit_population, mirror_scan
from napari_deform.mrep.poses import estimate_common_pose
from napari_deform.mrep.shape import MRep
from napari_deform.snake.shape import Contours
from napari_deform.snake.training import extract_training_shapes

SIDES_LABELLED = "labelled"
SIDES_POOLED = "pooled"
SIDES_SEPARATE = "apart"
SIDES = (SIDES_LABELLED, SIDES_POOLED, SIDES_SEPARATE)
LATERALITY_PATTERN = re.compile(r"(?<![^\W_])(left|right|l|r|lt|rt)(?![^\W_])", re.IGNORECASE)
MIN_SHAPE_COUNT = 3


@dataclass(frozen=True)
class ShapeSample:
    """One annotation of a structure in a shape study."""

    annotation: Annotation
    is_mirrored: bool = False  # whether its label is that of the other side
    part_name: str = ""  # distinguishes it from other shapes of the same scan


def fit_corresponding_shapes(
    annotations: Sequence[Annotation],
    sides: str = SIDES_LABELLED,
    parallel_map: ParallelMap = map_in_threads,
    progress: Progress = NO_PROGRESS,
) -> dict[str, list[TrainingShape]]:
    """Return the shapes of each structure in `annotations`: m-reps in volumes, and contours in 2D images.

    Mirror images under one label are reflected, unless `sides` is "apart". With "pooled", a left and a right
    label also become one structure. M-reps are fitted with `parallel_map`.
    """
    if sides not in SIDES:
        raise DeformError(f"the sides cannot be {sides!r}; choose {', '.join(SIDES)}")
    samples_by_name = _group_samples(annotations, sides == SIDES_POOLED)
    structure_count = len(samples_by_name)
    shapes_by_name: dict[str, list[TrainingShape]] = {}
    for index, (name, samples) in enumerate(samples_by_name.items()):
        scans = [sample.annotation.scan for sample in samples]
        if len({(scan.is_volume, scan.unit) for scan in scans}) > 1:
            raise DeformError(f"{name}: 2D images and volumes, or pixels and mm, cannot be in one study")
        if scans[0].is_volume:
            fit_progress = progress.subrange(index / structure_count, (index + 1) / structure_count)
            shapes_by_name |= _fit_mreps(name, samples, sides == SIDES_SEPARATE, parallel_map, fit_progress)
        else:
            shapes_by_name[name] = [shape for sample in samples for shape in _extract_contours(sample)]
    populations = {name: shapes for name, shapes in shapes_by_name.items() if len(shapes) >= MIN_SHAPE_COUNT}
    if not populations:
        raise DeformError(f"a shape study needs a structure that at least {MIN_SHAPE_COUNT} cases have")
    return populations


def _group_samples(annotations: Sequence[Annotation], pool_sides: bool) -> dict[str, list[ShapeSample]]:
    """Return the closed `annotations` by structure name."""
    closed_annotations = [
        annotation
        for annotation in annotations
        if annotation.name not in (IGNORE, EMPTY_MASK) and not annotation.lines
    ]
    names = sorted({annotation.name for annotation in closed_annotations})
    labels_by_structure = _pair_label_names(names) if pool_sides else {name: [name] for name in names}
    samples_by_name: dict[str, list[ShapeSample]] = {}
    for structure_name, label_names in labels_by_structure.items():
        samples = []
        for annotation in closed_annotations:
            if annotation.name in label_names:
                is_mirrored = annotation.name != label_names[0]
                part_name = annotation.name if len(label_names) > 1 else ""
                samples.append(ShapeSample(annotation, is_mirrored, part_name))
        samples_by_name[structure_name] = samples
    return samples_by_name


def _pair_label_names(names: list[str]) -> dict[str, list[str]]:
    """Return `names` grouped by the name without its laterality. Two lone names always form a pair."""
    groups = defaultdict(list)
    for name in names:
        base_name = LATERALITY_PATTERN.sub("", name).strip(" _-.") or name
        groups[base_name].append(name)
    if len(groups) == len(names) == 2:
        return {" and ".join(names): names}
    if len(groups) == len(names) > 2:
        raise DeformError(f"to pool the sides, pick a left and a right label out of {', '.join(names)}")
    return groups


def _extract_contours(sample: ShapeSample) -> list[TrainingShape]:
    originals = extract_training_shapes([sample.annotation])
    sign = -1 if sample.is_mirrored else 1
    axis_signs = np.array([1, sign])
    training_shapes = []
    for index, original in enumerate(originals):
        shape = original.shape
        assert isinstance(shape, Contours)
        # A mirrored ring is also reversed, which preserves the sign of its area.
        pieces = tuple(tuple((ring * axis_signs)[::sign] for ring in piece) for piece in shape.pieces)
        part_name = f"{sample.part_name} {index + 1}".strip() if len(originals) > 1 else sample.part_name
        contours = replace(shape, pieces=pieces)
        training_shapes.append(
            replace(original, shape=contours, mirrored=sample.is_mirrored, part_name=part_name)
        )
    return training_shapes


def _fit_mreps(
    name: str,
    samples: Sequence[ShapeSample],
    separate_sides: bool,
    parallel_map: ParallelMap,
    progress: Progress,
) -> dict[str, list[TrainingShape]]:
    """Return the corresponding m-reps of `samples` by name. With `separate_sides`, each side has one."""
    if len(samples) < MIN_SHAPE_COUNT:
        return {}
    fields = []
    for sample in samples:
        with prefix_errors(sample.annotation.scan.name):
            field = make_annotation_field(sample.annotation)
        fields.append(mirror_scan(field) if sample.is_mirrored else field)
        progress.report(0)
    mirror_flags, rotations = estimate_common_pose(fields)
    if separate_sides:
        is_other_side = np.array(mirror_flags)
        selections = {name: ~is_other_side, f"{name}, other side": is_other_side}
        mirror_flags = [False] * len(samples)
    else:
        selections = {name: np.ones(len(samples), bool)}
    shapes_by_name = {}
    for population_name, is_selected in selections.items():
        indices = np.flatnonzero(is_selected).tolist()
        if len(indices) < MIN_SHAPE_COUNT:
            continue
        posed_fields = [
            _apply_pose(fields[index], mirror_flags[index], rotations[index]) for index in indices
        ]
        mreps = fit_population(posed_fields, parallel_map=parallel_map, progress=progress)
        shapes_by_name[population_name] = [
            _make_training_shape(samples[index], mrep, mirror_flags[index], rotations[index])
            for index, mrep in zip(indices, mreps, strict=True)
        ]
    return shapes_by_name


def _apply_pose(field: Scan, is_mirrored: bool, rotation: Array) -> Scan:
    affine = mirror_scan(field).affine if is_mirrored else field.affine
    return replace(field, affine=rotation @ affine)


def _make_training_shape(
    sample: ShapeSample, posed_mrep: MRep, is_pose_mirrored: bool, rotation: Array
) -> TrainingShape:
    """Return the training shape of `posed_mrep`, with the pose's `rotation` undone."""
    annotation = sample.annotation
    mrep = posed_mrep.moved(np.linalg.inv(rotation))
    is_mirrored = is_pose_mirrored != sample.is_mirrored
    dice = None
    if annotation.is_solid:
        dice = compute_mask_dice(mrep.moved(MIRROR) if is_mirrored else mrep, annotation.to_cropped_scan())
    return TrainingShape(annotation.scan, MedialShape(mrep), dice, is_mirrored, sample.part_name)
