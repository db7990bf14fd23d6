"""The CSV tables and the HTML report of segmentation scores."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from napari_deform.evaluation.scores import Row
from napari_deform.io.outputs.directory import OutputDirectory
from napari_deform.io.outputs.pages import render_plot, write_page
from napari_deform.io.tables import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METRIC_TITLES = {
    "dice": "Dice",
    "mean_distance": "Mean surface distance",
    "hd95": "HD95",
    "surface_dice": "Surface Dice",
    "precision": "Precision",
    "recall": "Recall",
    "average_precision": "Average precision",
    "area_error": "Area error",
    "volume_error": "Volume error",
}
UNIT_SUFFIXES = {"": "", "_mm": ", mm", "_px": ", px", "_pct": ", %"}  # of a column name, and of its title


def write_scores(rows: Sequence[Row], output_directory: Path) -> None:
    """Write the score `rows`, their summary and a report to `output_directory`."""
    titles = _get_column_titles(rows)
    rows_by_structure = group_by_structure(rows)
    plot_size = (5, 1.2 + 0.4 * len(rows_by_structure))
    plots = [
        render_plot(_plot_metric_boxplots, rows_by_structure, column, title, size=plot_size)
        for column, title in titles.items()
    ]
    dice_pairs = [(row["expected_dice"], row["dice"]) for row in rows if "expected_dice" in row]
    if dice_pairs:
        plots.append(render_plot(_plot_dice_calibration, np.array(dice_pairs, float)))
    summary = summarize_scores(rows)
    with OutputDirectory(output_directory).stage_outputs(".scores") as staging_directory:
        write_table(staging_directory / "scores.csv", rows, ("case", "structure", "outcome"))
        write_table(staging_directory / "score_summary.csv", summary)
        write_page(
            staging_directory / "scores.html",
            "scores.html",
            title="Results against their labels",
            titles=titles,
            summary=summary,
            rows=sorted(rows, key=lambda row: float(str(row["dice"]))),
            plots=plots,
        )


def group_by_structure(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Return `rows` grouped by structure name."""
    rows_by_structure = defaultdict(list)
    for row in rows:
        rows_by_structure[str(row["structure"])].append(row)
    return rows_by_structure


def summarize_scores(rows: Sequence[Row]) -> list[Row]:
    """Return each structure's means over `rows`. A missed case counts in both Dice metrics, not distances."""
    summary = []
    for name, structure_rows in group_by_structure(rows).items():
        outcome_counts = Counter(row["outcome"] for row in structure_rows)
        summary_row: Row = {
            "structure": name,
            "cases": len(structure_rows),
            "missed": outcome_counts["missed"],
        }
        for column in _get_column_titles(structure_rows):
            values = _get_column_values(structure_rows, column)
            if values:
                summary_row[column] = float(np.mean(values))
        summary.append(summary_row)
    return summary


def _get_column_titles(rows: Sequence[Row]) -> dict[str, str]:
    """Return the title of each metric column that occurs in `rows`."""
    columns = {column for row in rows for column in row}
    return {
        metric + column_suffix: title + title_suffix
        for metric, title in METRIC_TITLES.items()
        for column_suffix, title_suffix in UNIT_SUFFIXES.items()
        if metric + column_suffix in columns
    }


def _get_column_values(rows: Sequence[Row], column: str) -> list[float]:
    cells = (row.get(column) for row in rows)
    return [cell for cell in cells if isinstance(cell, float)]


def _plot_metric_boxplots(
    figure: Figure, rows_by_structure: dict[str, list[Row]], column: str, title: str
) -> None:
    axes = figure.subplots()
    structure_values = [_get_column_values(rows, column) for rows in rows_by_structure.values()]
    axes.boxplot(structure_values, orientation="horizontal", showfliers=False, widths=0.6)
    for position, values in enumerate(structure_values, 1):
        jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(values))
        axes.plot(values, position + jitter, ".", color="#1c7ed6")
    axes.set_yticks(range(1, len(structure_values) + 1), list(rows_by_structure), parse_math=False)
    axes.set(xlabel=title, ylim=(len(structure_values) + 0.5, 0.5))


def _plot_dice_calibration(figure: Figure, dice_pairs: np.ndarray) -> None:
    """Plot true against expected Dice, from `dice_pairs` (rows, 2) with the expected value first."""
    axes = figure.subplots()
    axes.plot([dice_pairs.min(), 1], [dice_pairs.min(), 1], color="#adb5bd")
    axes.plot(*dice_pairs.T, ".", color="#1c7ed6")
    axes.set(xlabel="Expected Dice", ylabel="Dice")
