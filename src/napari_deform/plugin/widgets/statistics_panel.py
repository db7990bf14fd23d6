"""The tab for a shape study: of a model's cases, of Labels layers, or of a directory."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Labels
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLineEdit, QTableWidgetItem, QTabWidget, QWidget
from superqt import QLabeledDoubleSlider
from superqt.utils import qdebounced

from napari_deform.core.progress import Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.fits import Shape
from napari_deform.deformation.segmenter import TrainingShape
from napari_deform.editing.review.tasks import read_annotations
from napari_deform.geometry.scan import Array
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.overlays.colouring import BLUE_TO_RED
from napari_deform.plugin.overlays.population import show_finding, show_shape, show_training_shape
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.colour_key import ColourKey
from napari_deform.plugin.widgets.plot import Plot
from napari_deform.plugin.workspace import Workspace
from napari_deform.shape_analysis import shape_plots
from napari_deform.shape_analysis.correspondence import SIDES
from napari_deform.shape_analysis.permutations import SIGNIFICANCE_LEVEL
from napari_deform.shape_analysis.population import Population
from napari_deform.shape_analysis.shape_files import PAGE_NAME, write_shape_study
from napari_deform.shape_analysis.shape_study import ShapeStudy
from napari_deform.shape_analysis.variables import GROUP_COLUMN, PATIENT_COLUMNS, CaseTable
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.shape_study import ShapeStudyOptions, fit_shapes, load_shape_labels

MODE_COUNT = 4
QUALITY_TEXT = (
    "Compactness is how much of the variation the first modes explain; higher is better. Generalisation "
    "is how far they miss a new case, and specificity how far their random shapes are from real ones; "
    "lower is better."
)
MODES_TEXT = (
    "The white outline is this structure's mean shape over all cases. Drag a slider to see one of the main "
    "ways in which the cases differ from it."
)
MODEL_TEXT = (
    "A grey slider needs more cases than this model was trained on. To plot or compare cases, "
    "open their labels with the buttons above."
)
DIFFERENCE_LABELS = ("Inward", "The same", "Outward")
type ShapesByStructure = dict[str, Sequence[TrainingShape]]


class StatisticsPanel(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.jobs = workspace.jobs
        # The model whose shapes are shown, or None once the user has loaded other shapes.
        self._source_model: object = object()
        self.viewer = self.workspace.viewer
        self.shapes: ShapesByStructure = {}
        self.study: ShapeStudy | None = None
        self.table = CaseTable()
        self.hint = controls.make_note("How a structure's shape varies between cases. Take the cases from:")
        sources = controls.make_row(
            controls.make_button(
                "Layers", "Study the Labels layers, each as a case.", self.analyze_layers, "study_layers"
            ),
            controls.make_button(
                "Folder…", "Study a folder of masks, outlines or finished results.", self.analyze_directory
            ),
            controls.make_button(
                "Review", "Study the review's labelled and accepted cases.", self.analyze_review
            ),
        )
        self.with_size = controls.make_check_box(
            "Include size", "Untick to scale all the shapes to one size.", True
        )
        self.with_size.toggled.connect(self._on_structure)
        self.sides = controls.make_combo_box(
            [f"Left and right {choice}" for choice in ("as labelled", *SIDES[1:])],
            "For the next study. Pooled joins a left and a right label.\n"
            "Apart splits a label that holds both sides.",
        )
        self.structure = controls.make_combo_box([], "The structure whose shapes are shown.")
        self.structure.activated.connect(self._on_structure)
        self._show_mode_later = qdebounced(self._show_mode, 0)  # a drag is faster than drawing a surface
        self.sliders = [self._make_slider(mode) for mode in range(1, MODE_COUNT + 1)]
        modes = controls.make_form({f"Mode {mode}": slider for mode, slider in enumerate(self.sliders, 1)})
        mean = controls.make_button(
            "Mean shape", "Set every mode to 0 and show the shape.", self._reset_modes, "mean"
        )
        self.model_note = controls.make_note(MODEL_TEXT)
        self.colour_key = ColourKey()
        self.colour_key.hide()
        self.modes = controls.make_column(
            controls.make_note(MODES_TEXT), controls.make_row(self.structure, mean), modes, self.colour_key
        )

        self.scatter = Plot(self.viewer, "The cases on the first two modes. Click one to open it.")
        self.scatter.on_pick = self.open_case
        self.quality = Plot(self.viewer, "How well the modes describe this structure.")
        self.groups = controls.make_table(["Case", "Group"], "Type a group for each case, or load a table.")
        self.variable = controls.make_combo_box(
            [GROUP_COLUMN], "The column to test. It holds groups, or numbers such as age."
        )
        self.variable.activated.connect(self._show_table)
        self.covariates = controls.set_tooltip(
            QLineEdit(), "Columns of the table to allow for, with commas between them."
        )
        self.covariates.setPlaceholderText("Covariates")
        self.measure = controls.make_combo_box([], "The measure whose difference is shown.")
        self.measure.activated.connect(self._show_finding)
        load = controls.make_button(
            "Table…", "Read a CSV with the column case, and group or other variables.", self.load_groups
        )
        compare = controls.make_button(
            "Compare",
            "Test whether the shapes depend on the variable, and show where.",
            self.compare,
            "compare",
        )
        test_rows = (
            controls.make_row(load, self.variable, self.covariates),
            controls.make_row(compare, self.measure),
        )
        self.tabs = QTabWidget()
        self.tabs.addTab(self.scatter, "Cases")
        self.tabs.addTab(controls.make_column(controls.make_note(QUALITY_TEXT), self.quality), "Quality")
        self.tabs.addTab(controls.make_column(*test_rows, self.groups), "Groups")
        save = controls.make_button("Save plot…", "Save the plot in view as PNG or SVG.", self._save_plot)
        export = controls.make_button(
            "Export…", "Write the tables, the meshes and a page with the method.", self.export
        )
        self.cases = controls.make_column(controls.make_row(save, export), self.tabs)
        controls.fill_panel(
            self,
            self.hint,
            sources,
            controls.make_row(self.with_size, self.sides),
            self.modes,
            self.model_note,
            self.cases,
        )
        self.workspace.model_changed.connect(self._on_model)

    def showEvent(self, event: Any) -> None:
        self._on_model()
        self._show_mode_later()

    def _make_slider(self, mode: int) -> QLabeledDoubleSlider:
        slider = QLabeledDoubleSlider(Qt.Orientation.Horizontal)
        slider.setRange(-3, 3)
        slider.setDecimals(1)
        slider.valueChanged.connect(lambda: self._show_mode_later())
        return controls.set_tooltip(slider, f"The score on mode {mode}, in standard deviations.")

    def analyze_layers(self) -> None:
        layers = [
            layer
            for layer in self.viewer.layers
            if isinstance(layer, Labels) and scans.ROLE not in layer.metadata
        ]
        masks = {layer.name: scans.to_scan(layer) for layer in layers}
        self._start_fitting(partial(load_shape_labels, masks, ShapeStudyOptions(), Diagnostics()))

    def analyze_directory(self, directory: Path | None = None) -> None:
        if directory := directory or controls.ask_for_directory(self, "Study the labels in"):
            self._start_fitting(partial(load_shape_labels, directory, ShapeStudyOptions(), Diagnostics()))

    def analyze_review(self) -> None:
        if review := self.workspace.review:
            self._start_fitting(partial(read_annotations, review))
        else:
            self.jobs.set_status("Open a folder on the Cases tab first.", is_warning=True)

    def _start_fitting(self, load_annotations: Callable[[Progress], list[Annotation]]) -> None:
        options = ShapeStudyOptions(sides=SIDES[self.sides.currentIndex()])

        def load_and_fit(progress: Progress) -> dict[str, list[TrainingShape]]:
            annotations = load_annotations(progress.subrange(0, 0.1))
            return fit_shapes(annotations, options, progress=progress.subrange(0.1, 1))

        self.jobs.start("analyse", Job(load_and_fit, self._set_shapes, "Fitting"))

    def _on_model(self) -> None:
        """A model's shapes are shown until the user studies others."""
        model = self.workspace.model
        if self.isVisible() and self._source_model is not model and self._source_model is not None:
            self._set_shapes(
                {
                    segmenter.structure.name: segmenter.training_shapes
                    for segmenter in model.segmenters
                    if segmenter.shape_space
                }
            )
            self._source_model = model

    def _set_shapes(self, shapes: ShapesByStructure) -> None:
        self.shapes = shapes
        self._source_model = None
        self.structure.clear()
        self.structure.addItems(list(shapes))
        self.modes.setVisible(bool(shapes))
        self._on_structure()

    def _get_shape_space(self) -> Any:
        """Return the space with all modes if the cases are loaded, or else the one that the model keeps."""
        stored_spaces = {
            segmenter.structure.name: segmenter.shape_space for segmenter in self.workspace.model.segmenters
        }
        return self.study.population.space if self.study else stored_spaces.get(self.structure.currentText())

    def _enable_sliders(self) -> None:
        count = len(space.modes.directions) if (space := self._get_shape_space()) else 0
        for index, slider in enumerate(self.sliders):
            slider.setEnabled(index < count)

    def _on_structure(self) -> None:
        self.study = None
        self.cases.hide()
        self.measure.clear()
        self._enable_sliders()
        self.model_note.setVisible(bool(self.shapes) and not self.shapes[self.structure.currentText()])
        if shapes := self.shapes.get(self.structure.currentText()):
            self.jobs.start(
                "analyse",
                Job(
                    partial(_analyze_population, shapes, self.with_size.isChecked()),
                    self._on_analysed,
                    "Analysing",
                ),
            )
        elif self.shapes:
            self._show_mode_later()

    def _on_analysed(self, analysis: tuple[Population, Array, Array, Array]) -> None:
        population, compactness, generalisation, specificity = analysis
        study = ShapeStudy(self.structure.currentText(), population, self.table)
        self.study = study
        self._enable_sliders()
        self.quality.show_figure(
            lambda figure: shape_plots.plot_model_quality(
                figure, compactness, generalisation, specificity, study.unit
            )
        )
        self._show_table()
        self.cases.show()
        self._show_mode_later()
        self.jobs.set_status(
            " ".join(["Move a slider to walk along a mode, or click a case to open it.", *study.get_notes()])
        )

    def _show_table(self) -> None:
        assert self.study is not None
        shapes = self.study.population.members
        variable = self.variable.currentText()
        self.groups.setRowCount(len(shapes))
        self.groups.setHorizontalHeaderLabels(["Case", variable.capitalize()])
        for index, shape in enumerate(shapes):
            self.groups.setItem(index, 0, controls.make_read_only_item(shape.name))
            value = self.table.find_row(shape.name, shape.scan.name).get(variable, "")
            self.groups.setItem(index, 1, QTableWidgetItem(value))
        self._show_cases(None)

    def _get_typed_values(self) -> list[str]:
        return [
            item.text().strip() if (item := self.groups.item(row, 1)) else ""
            for row in range(self.groups.rowCount())
        ]

    def _show_cases(self, selected_index: int | None) -> None:
        assert self.study is not None
        groups = self._get_typed_values()
        scores = self.study.population.scores
        self.scatter.show_figure(
            lambda figure: shape_plots.plot_case_scores(figure, scores, groups, selected_index), scores[:, :2]
        )

    def open_case(self, index: int) -> None:
        assert self.study is not None
        shape = self.study.population.members[index]
        show_training_shape(self.workspace.mreps, shape)
        self._show_cases(index)
        self.jobs.set_status(f"{shape.name} {shape.format_summary()}")

    def _reset_modes(self) -> None:
        for slider in self.sliders:
            slider.setValue(0)
        self._show_mode_later()

    def _show_mode(self) -> None:
        if space := self._get_shape_space():
            scores = np.array([slider.value() for slider in self.sliders])[: len(space.modes.directions)]
            vector = space.modes.reconstruct(scores)  # making its shape legal can take a moment
            displacements = space.compute_differences(vector)["displacement"]
            # The colours span the largest displacement, which for the mean is only rounding error.
            show = partial(self._show_mode_shape, displacements if scores.any() else 0 * displacements)
            self.jobs.start("mode", Job(lambda _: space.to_shape(vector), show))

    def _show_mode_shape(self, displacements: Array, shape: Shape) -> None:
        if not self.isVisible():
            return
        show_shape(self.workspace.mreps, shape, displacements, "displacement", self._locate_structure())
        self.colour_key.show_colours("The shape in view, against the mean:", BLUE_TO_RED, DIFFERENCE_LABELS)

    def _locate_structure(self) -> Array | None:
        """Return the centre, in indices, of the chosen structure's largest shape in the case in view."""
        view = self.workspace.sync.find_active_view()
        structure_id = self.workspace.structures.find_by_name(self.structure.currentText())
        return view.document.locate_largest_shape(structure_id) if view and structure_id else None

    def load_groups(self, path: Path | None = None) -> None:
        if self.study and (
            path := path or controls.ask_to_open(self, "Read a table of cases", "Tables (*.csv)")
        ):
            with self.jobs.report_errors():
                self.table = CaseTable.read(path)
                columns = [name for name in self.table.columns if name not in PATIENT_COLUMNS]
                columns = columns or [GROUP_COLUMN]
                self.variable.clear()
                self.variable.addItems(sorted(columns, key=lambda name: name != GROUP_COLUMN))
                self._show_table()

    def compare(self) -> None:
        if study := self.study:
            variable = self.variable.currentText()
            shapes = study.population.members
            typed_rows = {
                shape.name: {**self.table.find_row(shape.name, shape.scan.name), variable: value}
                for shape, value in zip(shapes, self._get_typed_values(), strict=True)
            }
            self.table = CaseTable({**self.table.rows, **CaseTable.from_mapping(typed_rows).rows})
            covariates = [name.strip() for name in self.covariates.text().split(",") if name.strip()]
            compare = partial(
                ShapeStudy.from_population,
                study.structure,
                study.population,
                self.table,
                variable,
                covariates,
            )
            self.jobs.start("analyse", Job(lambda _: compare(), self._on_compared, "Comparing"))

    def _on_compared(self, study: ShapeStudy) -> None:
        assert study.comparison is not None
        self.study = study
        self.measure.clear()
        self.measure.addItems(list(study.comparison.findings))
        self._show_cases(None)
        self._show_finding()

    def _show_finding(self) -> None:
        assert self.study is not None and self.study.comparison is not None
        comparison = self.study.comparison
        measure = self.measure.currentText()
        finding = comparison.findings[measure]
        title = f"{measure}, {self.study.unit}: {comparison.direction}"
        show_finding(self.workspace.mreps, self.study.population.space, finding, title)
        self.colour_key.show_colours(
            f"Where it differs; {title}", BLUE_TO_RED, ("Less", "No finding", "More")
        )
        self.jobs.set_status(
            f"Overall p = {comparison.p_value:.4f}. For {measure}, p = {finding.p_value:.4f}, and "
            f"{np.mean(finding.p_values < SIGNIFICANCE_LEVEL):.1%} of the boundary differs after correction: "
            f"{comparison.direction}, red if outward or thicker."
        )

    def export(self, directory: Path | None = None) -> None:
        if self.study and (directory := directory or controls.ask_for_directory(self, "Export the study to")):
            write = partial(write_shape_study, self.study, directory)
            self.jobs.start(
                "export",
                Job(write, lambda _: self.jobs.set_status(f"Wrote {directory / PAGE_NAME}."), "Exporting"),
            )

    def _save_plot(self) -> None:
        with self.jobs.report_errors():
            (self.quality if self.quality.isVisible() else self.scatter).save()


def _analyze_population(
    shapes: Sequence[TrainingShape], size: bool, progress: Progress
) -> tuple[Population, Array, Array, Array]:
    """Return the population of `shapes`, with its compactness, generalisation and specificity."""
    population = Population(shapes, size)
    progress.report(0.3)
    generalisation = population.compute_generalisation()
    progress.report(0.6)
    return population, population.compute_compactness(), generalisation, population.compute_specificity()
