"""The Python interface, which takes files, plain arrays or `Scan` objects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.data.annotations import merge_annotations
from napari_deform.data.labels import LabelMap, split_labels
from napari_deform.data.landmarks import Landmark
from napari_deform.evaluation.energy_evaluation import Design, EnergyEvaluation
from napari_deform.evaluation.score_files import write_scores
from napari_deform.geometry.scan import Array, Scan
from napari_deform.model.annotating import annotate_scan
from napari_deform.model.inputs import File, Image, Label, Prompts, load_labels, load_prompts, load_scan
from napari_deform.model.model import Model
from napari_deform.model.result import Segmentation
from napari_deform.model.serialization.model_file import read_model
from napari_deform.model.settings import Settings
from napari_deform.mrep.from_annotations import fit_annotation
from napari_deform.mrep.result import MaskFit
from napari_deform.shape_analysis.correspondence import SIDES_LABELLED
from napari_deform.shape_analysis.shape_study import ShapeStudy
from napari_deform.workflows.datasets import Dataset
from napari_deform.workflows.diagnostics import Diagnostics, raise_failures
from napari_deform.workflows.evaluate import prepare_evaluation, run_evaluation
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.score import ScoringOptions, score_directory, score_result
from napari_deform.workflows.shape_study import (
    ShapeStudyOptions,
    analyze_shapes,
    fit_shapes,
    load_shape_labels,
)
from napari_deform.workflows.train import train_on_dataset


def load(path: File) -> Model:
    """Read a model from a file. No code in the file is run.

    Parameters
    ----------
    path : path
        A `.deform` file of this release or an earlier one.

    Returns
    -------
    Model

    Examples
    --------
    >>> model.save("bladder.deform")
    >>> [structure.name for structure in nd.load("bladder.deform").structures]
    ['bladder']
    """
    return Model(read_model(Path(path)))


def annotate(
    image: Image,
    prompts: Prompts,
    *,
    background: int | None = None,
    kind: str | Mapping[str, str] | None = None,
) -> Segmentation:
    """Make whole structures from a few marks on one scan. It needs no model.

    Boxes and clicks use SAM, whose weights are downloaded on first use.

    Parameters
    ----------
    image : path, Scan or ndarray
        An array is (rows, columns) or (slices, rows, columns).
    prompts : path, list, dict or ndarray
        One or more files, as for the command. Or a list of `Drawing`, `Click` and `Mark`; or polygons
        (corners, axes) in pixel indices, by structure name; or a mask of painted slices or strokes.
    background : int, optional
        The label value of strokes on the background. With it, a mask's zeros are unlabelled.
    kind : {"snake", "mrep"} or dict, optional
        The shape kind, for all structures or by structure name. By default snakes.

    Returns
    -------
    Segmentation

    Examples
    --------
    >>> strokes = np.zeros(scan.data.shape, int)
    >>> strokes[66, 85:105] = 1
    >>> strokes[[30, 105], 60:130] = 2
    >>> len(nd.annotate(scan, strokes, background=2).parts)
    1
    """
    scan = load_scan(image)
    with prefix_errors(scan.name):
        return annotate_scan(scan, load_prompts(prompts, scan), Settings(kind=kind), background)


def train(
    images: File | Iterable[Image],
    labels: File | Iterable[Label],
    *,
    structures: LabelMap | None = None,
    background: int | None = None,
    model: Model | None = None,
    unlabelled: File | Iterable[Image] = (),
    **settings: Any,
) -> Model:
    """Learn every structure in some labelled scans.

    Parameters
    ----------
    images : path or list
        A folder. Or paths, `Scan` objects, or arrays (rows, columns) or (slices, rows, columns).
    labels : path or list
        A folder. Or, for each image, a path, a mask of its shape, or polygons (corners, axes) in
        pixel indices.
    structures : dict, optional
        Picks, merges and names label values, as in ``{"heart": [1, 2]}``.
    background : int, optional
        The label value of the background. Pixels that are 0 are then unlabelled, as between strokes.
    model : Model, optional
        A model to fine-tune. It keeps what it knew.
    unlabelled : path or list, optional
        More images to learn from, with no labels.
    **settings
        Any of the fields of `Settings`.

    Returns
    -------
    Model

    Examples
    --------
    >>> quick = nd.train("sample_data/pelvic-ct/images", "sample_data/pelvic-ct/labels", effort=0.1)
    >>> [structure.value for structure in quick.structures]
    [1]
    """
    return train_on_dataset(
        Dataset(images, labels, structures, background=background),
        Settings(**settings),
        base=model,
        unlabelled=unlabelled,
        workers=Workers(),
        diagnostics=Diagnostics(),
    )[0]


def fit_mrep(
    mask: Label, image: Image | None = None, *, landmarks: Sequence[Landmark] = (), legal: bool = True
) -> MaskFit:
    """Fit an m-rep to a 3D mask, or to a few outlines. It needs no training.

    Parameters
    ----------
    mask : path, Scan, (slices, rows, columns) ndarray, or list of Drawing
        All that is not 0 is the object. Outlines must be on two slices or more.
    image : path, Scan or ndarray, optional
        The image that the mask or the outlines belong to. Outlines need it.
    landmarks : list of Landmark
        Points that the boundary should pass through.
    legal : bool
        Turn it off only to see the folds that legality prevents.

    Returns
    -------
    MaskFit
        Its `mrep`; its `dice` with the mask; the `distances` (vertices,) to the mask's surface, in mm; and a
        `doubt` in words, which is empty for a good fit.

    References
    ----------
    Han et al. 2007, in CITATION.cff.

    Examples
    --------
    >>> nd.fit_mrep("sample_data/warped-ellipsoids/synthetic-ellipsoid-00.nii.gz").dice > 0.98
    True
    """
    if image is None and not isinstance(mask, str | PathLike | Scan | np.ndarray):
        raise DeformError("outlines need the image that they were drawn on")
    grid = Scan.from_array(mask) if image is None and isinstance(mask, np.ndarray) else image
    scan = load_scan(mask if grid is None else grid)  # type: ignore[arg-type]
    labels = scan if image is None else load_labels(mask, scan)
    with prefix_errors(scan.name):
        (annotation,) = merge_annotations(
            [replace(annotation, name="") for annotation in split_labels(scan, labels)]
        )
        return fit_annotation(annotation, landmarks, legal)


def evaluate(
    images: File | Iterable[Image],
    labels: File | Iterable[Label],
    *,
    structures: LabelMap | None = None,
    background: int | None = None,
    groups: File | Mapping[str, str] | None = None,
    design: Design | None = None,
    **settings: Any,
) -> EnergyEvaluation:
    """Judge each energy by how it scores perturbed copies of one structure's true shapes.

    Each case is scored by a model that was trained without it.

    Parameters
    ----------
    images : path or list
        A folder. Or paths, `Scan` objects, or arrays (rows, columns) or (slices, rows, columns).
    labels : path or list
        A folder. Or, for each image, a path, a mask of its shape, or polygons (corners, axes) in
        pixel indices.
    structures : dict, optional
        Picks, merges and names label values, as in ``{"heart": [1, 2]}``.
    background : int, optional
        As for `train`.
    groups : path or dict, optional
        The patient of each case name, or a CSV with the columns `case` and `group`. By default, the `group`
        column if `images` is a table. A patient's cases are left out together.
    design : Design, optional
        How many perturbations to make, and of what kinds.
    **settings
        Any of the fields of `Settings`.

    Returns
    -------
    EnergyEvaluation
        Its `summary()` has a row for each energy, and `best()` names the best one.

    Examples
    --------
    >>> directories = "sample_data/pelvic-ct/images", "sample_data/pelvic-ct/labels"
    >>> evaluation = nd.evaluate(*directories, design=nd.Design(count=10), effort=0.01)
    >>> evaluation.summary()[0]["energy"]
    'learned'
    """
    dataset = Dataset(images, labels, structures, background=background)
    evaluations = prepare_evaluation(dataset, design or Design(), Settings(**settings), groups, Diagnostics())
    if len(evaluations) > 1:
        raise DeformError(f"the labels hold {', '.join(evaluations)}; pick one with `structures`")
    (evaluation,) = evaluations.values()
    return run_evaluation(evaluation, Workers())


def score(
    result: File | Segmentation | Scan | Array,
    labels: Label,
    *,
    structures: LabelMap | None = None,
    tolerance: float | None = None,
    values: str | None = None,
    out: File | None = None,
) -> list[dict[str, object]]:
    """Compare a result with its labels, or a folder of results with a folder of labels.

    Parameters
    ----------
    result : path, Segmentation, Scan or ndarray
        An output folder or a folder of masks; or one result or mask.
    labels : path, Scan, ndarray or polygons
        The reference, in any form that `train` takes.
    structures : dict, optional
        Picks, merges and names label values, as in ``{"heart": [1, 2]}``.
    tolerance : float, optional
        That of surface Dice, in mm, or in pixels for a scan with no pixel size. By default 2.
    values : {"structures", "instances"}, optional
        What label values stand for. By default, as the model or the labels suggest.
    out : path, optional
        A folder for the table and the page.

    Returns
    -------
    list of dict
        For each case and structure: Dice, mean surface distance, HD95, surface Dice and volume error. For
        instances, also precision, recall and average precision.

    Examples
    --------
    >>> truth = "sample_data/pelvic-ct/labels/synthetic-pelvis-00.nii.gz"
    >>> nd.score(model.segment(scan), truth)[0]["dice"] > 0.9
    True
    """
    options = ScoringOptions(structures, tolerance, values)
    if isinstance(result, str | PathLike) and isinstance(labels, str | PathLike):
        scores = score_directory(Path(result), Path(labels), options, Workers())
        raise_failures(scores.failures)
        rows = scores.rows
    else:
        rows = score_result(result, labels, options)
    if out is not None:
        write_scores(rows, Path(out))
    return rows


def shape_study(
    labels: File | Mapping[str, File | Scan | Array],
    groups: File | Mapping[str, object] | None = None,
    *,
    variable: str | None = None,
    covariates: Sequence[str] = (),
    size: bool = True,
    sides: str = SIDES_LABELLED,
    structures: LabelMap | None = None,
    out: File | None = None,
    seed: int = 0,
    scheduler: str | None = None,
) -> ShapeStudy:
    """Study the shapes of one structure, from its labels alone.

    Parameters
    ----------
    labels : path or dict
        A folder of masks, meshes, Shapes CSV files or finished results. Or each case's name with its mask,
        which is a path, a `Scan`, or an array (rows, columns) or (slices, rows, columns).
    groups : path or dict, optional
        A CSV with the column `case`. Or each case's name with its group, or with a dict of its values. Cases
        with the same `patient` are not taken as independent.
    variable : str, optional
        The column to test, which holds groups or numbers. By default `group`.
    covariates : list of str
        Columns to allow for.
    size : bool
        Whether size counts as shape.
    sides : {"labelled", "pooled", "apart"}
        By default each label is one structure, whose mirror images are turned round. "pooled" also joins a
        left and a right label. "apart" gives the two sides of one label a study each.
    structures : dict, optional
        Picks, merges and names label values, as in ``{"heart": [1, 2]}``.
    out : path, optional
        A folder for the tables, the meshes and the page.
    seed : int
        Of the random sign flips.
    scheduler : str, optional
        The address of a Dask scheduler. By default it runs on all the cores here.

    Returns
    -------
    ShapeStudy
        The shapes, their modes, and the tests.

    Examples
    --------
    >>> groups = {f"synthetic-pelvis-0{number}": "ab"[number % 2] for number in range(4)}
    >>> study = nd.shape_study("sample_data/pelvic-ct/labels", groups, structures={"bladder": [1]})
    >>> study.comparison.p_value > 0.05
    True
    """
    options = ShapeStudyOptions(groups, variable, covariates, size, sides, structures, seed)
    annotations = load_shape_labels(labels, options, Diagnostics())
    shapes_by_structure = fit_shapes(
        annotations, options, Workers(scheduler=scheduler) if scheduler else None
    )
    if len(shapes_by_structure) > 1:
        raise DeformError(f"the labels hold {'; '.join(shapes_by_structure)}; pick one with `structures`")
    ((structure, shapes),) = shapes_by_structure.items()
    study = analyze_shapes(structure, shapes, options)
    if out is not None:
        from napari_deform.shape_analysis.shape_files import write_shape_study  # its plots are slow to import

        write_shape_study(study, Path(out))
    return study
