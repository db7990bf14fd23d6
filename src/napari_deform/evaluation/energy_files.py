"""The output files of a finished energy evaluation."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from napari_deform.evaluation.energy_evaluation import EnergyEvaluation
from napari_deform.evaluation.energy_page import write_evaluation_page
from napari_deform.io.files import write_atomically
from napari_deform.io.outputs.directory import OutputDirectory
from napari_deform.io.tables import write_table

MANIFEST_KEY = ".study"
OUTPUT_NAMES = ("summary.csv", "cases.csv", "samples.npz", "report.html")
LEADING_SUMMARY_COLUMNS = ("energy", "scale", "false_positive_pct", "correlation", "monotonicity")


def write_evaluation(evaluation: EnergyEvaluation, structure_name: str, output_directory: Path) -> None:
    """Write the tables, samples and report of `evaluation`, for `structure_name`, to `output_directory`."""
    with OutputDirectory(output_directory).stage_outputs(MANIFEST_KEY) as staging_directory:
        write_table(staging_directory / "summary.csv", evaluation.summary(), LEADING_SUMMARY_COLUMNS)
        write_table(staging_directory / "cases.csv", evaluation.get_case_rows())
        _write_samples(staging_directory / "samples.npz", evaluation)
        write_evaluation_page(staging_directory / "report.html", evaluation, structure_name)


def check_evaluation_writable(output_directory: Path) -> None:
    """Check that `output_directory` can take the outputs, before an evaluation that takes minutes."""
    OutputDirectory(output_directory).check_writable(MANIFEST_KEY, OUTPUT_NAMES)


def _write_samples(path: Path, evaluation: EnergyEvaluation) -> None:
    """Write the distances and excess energies (cases, perturbations), the perturbations and the radii."""
    case_indices = evaluation.case_indices
    arrays = {
        metric: [evaluation.compute_distances(index)[metric] for index in case_indices]
        for metric in evaluation.compute_distances(0)
    }
    for config in evaluation.energy_configs:
        arrays[str(config)] = [evaluation.excess_energies[config, index] for index in case_indices]
    arrays |= {f"perturbation_{name}": value for name, value in asdict(evaluation.perturbations).items()}
    radii = [evaluation.dataset.compute_radius(index) for index in case_indices]
    with write_atomically(path) as temp_path:
        np.savez(temp_path, allow_pickle=False, radius=radii, **arrays)
