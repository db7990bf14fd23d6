"""The output of a shape study: its tables, its meshes and its HTML report."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.deformation.segmenter import ShapeSpace
from napari_deform.geometry.scan import Array
from napari_deform.io.files import sanitize_file_name
from napari_deform.io.outputs.directory import OutputDirectory
from napari_deform.io.outputs.pages import render_plot, write_page
from napari_deform.io.tables import write_table
from napari_deform.mrep.statistics import MRepSpace
from napari_deform.shape_analysis import shape_plots
from napari_deform.shape_analysis.permutations import PERMUTATION_COUNT, Finding
from napari_deform.shape_analysis.shape_study import ShapeStudy

MANIFEST_KEY = ".shapes"
PAGE_NAME = "shapes.html"
TABLE_NAMES = ("shapes.csv", "groups.csv")
EXPORTED_MODE_COUNT = 3
EXPORTED_MODE_SCORE = 2  # standard deviations on each side of the mean


def check_shape_study_writable(output_directory: Path) -> None:
    """Raise `DeformError` if a shape study cannot be written to `output_directory`."""
    OutputDirectory(output_directory).check_writable(MANIFEST_KEY, [PAGE_NAME, *TABLE_NAMES])


def write_shape_study(study: ShapeStudy, output_directory: Path, progress: Progress = NO_PROGRESS) -> None:
    """Write the tables, aligned shapes, modes and report of `study` to `output_directory`."""
    population = study.population
    space = population.space
    with OutputDirectory(output_directory).stage_outputs(MANIFEST_KEY) as staging_directory:
        write_table(staging_directory / "shapes.csv", study.cases())
        for index, (member, vector) in enumerate(zip(population.members, population.vectors, strict=True)):
            name = f"{index:03} {sanitize_file_name(member.name)}"
            space.export_shape(vector, staging_directory / "aligned", name)
            progress.report(0.5 * index / len(population.members))
        _export_modes(space, staging_directory / "modes")
        if study.comparison:
            write_table(staging_directory / "groups.csv", study.get_test_rows())
            space.export_map(_build_map_columns(study.comparison.findings), staging_directory, "difference")
        progress.report(0.6)
        _write_report(study, staging_directory / PAGE_NAME)


def _export_modes(space: ShapeSpace, directory: Path) -> None:
    space.export_shape(space.modes.mean, directory, "mean")
    for mode, direction in enumerate(space.modes.directions[:EXPORTED_MODE_COUNT], 1):
        for sign_name, score in (("minus", -EXPORTED_MODE_SCORE), ("plus", EXPORTED_MODE_SCORE)):
            name = f"mode_{mode}_{sign_name}_{EXPORTED_MODE_SCORE}sd"
            space.export_shape(space.modes.mean + score * direction, directory, name)


def _build_map_columns(findings: Mapping[str, Finding]) -> dict[str, Array]:
    columns = {}
    for measure, finding in findings.items():
        prefix = "" if measure == "displacement" else f"{measure}_"
        columns[measure] = finding.effects
        columns[f"{prefix}p"] = finding.p_values
        columns[f"{prefix}effect_size"] = finding.effect_sizes
    return columns


def _write_report(study: ShapeStudy, path: Path) -> None:
    population = study.population
    space = population.space
    comparison = study.comparison
    finding_plots = {}
    if comparison:
        for measure, finding in comparison.findings.items():
            title = f"{measure.capitalize()}, {study.unit}"
            finding_plots[measure] = render_plot(
                shape_plots.plot_finding, space, finding, title, size=(8, 3.2)
            )
    quality_curves = (
        population.compute_compactness(),
        population.compute_generalisation(),
        population.compute_specificity(),
    )
    groups = [row.get(comparison.variable, "") if comparison else "" for row in study.rows]
    dice_scores = [member.dice for member in population.members if member.dice is not None]
    modes_plot = render_plot(
        shape_plots.plot_modes, space, EXPORTED_MODE_COUNT, EXPORTED_MODE_SCORE, size=(8, 5.5)
    )
    write_page(
        path,
        "shapes.html",
        title=f"The shape of {study.structure}",
        study=study,
        comparison=comparison,
        is_solid=isinstance(space, MRepSpace),
        permutations=PERMUTATION_COUNT,
        dice=np.mean(dice_scores or [0]),
        maps=finding_plots,
        modes=modes_plot,
        scatter=render_plot(shape_plots.plot_case_scores, population.scores, groups, None),
        quality=render_plot(shape_plots.plot_model_quality, *quality_curves, study.unit),
    )
