"""The HTML report of an energy evaluation."""

from pathlib import Path

from napari_deform.evaluation import energy_plots
from napari_deform.evaluation.energy_datasets import ContourDataset, EnergyConfig
from napari_deform.evaluation.energy_evaluation import EnergyEvaluation
from napari_deform.io.outputs.pages import render_plot, write_page

Section = tuple[str, list[tuple[str, str]]]  # a heading, and each figure's caption and data URL


def write_evaluation_page(path: Path, evaluation: EnergyEvaluation, structure_name: str) -> None:
    """Write the report of `evaluation`, for the structure `structure_name`, to `path`."""
    best_config = evaluation.best()
    ranked_cases = sorted(
        evaluation.case_indices,
        key=lambda index: evaluation.compute_measures(best_config, index)["false_positive_pct"],
    )
    sections = [
        _build_ranking_section(evaluation),
        _build_case_section("A typical case", evaluation, best_config, ranked_cases[len(ranked_cases) // 2]),
        _build_case_section("The worst case", evaluation, best_config, ranked_cases[-1]),
    ]
    if isinstance(evaluation.dataset, ContourDataset):
        sections.append(_build_feature_section(evaluation.dataset, best_config.scale or 2))
    write_page(
        path,
        "study.html",
        title=f"Energy evaluation of structure {structure_name}",
        cases=len(evaluation.case_indices),
        count=evaluation.design.count,
        best=str(best_config),
        rows=list(zip(map(str, evaluation.energy_configs), evaluation.summary(), strict=True)),
        sections=sections,
    )


def _build_ranking_section(evaluation: EnergyEvaluation) -> Section:
    size = (9, 1 + 0.25 * len(evaluation.energy_configs))
    return "All energies", [("", render_plot(energy_plots.plot_ranking, evaluation, size=size))]


def _build_case_section(
    heading: str, evaluation: EnergyEvaluation, config: EnergyConfig, case_index: int
) -> Section:
    scatter_url = render_plot(energy_plots.plot_energy_scatter, evaluation, config, case_index)
    figures = [("Distance against energy", scatter_url)]
    if isinstance(evaluation.dataset, ContourDataset):
        cloud_url = render_plot(energy_plots.plot_cloud, evaluation, config, case_index)
        figures.append(("The cloud: truth in cyan, false positives in red", cloud_url))
    return f"{heading}: {evaluation.dataset.get_case_name(case_index)}", figures


def _build_feature_section(dataset: ContourDataset, scale: float) -> Section:
    figures = [
        ("Each sector's mean and spread", render_plot(energy_plots.plot_sectors, dataset, scale)),
        ("Features and their Gaussians", render_plot(energy_plots.plot_histograms, dataset, scale)),
    ]
    return f"The true boundaries, at a blur of {scale:g} pixels", figures
