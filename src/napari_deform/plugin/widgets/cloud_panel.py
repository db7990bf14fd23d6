"""The tab that compares energies by their perturbation clouds around the training examples."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from magicgui.widgets import Container, FloatSpinBox, SpinBox
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QWidget
from superqt.utils import signals_blocked

from napari_deform.core.progress import Progress
from napari_deform.data.annotations import Annotation
from napari_deform.editing.models import BoundModel
from napari_deform.evaluation.energy_datasets import ContourDataset, EnergyConfig
from napari_deform.evaluation.energy_evaluation import Design, EnergyEvaluation, prepare_evaluations
from napari_deform.evaluation.energy_files import write_evaluation
from napari_deform.geometry.scan import Array
from napari_deform.io.tables import read_groups
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.cloud_view import CloudView
from napari_deform.plugin.workspace import Workspace
from napari_deform.workflows.evaluate import run_evaluation
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.train import train_model, with_energy

COLUMNS = {"Mistakes, %": "false_positive_pct", "Correlation": "correlation", "Monotonicity": "monotonicity"}
HEADER_HEIGHT = 28
ROW_HEIGHT = 19  # so that all the energies are in view at once


class CloudPanel(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.jobs = workspace.jobs
        self.evaluation: EnergyEvaluation | None = None
        self.annotations: list[Annotation] = []
        self.evaluations: dict[str, EnergyEvaluation] = {}  # by structure
        self.patient_ids: dict[str, str] = {}

        self.structure_box = controls.make_combo_box([], "The structure to evaluate.")
        self.structure_box.activated.connect(self._on_structure)
        self.structure_box.hide()
        start = controls.make_button(
            "Use my labels",
            "Take the examples in the viewer, and show a first cloud.",
            self.prepare,
            "prepare",
        )
        self.table = controls.make_table(
            ["Energy", *COLUMNS],
            "Choose an energy to see its cloud.\n"
            "Mistakes, or false positives, are wrong shapes that score as well as the label.\n"
            "Correlation and monotonicity say how steadily the score worsens with the distance from it.",
        )
        self.advice = controls.make_heading("")
        self.table.itemSelectionChanged.connect(self.show_cloud)
        run = controls.make_button(
            "Score all",
            "Score every energy on every case, leaving that case out of training.",
            self.score_all,
            "evaluate",
        )
        self.use_button = controls.make_button(
            "Use the best",
            "Train the winning energy and make it the active model.",
            self.use_best,
            "use_best",
        )
        self.export_button = controls.make_button(
            "Export…", "Write the tables, the samples and an HTML report.", self.export
        )
        self.case_box = controls.make_combo_box([], "The case whose cloud is shown.")
        self.case_box.currentIndexChanged.connect(self.show_cloud)
        self.cloud_view = CloudView(workspace, self.case_box)
        save = controls.make_button("Save plot…", "Save the plot in view as PNG or SVG.", self._save_plot)
        self.results = controls.make_column(
            self.advice,
            controls.make_row(run, self.use_button),
            self.cloud_view.colour_key,
            self.table,
            self.cloud_view,
            controls.make_row(save, self.export_button),
        )
        self.results.hide()

        self.design = Container[Any](
            widgets=[
                SpinBox(
                    name="count",
                    label="perturbations",
                    value=1000,
                    min=10,
                    max=20_000,
                    tooltip="How many perturbed shapes each case gets.",
                ),
                FloatSpinBox(
                    name="rotation",
                    label="rotation, °",
                    max=90,
                    tooltip="The standard deviation of a rotation.",
                ),
                FloatSpinBox(
                    name="bump",
                    label="bumps, radii",
                    max=1,
                    step=0.05,
                    tooltip="The standard deviation of a local bump's height.",
                ),
                FloatSpinBox(
                    name="tolerance",
                    label="tolerance, radii",
                    max=1,
                    step=0.05,
                    tooltip="Shapes nearer to the truth are never false positives.",
                ),
            ]
        )
        patients = controls.make_button(
            "Patients from CSV…",
            "Read the columns case and group. A group is left out together.",
            self._load_patients,
        )
        advanced = controls.make_collapsible(
            "Advanced",
            "These apply when you next press 'Use my labels'.",
            controls.make_column(self.design.native, patients),
        )
        self.hint = controls.make_note(
            "For advanced users. An energy is the score that a fit minimises. This tab tests which one best "
            "tells right outlines from wrong ones. Label a structure in three or more images, then press "
            "'Use my labels'."
        )
        controls.fill_panel(
            self, self.hint, controls.make_row(start, self.structure_box), self.results, advanced
        )

    def prepare(self) -> None:
        with self.jobs.report_errors():
            read_annotations = self.workspace.prepare_annotations()
            design = Design(**self.design.asdict())
            prepare = partial(
                _read_and_prepare, read_annotations, design, self.workspace.settings, self.patient_ids
            )
            self.jobs.start("evaluate", Job(prepare, self._on_prepared, "Preparing"))

    def _on_prepared(self, prepared: tuple[list[Annotation], dict[str, EnergyEvaluation]]) -> None:
        self.annotations, self.evaluations = prepared
        name = self.structure_box.currentText()
        self.structure_box.clear()
        self.structure_box.addItems(list(self.evaluations))
        self.structure_box.setCurrentText(name)
        self._on_structure()

    def _on_structure(self) -> None:
        evaluation = self.evaluations[self.structure_box.currentText()]
        self.evaluation = None
        self.jobs.cancel("train folds")
        self.case_box.clear()
        self.case_box.addItems([evaluation.dataset.get_case_name(case) for case in evaluation.case_indices])
        self.cloud_view.reset(isinstance(evaluation.dataset, ContourDataset))
        active_config = self._get_active_config(evaluation)
        self.table.clearSelection()
        self._fill_table(evaluation, [{}] * len(evaluation.energy_configs))
        self.evaluation = evaluation
        self.results.show()
        self.structure_box.show()
        self.hint.hide()
        self.advice.setText(
            f"The model uses the energy '{active_config}'. Press Score all to see whether another is better."
        )
        self._select_energy(active_config)

    def _get_active_config(self, evaluation: EnergyEvaluation) -> EnergyConfig:
        """Return the energy that Train uses for the selected structure, or the nearest in `evaluation`."""
        settings = self.workspace.settings
        default = EnergyConfig(settings.energy, settings.scale)
        stored = self.workspace.models.get_energies().get(self.structure_box.currentText(), default)
        return min(
            evaluation.energy_configs, key=lambda config: (config.energy != stored.energy, config != stored)
        )

    def _fill_table(self, evaluation: EnergyEvaluation, rows: list[dict[str, Any]]) -> None:
        """Show the model's own energy first, and then the others from the best."""
        active_config = self._get_active_config(evaluation)
        pairs = sorted(
            zip(evaluation.energy_configs, rows, strict=True),
            key=lambda pair: (pair[0] != active_config, pair[1].get("false_positive_pct", 0)),
        )
        with signals_blocked(self.table):
            self.table.setRowCount(len(rows))
            for index, (config, row) in enumerate(pairs):
                self.table.setRowHeight(index, ROW_HEIGHT)
                measures = [round(row[key], 2) if key in row else "" for key in COLUMNS.values()]
                for column, value in enumerate([str(config), *measures]):
                    self.table.setItem(index, column, controls.make_read_only_item(value))
        self.table.setFixedHeight(HEADER_HEIGHT + self.table.rowHeight(0) * len(rows))
        for button in (self.use_button, self.export_button):
            button.setEnabled(bool(rows[0]))

    def _select_energy(self, config: EnergyConfig) -> None:
        self.table.clearSelection()
        self.table.setCurrentItem(self.table.findItems(str(config), Qt.MatchFlag.MatchExactly)[0])

    def score_all(self) -> None:
        if self.evaluation:
            self.jobs.cancel("train folds")
            self.jobs.start(
                "evaluate", Job(partial(_run_and_summarize, self.evaluation), self._on_scored, "Scoring")
            )

    def _on_scored(self, scored: tuple[EnergyEvaluation, list[dict[str, Any]], EnergyConfig]) -> None:
        evaluation, rows, self.best_config = scored
        self._fill_table(evaluation, rows)
        active_config = self._get_active_config(evaluation)
        if self.best_config == active_config:
            self.advice.setText(
                f"Keep the energy '{active_config}': no other tells right from wrong shapes better."
            )
        else:
            self.advice.setText(
                f"Use '{self.best_config}': it tells right from wrong shapes better than '{active_config}'."
            )
        self._select_energy(self.best_config)

    def show_cloud(self) -> None:
        names = [item.text() for item in self.table.selectedItems() if item.column() == 0]
        if self.evaluation and names and (case := self.case_box.currentIndex()) >= 0:
            config = next(config for config in self.evaluation.energy_configs if str(config) == names[0])
            self.jobs.cancel("train folds")  # the cloud gets all cores
            on_done = partial(self._on_cloud, self.evaluation, config, case)
            self.jobs.start(
                "cloud",
                Job(
                    partial(self.evaluation.compute_excess_energies, config, case),
                    on_done,
                    "Scoring the cloud",
                ),
            )

    def _on_cloud(self, evaluation: EnergyEvaluation, config: EnergyConfig, case: int, excess: Array) -> None:
        if evaluation is not self.evaluation:
            return
        self.cloud_view.show_cloud(evaluation, config, case)
        if "evaluate" not in self.jobs.running:
            self.jobs.start("train folds", Job(partial(evaluation.train_folds, case)))
        percentage = evaluation.compute_measures(config, case)["false_positive_pct"]
        self.jobs.set_status(
            f"With '{config}', {percentage:.1f}% of the wrong shapes score as well as the label of "
            f"{evaluation.dataset.get_case_name(case)}. Fewer is better."
        )

    def use_best(self) -> None:
        config = self.best_config
        name = self.structure_box.currentText()
        settings = with_energy(self.workspace.settings, config)
        train = partial(train_model, self.annotations, settings, None, (), None)
        self.jobs.start("train", Job(train, partial(self._on_trained, name, config), "Training"))

    def _on_trained(self, name: str, config: EnergyConfig, trained: Model) -> None:
        models = self.workspace.models
        model = models.model.merge(trained[name])
        models.use_trained(
            model, BoundModel.from_model(model, models.structures).structure_ids, {name: config}
        )
        self.jobs.set_status(f"The model for {name} now uses {config}.")

    def export(self, directory: Path | None = None) -> None:
        if self.evaluation and (
            directory := directory or controls.ask_for_directory(self, "Export the evaluation to")
        ):
            write = partial(write_evaluation, self.evaluation, self.structure_box.currentText(), directory)
            self.jobs.start(
                "export",
                Job(
                    lambda _: write(),
                    lambda _: self.jobs.set_status(f"Exported to {directory}."),
                    "Exporting",
                ),
            )

    def _load_patients(self) -> None:
        if path := controls.ask_to_open(self, "Read patients", "Tables (*.csv)"):
            with self.jobs.report_errors():
                self.patient_ids = read_groups(path)
                self.prepare()

    def _save_plot(self) -> None:
        with self.jobs.report_errors():
            self.cloud_view.get_current_plot().save()


def _read_and_prepare(
    read_annotations: Callable[[Progress], list[Annotation]],
    design: Design,
    settings: Settings,
    patient_ids: dict[str, str],
    progress: Progress,
) -> tuple[list[Annotation], dict[str, EnergyEvaluation]]:
    annotations = read_annotations(progress.subrange(0, 0.1))
    return annotations, prepare_evaluations(
        annotations, design, settings, patient_ids, progress.subrange(0.1, 1)
    )


def _run_and_summarize(
    evaluation: EnergyEvaluation, progress: Progress
) -> tuple[EnergyEvaluation, list[dict[str, Any]], EnergyConfig]:
    run_evaluation(evaluation, Workers(), progress)
    return evaluation, evaluation.summary(), evaluation.best()
