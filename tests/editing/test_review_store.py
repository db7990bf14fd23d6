"""Saving a review: reopening, concurrent windows, failed writes and killed processes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.data.case import Origin, Status, Verdict
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.commands.verdicts import Accept, Reject
from napari_deform.editing.document import Change
from napari_deform.editing.review import tasks
from napari_deform.editing.review.save_queue import ConflictError
from napari_deform.editing.review.store import Review
from napari_deform.geometry import curves
from napari_deform.io.formats.shapes_csv import write_drawings
from napari_deform.snake.shape import Contours
from napari_deform.workflows.batch import run_batch
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.segment import make_segment_job

DISC = np.hypot(*(np.indices((60, 90)) - 30)) < 10
SCAN = nd.Scan.from_array([200 * DISC.astype(np.uint8)] * 3, (4, 1, 1))


def make_circle(column, radius):
    """Return a circle centred at row 30 and `column`."""
    return curves.make_ellipse(np.array([30.0, column]), *radius * np.eye(2), 40)


def add_circle(builder, name, slice_index, column, origin=Origin.MODEL, has_hole=False, instance=1):
    """Add a circle of the structure `name` to `builder`, and return the new shape."""
    structures = builder.document.structures
    structure_id = structures.register(nd.Structure(name))
    rings = [make_circle(column, 10)]
    if has_hole:
        rings.append(make_circle(column, 5)[::-1])
    geometry = Contours((tuple(rings),), (slice_index, None, None))
    fit = nd.Fit.from_drawn_shape(structures[structure_id], geometry, instance)
    return builder.add(structure_id, fit, origin)


def get_circles(document, shapes=None):
    """Return the structure name, slice index and centre column of `shapes`, by default of all."""
    return sorted(
        (document.structures[shape.structure_id].name, shape.plane[0], round(shape.fit.contour[:, 1].mean()))
        for shape in (document.get_shapes() if shapes is None else shapes)
    )


def read_case(image_directory, name):
    """Return the status and the circles of a case, as a new window reads them."""
    document = Review(image_directory).read_document(name)
    return document.status, get_circles(document)


class Window:
    """Simulates a window with one case open, and records the save errors that it receives."""

    def __init__(self, image_directory, case_name):
        self.case_name = case_name
        self.errors = []
        self.review = Review(image_directory)
        self.review.saves.finished.connect(self._record_error)
        self.document = self.review.open_document(case_name)
        self.review.saves.flush()

    def accept(self, *circles):
        """Replace the shapes by `circles` and accept them, in one change."""
        builder = StateBuilder(self.document)
        builder.shapes.clear()
        shapes = frozenset(add_circle(builder, *circle) for circle in circles)
        self.document.commit(Change(replace(builder.build(), verdicts={0: Verdict(Status.ACCEPTED, shapes)})))

    def try_flush(self):
        """Return whether everything is saved."""
        with suppress(nd.DeformError):
            self.review.saves.flush()
            return True
        return False

    def _record_error(self, name, error):
        if error:
            self.errors.append(error)


@pytest.fixture
def image_directory(tmp_path):
    for name in "ab":
        nd.write_scan(tmp_path / "in" / f"{name}.nii", SCAN)
    return tmp_path / "in"


def test_reopened_case_keeps_holes_and_per_shape_approval(image_directory):
    window = Window(image_directory, "a")
    document = window.document
    builder = StateBuilder(document)
    add_circle(builder, "cell", 0, 20, has_hole=True)
    add_circle(builder, "vessel", 1, 60)
    document.commit(Change(builder.build()))
    document.execute(Accept())
    add_circle(builder, "cell", 0, 60, instance=2)
    document.commit(Change(builder.build()))
    annotations = tasks.read_annotations(window.review)
    extents = [(annotation.name, annotation.describe_extent()) for annotation in annotations]
    assert extents == [("cell", "2 outlines"), ("vessel", "1 outline")]

    review = Review(image_directory)
    reopened = review.read_document("a")
    assert get_circles(reopened) == [("cell", 0, 20), ("cell", 0, 60), ("vessel", 1, 60)]
    assert get_circles(reopened, reopened.state.approved_shapes) == [("cell", 0, 20), ("vessel", 1, 60)]
    assert review.get_entry("a").verdict is Status.PARTLY_ACCEPTED
    mask = nd.read_scan(review.corrections / "masks" / "a.nii").data
    assert [mask[0, 30, 20], mask[0, 30, 28], mask[0, 30, 60], mask[1, 30, 60]] == [0, 1, 1, 2]
    np.testing.assert_array_equal(reopened.to_segmentation().mask, mask)

    document.undo()
    document.undo()
    window.review.saves.flush()
    assert Review(image_directory).get_entry("a").verdict is Status.UNREVIEWED
    assert not window.errors


def test_deletes_shape_files_of_removed_structure(image_directory):
    window = Window(image_directory, "a")
    contour_directory = window.review.corrections / "contours"
    window.accept(("cell", 0, 20), ("vessel", 1, 60))
    window.review.saves.flush()
    assert sorted(path.name for path in contour_directory.iterdir()) == ["a.cell.csv", "a.vessel.csv"]
    window.accept(("cell", 0, 20))
    window.review.saves.flush()
    assert [path.name for path in contour_directory.iterdir()] == ["a.csv"]


def test_undo_history_persists_across_case_switch(image_directory):
    review = Review(image_directory)
    review.open_document("a").execute(Reject())
    review.open_document("b")
    assert review.open_document("a").undo()
    review.saves.flush()
    assert read_case(image_directory, "a") == (Status.UNREVIEWED, [])


def test_open_case_is_still_saved_after_labels_are_added(image_directory, tmp_path):
    nd.write_scan(tmp_path / "labels" / "a.nii", SCAN.with_data((SCAN.data > 0).astype(np.uint8)))
    window = Window(image_directory, "a")
    window.review.set_labels(tmp_path / "labels")
    window.accept(("cell", 0, 20))
    window.review.saves.flush()
    assert read_case(image_directory, "a") == (Status.ACCEPTED, [("cell", 0, 20)])
    assert window.review.open_document("a").reference.exists


def test_concurrent_windows_do_not_overwrite_saved_edits(image_directory):
    first, second, conflicting = (Window(image_directory, name) for name in "aba")
    for slice_index, window in enumerate([first, second, conflicting]):
        window.accept(("cell", slice_index, 20))
        window.review.saves.flush()
    assert "changed in another window" in str(conflicting.errors[0])
    assert [Review(image_directory).get_entry(name).verdict for name in "ab"] == [Status.ACCEPTED] * 2
    assert read_case(image_directory, "a") == (Status.ACCEPTED, [("cell", 0, 20)])
    assert read_case(image_directory, "b") == (Status.ACCEPTED, [("cell", 1, 20)])
    assert get_circles(conflicting.review.open_document("a")) == [("cell", 0, 20)]


def test_concurrent_windows_merge_structures_and_notes(image_directory):
    first, second = (Window(image_directory, name) for name in "ab")
    for window, structure_name in [(first, "cell"), (second, "vessel")]:
        window.accept((structure_name, 0, 20))
        window.review.update_entry(window.case_name, note=f"a {structure_name}")
        window.review.saves.flush()
    review = Review(image_directory)
    structures = review.structures.get_listed().values()
    assert {structure.name: structure.value for structure in structures} == {"cell": 1, "vessel": 2}
    assert [review.get_entry(name).note for name in "ab"] == ["a cell", "a vessel"]


def test_failed_save_is_retried_and_verdict_is_stored_only_on_success(image_directory):
    window = Window(image_directory, "a")
    window.review.corrections.write_text("a file in place of the directory makes every save fail")
    window.accept(("cell", 0, 20))
    with pytest.raises(nd.DeformError, match="not saved yet"):
        window.review.saves.flush()
    assert window.errors
    assert Review(image_directory).get_entry("a").verdict is Status.UNREVIEWED
    window.review.corrections.unlink()
    window.review.saves.flush()
    assert Review(image_directory).get_entry("a").verdict is Status.ACCEPTED
    assert read_case(image_directory, "a") == (Status.ACCEPTED, [("cell", 0, 20)])


def test_retried_save_does_not_overwrite_newer_save_of_other_window(image_directory, monkeypatch):
    failing, other = (Window(image_directory, "a") for _ in range(2))
    failing.accept(("cell", 0, 20))
    failing.review.saves.flush()
    other.document = other.review.open_document("a")
    other.review.saves.flush()
    original_replace = Path.replace

    def fail_index_replace(source, target):
        if Path(target).name == "review.json":
            raise OSError(28, "No space left on device")
        return original_replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_index_replace)
        failing.accept(("cell", 1, 20))
        assert not failing.try_flush()
    other.accept(("cell", 2, 20))
    other.review.saves.flush()
    failing.review.saves.flush()
    assert isinstance(failing.errors[-1], ConflictError)
    assert read_case(image_directory, "a") == (Status.ACCEPTED, [("cell", 2, 20)])


def test_rejects_saved_edits_of_modified_image(image_directory):
    for name in "ab":
        window = Window(image_directory, name)
        window.accept(("cell", 0, 20))
        window.review.saves.flush()
    nd.write_scan(image_directory / "a.nii", SCAN.with_data(SCAN.data[..., ::-1]))
    with pytest.raises(nd.DeformError, match="the image has changed since it was edited"):
        Review(image_directory).open_document("a")
    assert read_case(image_directory, "b") == (Status.ACCEPTED, [("cell", 0, 20)])


@pytest.mark.parametrize("seed", range(6))
def test_accepted_edits_persist_through_random_conflicts_write_failures_and_kills(
    seed, image_directory, tmp_path, intercept_replace
):
    """Once a save is confirmed to a window, only a later accepted edit may replace it."""
    rng = np.random.default_rng(seed)
    remaining_writes = np.inf

    def fail_when_due(target):
        nonlocal remaining_writes
        remaining_writes -= 1
        if remaining_writes < 0:
            raise OSError(28, "No space left on device")

    def run_segmentation(review):
        start_path = tmp_path / "start.csv"
        write_drawings(start_path, [nd.Drawing(np.insert(make_circle(30, rng.uniform(9, 12)), 0, 2, axis=1))])
        cases = [replace(case, label_paths=(start_path,)) for case in review.cases.values()]
        run_batch(make_segment_job(nd.Model()), cases, review.directory / "results", Workers())
        review.set_results(review.directory / "results")
        assert review.results.has_result("a")

    intercept_replace(fail_when_due)
    windows = [Window(image_directory, name) for name in "aba"]
    allowed_circles = {"a": [[]], "b": [[]]}
    for action in rng.choice(["edit", "edit", "full disk", "kill", "reopen", "run"], 16):
        index = rng.integers(3)
        window = windows[index]
        if action == "run":
            run_segmentation(window.review)
        elif action != "reopen":
            names = ["cell", "vessel"][: rng.integers(1, 3)]
            circles = [(name, slice_index, rng.integers(15, 75)) for slice_index, name in enumerate(names)]
            window.errors.clear()
            remaining_writes = np.inf if action == "edit" else rng.integers(9)
            window.accept(*circles)
            is_confirmed = window.try_flush()
            remaining_writes = np.inf
            is_confirmed = is_confirmed or (action == "full disk" and window.try_flush())
            if not any(isinstance(error, ConflictError) for error in window.errors):
                earlier_options = [] if is_confirmed else allowed_circles[window.case_name]
                allowed_circles[window.case_name] = [circles, *earlier_options]
        if action in ("kill", "reopen"):
            assert action == "kill" or window.try_flush()
            windows[index] = Window(image_directory, str(rng.choice(list("ab"))))
        assert all(open_window.try_flush() for open_window in windows)
        for name, options in allowed_circles.items():
            status, circles = read_case(image_directory, name)
            assert status in (Status.ACCEPTED, Status.UNREVIEWED)
            assert (circles if status is Status.ACCEPTED else []) in options


@pytest.mark.parametrize("file_name", ["verdicts.csv", "a.csv"])
def test_table_that_is_open_elsewhere_does_not_block_the_review(file_name, image_directory, open_file_names):
    window = Window(image_directory, "a")
    window.accept(("cell", 0, 20))
    window.review.saves.flush()
    open_file_names.add(file_name)
    for column in (30, 40):
        window.accept(("cell", 1, column))
        window.review.saves.flush()
    assert file_name in str(window.errors[-1])
    window.review.open_document("b")
    assert read_case(image_directory, "a") == (Status.ACCEPTED, [("cell", 1, 40)])
