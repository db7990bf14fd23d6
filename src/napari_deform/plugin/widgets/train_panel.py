"""The examples that were found, the model, and the settings of training."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from magicgui.widgets import CheckBox, ComboBox, Container, FloatSpinBox, SpinBox
from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QCursor
from qtpy.QtWidgets import QMenu, QTableWidgetItem, QWidget
from superqt.utils import qdebounced, signals_blocked

from napari_deform.completion.stroke_detection import StrokeLabelsError
from napari_deform.core.progress import Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.case import get_frame
from napari_deform.data.instances import has_instance_labels, is_unnamed
from napari_deform.data.structures import DEFAULT_NAME
from napari_deform.editing.review import tasks
from napari_deform.editing.stages import train_in_stages
from napari_deform.model.model import Model
from napari_deform.model.serialization.model_file import read_model
from napari_deform.model.settings import Settings
from napari_deform.networks.schedule import DEVICES
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.examples import LayerExample
from napari_deform.plugin.structure_actions import move_example
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.workspace import Workspace
from napari_deform.snake.energies import ENERGIES

KINDS = {"Kind of shape: automatic": None, "Contours": "snake", "M-rep": "mrep"}
VALUES = {
    "Label values: detect what they are": None,
    "Label values are structures": "structures",
    "Label values are instances of one": "instances",
}
IMAGE_COLUMN = 2
ALL_STRUCTURES = "All structures"
SEARCH_DELAY_MS = 300  # a burst of edits causes one search for examples
MODEL_FILES = "Models (*.deform)"


class TrainPanel(QWidget):
    examples_changed = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.jobs = workspace.jobs
        self._are_values_instances = False
        self.examples: list[LayerExample] = []
        self._is_training_requested = False

        self.hint = controls.make_note()
        self.table = controls.make_table(
            ["Structure", "Marked", "Image", "Layer"],
            "The examples found in the layers, with how well each m-rep matches its label.\n"
            "Untick one to leave it out.\n"
            "Double-click its image to choose another.",
        )
        self.table.setFixedHeight(112)
        self.table.itemChanged.connect(self._on_edited)
        self.table.cellDoubleClicked.connect(self._choose_image)
        self.kinds: dict[str, str | None] = {}  # as the user has chosen them, by structure
        self.kind_structure = controls.make_combo_box(
            [ALL_STRUCTURES], "The structure whose kind you choose."
        )
        self.kind_structure.activated.connect(self._show_kind)
        self.kind = controls.make_combo_box(
            KINDS, "Snakes on each slice, or one m-rep for the whole object. Then press Train."
        )
        self.kind.activated.connect(self._on_kind_selected)
        self.kind_row = controls.make_row(self.kind_structure, self.kind)
        self.values = controls.make_combo_box(
            VALUES, "Whether each label value is a structure, or one of many like objects."
        )
        self.values.currentIndexChanged.connect(self._read_settings)
        self.save_button = controls.make_button(
            "Save…", "Save the model as a .deform file. It holds no pixels.", self._save
        )
        load_button = controls.make_button(
            "Load…", "Use a model from a .deform file. Training then adds to it.", self._load
        )
        self.new_button = controls.make_button(
            "New",
            "Put the model away, so that Train starts afresh.",
            lambda: workspace.models.use(Model()),
            "new_model",
        )
        self.back_button = controls.make_button(
            "Previous",
            "Go back to the model before this one.",
            workspace.models.use_earlier,
            "previous_model",
        )
        self.model_note = controls.make_note()
        self.options = _make_options()
        self.options.changed.connect(self._read_settings)
        self.options.energy.changed.connect(lambda: workspace.models.clear_energies())
        advanced = controls.make_collapsible(
            "Advanced", "Settings that are seldom needed.", self.options.native
        )
        buttons = controls.make_row(self.save_button, load_button, self.new_button, self.back_button)
        controls.fill_panel(
            self, self.hint, self.table, self.values, self.kind_row, self.model_note, buttons, advanced
        )
        self._debounced_search = qdebounced(self._search_examples, SEARCH_DELAY_MS)
        self._pending_search: Future[None] | None = None
        workspace.sync.layers_changed.connect(self._schedule_search)
        workspace.model_changed.connect(self._describe_model)
        workspace.models.model_selected.connect(self._cancel_training_request)
        self._describe_model()
        self._show_examples([])
        self._search_examples()

    @property
    def is_search_pending(self) -> bool:
        return self._pending_search is not None and not self._pending_search.done()

    def _read_settings(self) -> None:
        self.workspace.settings = Settings(
            kind=self._get_selected_kinds(),
            values=VALUES[self.values.currentText()],
            device=self.options.device.value or None,
            **{
                name: self.options[name].value
                for name in ("energy", "scale", "stiffness", "spline", "effort", "seed")
            },
        )

    def _get_structure_names(self) -> list[str]:
        return [self.kind_structure.itemText(index) for index in range(1, self.kind_structure.count())]

    def _show_kind(self) -> None:
        self.kind.setCurrentIndex(
            list(KINDS.values()).index(self.kinds.get(self.kind_structure.currentText()))
        )

    def _on_kind_selected(self) -> None:
        structure_name = self.kind_structure.currentText()
        kind = KINDS[self.kind.currentText()]
        self.kinds = (
            {ALL_STRUCTURES: kind}
            if structure_name == ALL_STRUCTURES
            else self.kinds | {structure_name: kind}
        )
        self._read_settings()

    def _get_selected_kinds(self) -> str | dict[str, str] | None:
        if self.kind_row.isHidden():
            return None
        if set(self.kinds) <= {ALL_STRUCTURES}:
            return self.kinds.get(ALL_STRUCTURES)
        return {
            name: kind
            for name in self._get_structure_names()
            if (kind := self.kinds.get(name, self.kinds.get(ALL_STRUCTURES)))
        }

    def train(self) -> None:
        self._train_after_edits("Training", "Trained.")

    def retrain(self) -> None:
        """Learn from newly accepted examples."""
        if self.options.retraining.value and self.workspace.model.is_trained:
            self._train_after_edits(
                "Learning from the accepted shapes", "The model now includes the accepted shapes."
            )

    def count_examples(self) -> int:
        """Return the number of images or frames among the layers, and of cases in the review."""
        annotations = [
            example.annotation
            for example in self.examples
            if example.key not in self.workspace.excluded_examples
        ]
        frames = {
            (annotation.scan, get_frame(plane, annotation.scan))
            for annotation in annotations
            for plane in annotation.planes
        }
        review = self.workspace.review
        return len(frames) + (tasks.count_examples(review) if review else 0)

    def _train_after_edits(self, title: str, done_message: str) -> None:
        self._is_training_requested = True
        self.workspace.sync.call_when_current(partial(self._start_training, title, done_message))

    def _cancel_training_request(self) -> None:
        self._is_training_requested = False  # or it would replace the model that the user has just chosen

    def _start_training(self, title: str, done_message: str) -> None:
        if not self._is_training_requested:
            return
        self._is_training_requested = False
        workspace = self.workspace
        models = workspace.models
        read_annotations = workspace.prepare_annotations()
        train = partial(
            train_in_stages,
            settings=workspace.settings,
            energies=models.get_energies(),
            base=models.base,
            current=models.model if models.model.is_trained else None,
            unlabelled=tasks.get_unlabelled_cases(workspace.review) if workspace.review else (),
        )
        # A structure may be renamed while training runs.
        structure_ids = models.structures.get_ids_by_name()

        def read_and_train(progress: Progress) -> Model | StrokeLabelsError:
            try:
                annotations = read_annotations(progress.subrange(0, 0.01))
            except StrokeLabelsError as error:
                return error
            return train(annotations, progress=progress)

        def use_stage(model: Model) -> None:
            if isinstance(model, Model):  # other previews are shapes
                models.use_trained(model, structure_ids)
                self.jobs.set_status(
                    f"The {model.stage} model is ready, so you can press Fit. Training goes on."
                )

        def use_final(model: Model | StrokeLabelsError) -> None:
            if isinstance(model, StrokeLabelsError):
                self._ask_about_strokes(model.names)
                return
            models.use_trained(model, structure_ids)
            self._show_examples(self.examples)
            self.jobs.set_status(
                " ".join([done_message, *models.model.describe_quality()]), is_warning=bool(model.suspects)
            )

        self.jobs.start("train", Job(read_and_train, use_final, title, use_stage))

    def _ask_about_strokes(self, names: Sequence[str]) -> None:
        choices = {f"Strokes, and {name} is the background": name for name in reversed(names)}
        choices["Whole shapes, to be learned as they are"] = ""
        question = "These labels look like brush strokes. What are they?"
        if choice := controls.ask_to_choose(self, question, list(choices)):
            self.workspace.set_stroke_background(choices[choice])
            self.train()
        else:
            self.jobs.set_status("Not trained. Strokes need some on the background too.", is_warning=True)

    def _schedule_search(self) -> None:
        self._pending_search = self._debounced_search()

    def _search_examples(self) -> None:
        with self.jobs.report_errors():
            read_examples = self.workspace.prepare_layer_examples()
            self.jobs.start(
                "search", Job(partial(_read_and_classify, read_examples), self._show_search_result)
            )

    def _show_search_result(self, result: tuple[list[LayerExample], bool]) -> None:
        examples, self._are_values_instances = result
        self._show_examples(examples)

    def list_structure_annotations(self) -> list[Annotation]:
        """Return the examples' annotations, with those that are instances under their structure's name."""
        label_mode = self.workspace.settings.values
        are_instances = label_mode == "instances" or (label_mode is None and self._are_values_instances)
        return [
            replace(example.annotation, name=DEFAULT_NAME, value=1)
            if are_instances and is_unnamed(example.annotation)
            else example.annotation
            for example in self.examples
        ]

    def _show_examples(self, examples: list[LayerExample]) -> None:
        self.examples = examples
        review = self.workspace.review
        review_count = tasks.count_examples(review) if review else 0
        self.hint.setText(
            f"Labelled or accepted cases in the review: {review_count}."
            if review_count
            else "No labelled or accepted cases are open to train on."
        )
        self.hint.setVisible(not examples or bool(review_count))
        self.table.setVisible(bool(examples))
        self._update_choices()
        self._read_settings()
        with signals_blocked(self.table):
            self._fill_table()
        self.examples_changed.emit()

    def _fill_table(self) -> None:
        fit_summaries = {
            (segmenter.structure.name, shape.scan.name): shape.format_summary()
            for segmenter in self.workspace.model.segmenters
            for shape in segmenter.training_shapes
        }
        self.table.setRowCount(len(self.examples))
        for row, example in enumerate(self.examples):
            annotation = example.annotation
            item = controls.make_read_only_item(annotation.name)
            is_excluded = example.key in self.workspace.excluded_examples
            item.setCheckState(Qt.CheckState.Unchecked if is_excluded else Qt.CheckState.Checked)
            self.table.setItem(row, 0, item)
            summary = (
                fit_summaries.get((annotation.name, annotation.scan.name)) or annotation.describe_extent()
            )
            for column, text in enumerate((summary, annotation.scan.name, example.layer_name), 1):
                self.table.setItem(row, column, controls.make_read_only_item(text))

    def _on_edited(self, item: QTableWidgetItem) -> None:
        example = self.examples[item.row()]
        self.workspace.excluded_examples.discard(example.key)
        if item.checkState() == Qt.CheckState.Unchecked:
            self.workspace.excluded_examples.add(example.key)
        self.examples_changed.emit()

    def _choose_image(self, row: int, column: int) -> None:
        if column == IMAGE_COLUMN:
            self.image_menu = QMenu(self)
            example = self.examples[row]
            for image in scans.list_images(self.workspace.viewer):
                move = partial(move_example, self.workspace, example, scans.get_layer_id(image))
                self.image_menu.addAction(image.name.replace("&", "&&"), move)
            self.image_menu.popup(QCursor.pos())

    def _update_choices(self) -> None:
        """Show only the choices that the examples leave open."""
        annotations = [example.annotation for example in self.examples]
        model = self.workspace.model
        review = self.workspace.review
        names = [annotation.name for annotation in annotations]
        names += [
            segmenter.structure.name for segmenter in model.segmenters if segmenter.training_shapes and review
        ]
        structure_name = self.kind_structure.currentText()
        self.kind_structure.clear()
        self.kind_structure.addItems([ALL_STRUCTURES, *dict.fromkeys(names)])
        self.kind_structure.setCurrentText(structure_name)
        self._show_kind()
        are_volumes = [annotation.scan.is_volume for annotation in annotations] + [
            image.ndim == 3 for image in scans.list_images(self.workspace.viewer) if review
        ]
        self.kind_row.setVisible(any(are_volumes))
        self.values.setVisible(
            bool(review) or len({annotation.name for annotation in annotations if is_unnamed(annotation)}) > 1
        )

    def _describe_model(self) -> None:
        model = self.workspace.model
        noun = "structures" if len(model.structures) > 1 else "structure"
        lines = [
            f"The model has {len(model.structures)} {noun}.",
            *model.notes,
            *model.describe_quality(),
        ]
        self.model_note.setText(
            "\n".join(lines) if model.is_trained else "No model yet: Fit follows plain edges."
        )
        self.save_button.setEnabled(model.is_trained)
        self.new_button.setEnabled(model.is_trained)
        self.back_button.setEnabled(self.workspace.models.has_earlier)

    def _save(self) -> None:
        if path := controls.ask_to_save(self, "Save the model", "model.deform", MODEL_FILES):
            with self.jobs.report_errors():
                self.workspace.model.save(path)
                self.jobs.set_status(f"Saved {path.name}.")

    def _load(self) -> None:
        if path := controls.ask_to_open(self, "Load a model", MODEL_FILES):
            with self.jobs.report_errors():
                self.workspace.load_model(Model(read_model(path)))
                self.jobs.set_status(f"Loaded {path.name}.")


def _make_options() -> Container:
    defaults = Settings()
    classic = "of a classic energy"
    return Container(
        widgets=[
            ComboBox(
                name="energy",
                choices=["learned", *ENERGIES, "quantile"],
                tooltip="What a shape seeks. Learned is the most accurate; quantile is for 3D shapes.",
            ),
            FloatSpinBox(
                name="scale",
                label="blur",
                value=defaults.scale,
                min=0.5,
                max=32,
                tooltip=f"The final blur {classic}, in pixels.",
            ),
            FloatSpinBox(
                name="stiffness",
                value=defaults.stiffness,
                max=100,
                tooltip=f"The weight of bending, against that {classic}.",
            ),
            CheckBox(
                name="spline",
                value=defaults.spline,
                tooltip="A classic snake is a cubic spline, or else a polyline.",
            ),
            FloatSpinBox(
                name="effort",
                value=defaults.effort,
                min=0.01,
                max=20,
                step=0.05,
                tooltip="Multiplies the length of the networks' training.",
            ),
            SpinBox(name="seed", max=9999, tooltip="The same seed gives the same model."),
            ComboBox(
                name="device",
                choices=[("automatic", ""), *((name, name) for name in DEVICES)],
                tooltip="Where the networks train: the processor, or an NVIDIA or Apple GPU.",
            ),
            CheckBox(
                name="retraining",
                text="retrain on accept",
                value=True,
                tooltip="Train again in the background after each Accept.",
            ),
        ]
    )


def _read_and_classify(
    read_examples: Callable[[Progress], list[LayerExample]], progress: Progress
) -> tuple[list[LayerExample], bool]:
    """Return the examples, and whether their label values look like instances."""
    examples = read_examples(progress)
    return examples, has_instance_labels([example.annotation for example in examples])
