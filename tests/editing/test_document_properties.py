"""Random sequences of commands, undo, Segment all, retraining and reopening, on a review."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.core.errors import DeformError
from napari_deform.data.case import Status
from napari_deform.editing.commands.alternatives import AdoptAlternative
from napari_deform.editing.commands.complete import Complete
from napari_deform.editing.commands.fitting import FitShapes
from napari_deform.editing.commands.outlines import DrawOutline, NewOutline
from napari_deform.editing.commands.paint import Erase, Paint
from napari_deform.editing.commands.pins import AddPin
from napari_deform.editing.commands.removal import ClearStructure, DeletePieces
from napari_deform.editing.commands.verdicts import Accept, Reject
from napari_deform.editing.models import BoundModel, ModelHistory
from napari_deform.editing.review import tasks
from napari_deform.editing.review.store import Review
from napari_deform.editing.stages import train_in_stages
from napari_deform.geometry import curves

BRUSH_RADIUS = 3


def get_pixels(document):
    """Return the flat indices of each (structure id, instance), filled one shape at a time."""
    masks = defaultdict(lambda: np.zeros(document.scan.data.shape, bool))
    for shape in document.get_shapes():
        box, box_mask = shape.fit.fill(document.scan)
        masks[shape.structure_id, shape.fit.instance][box] |= box_mask
    return {key: set(np.flatnonzero(mask).tolist()) for key, mask in masks.items()}


class RandomEditor:
    """Each `run_*` method is one action, and asserts what that action must leave unchanged."""

    def __init__(self, directory, model, seed):
        self.directory = directory
        self.rng = np.random.default_rng(seed)
        self.review = Review(directory / "images")
        self.models = ModelHistory(self.review.structures)
        self.models.use(model, base=model)
        self.expected = {name: ({}, Status.UNREVIEWED) for name in self.review.cases}
        self.undo_stacks = defaultdict(list)
        self.run_open_case()

    def choose(self, items):
        """Return a random element of `items`."""
        items = list(items)
        return items[self.rng.integers(len(items))]

    def get_state(self):
        """Return the pixels and the status of the open document."""
        return get_pixels(self.document), self.document.status

    def choose_target(self):
        """Return a structure id, a position in the scan's indices, and the plane through that position."""
        scan = self.document.scan
        shapes = self.document.get_shapes()
        if shapes and self.rng.random() < 0.85:
            shape = self.choose(shapes)
            geometry = shape.fit.shape
            structure_id = shape.structure_id
            position = geometry.to_index(scan, self.choose(geometry.points))
        else:
            structure_id = self.choose(self.review.structures.get_listed())
            position = self.rng.uniform(0.2, 0.8, scan.data.ndim) * scan.data.shape
        position = np.clip(position, 0, np.array(scan.data.shape) - 1)
        position[:-2] = position[:-2].round()
        return structure_id, position, (*map(int, position[:-2]), None, None)

    def make_stroke(self, position):
        """Return the pixels of a brush dab at `position`, as an index array and as a set of flat indices."""
        shape = self.document.scan.data.shape
        all_pixels = np.indices(shape[-2:]).reshape(2, -1).T
        pixels = all_pixels[np.linalg.norm(all_pixels - position[-2:], axis=1) < BRUSH_RADIUS]
        indices = np.column_stack([np.tile(position[:-2], (len(pixels), 1)), pixels]).astype(int)
        return indices, set(np.ravel_multi_index(indices.T, shape).tolist())

    def bind_model(self):
        """Return the current model, bound to the review's structures."""
        return BoundModel.from_model(self.models.model, self.review.structures)

    def execute(self, command, structure_id=None, stroke=frozenset(), max_changed_instances=np.inf):
        """Other structures may change only under `stroke`. Return the keys of the changed instances."""
        old_state = self.document.state
        old_pixels, old_status = self.get_state()
        # The same assertions apply to a command that is rejected.
        with suppress(DeformError):
            self.document.execute(command)
        new_pixels, new_status = self.get_state()
        self.expected[self.case_name] = new_pixels, new_status
        if self.document.state is not old_state:
            self.undo_stacks[self.case_name].append((old_pixels, old_status))
        differences = {
            key: old_pixels.get(key, set()) ^ new_pixels.get(key, set()) for key in {*old_pixels, *new_pixels}
        }
        for key, difference in differences.items():
            assert key[0] == structure_id or difference <= stroke, (command, key)
        changed_keys = {key for key, difference in differences.items() if difference}
        assert len(changed_keys) <= max_changed_instances, command
        return changed_keys

    def run_open_case(self):
        self.case_name = self.choose(self.review.cases)
        self.document = self.review.open_document(self.case_name)
        assert self.get_state() == self.expected[self.case_name]

    def run_draw(self):
        structure_id, position, _ = self.choose_target()
        ring = curves.make_ellipse(position[-2:], *np.diag(self.rng.uniform(5, 14, 2)), 12)
        drawing = nd.Drawing(np.column_stack([np.tile(position[:-2], (len(ring), 1)), ring]))
        outline = NewOutline(self.document.history.allocate_shape_id(), drawing, structure_id)
        self.execute(DrawOutline(outline, structure_id), structure_id)

    def run_fit(self):
        structure_id, _, plane = self.choose_target()
        document = self.document
        shapes = document.get_shapes()
        is_search = not any(map(document.is_rough, shapes))
        protected = set(filter(document.is_protected, shapes))
        self.execute(FitShapes(self.bind_model(), plane, structure_id), structure_id)
        assert not is_search or protected <= set(document.get_shapes())

    def run_adopt(self):
        if shapes := self.document.get_shapes():
            shape = self.choose(shapes)
            offsets = np.full(
                len(shape.fit.shape.points), self.rng.uniform(-0.1, 0.1) * shape.fit.shape.radius
            )
            self.execute(AdoptAlternative(shape, offsets), shape.structure_id, max_changed_instances=1)

    def run_complete(self):
        structure_id, _, plane = self.choose_target()
        document = self.document
        user_shapes = {shape for shape in document.get_shapes() if document.is_user_made(shape)}
        # Other structures yield the voxels that it takes.
        all_pixels = set(range(document.scan.data.size))
        self.execute(Complete(self.bind_model(), plane, structure_id), structure_id, all_pixels)
        shapes = set(document.get_shapes())
        assert user_shapes <= shapes or any(shape.is_solid for shape in shapes)

    def run_pin(self):
        structure_id, position, plane = self.choose_target()
        position[-2:] += self.rng.uniform(-2, 2, 2)
        self.execute(AddPin(position, plane, structure_id), structure_id, max_changed_instances=1)

    def run_paint(self):
        structure_id, position, plane = self.choose_target()
        indices, stroke = self.make_stroke(position)
        changed_keys = self.execute(Paint(indices, plane, structure_id), structure_id, stroke)
        pixels = self.expected[self.case_name][0]
        assert stroke <= set().union(*(pixels[key] for key in pixels if key[0] == structure_id))
        assert all(pixels[key] & stroke for key in changed_keys if key[0] == structure_id)

    def run_erase(self):
        structure_id, position, plane = self.choose_target()
        indices, stroke = self.make_stroke(position)
        old_pixels = self.expected[self.case_name][0]
        changed_keys = self.execute(Erase(indices, plane, structure_id), structure_id)
        assert all(old_pixels[key] & stroke for key in changed_keys)
        pixels = self.expected[self.case_name][0]
        assert not any(pixels[key] & stroke for key in pixels if key[0] == structure_id)

    def run_delete(self):
        structure_id, _, plane = self.choose_target()
        shape_ids = tuple(shape.id for shape in self.document.get_shapes(structure_id, plane))[-1:]
        command = DeletePieces(shape_ids, plane, structure_id=structure_id)
        self.execute(command, structure_id, max_changed_instances=1)
        assert not any(map(self.document.find_shape, shape_ids))

    def run_clear(self):
        structure_id = self.choose_target()[0]
        self.execute(ClearStructure(structure_id), structure_id)
        assert not self.document.get_shapes(structure_id)

    def run_accept(self):
        self.execute(Accept())
        assert self.document.status is Status.ACCEPTED

    def run_reject(self):
        self.execute(Reject())
        assert self.document.status is Status.REJECTED

    def run_undo(self):
        if stack := self.undo_stacks[self.case_name]:
            assert self.document.undo()
            if self.rng.random() < 0.3:
                assert self.document.redo()
            else:
                self.expected[self.case_name] = stack.pop()

    def run_rename(self):
        structures = self.review.structures
        structures.restyle(self.choose(structures.get_listed()), name=f"name {self.rng.integers(10**6)}")
        self.models.refresh()

    def run_retrain(self):
        existing_ids = self.review.structures.get_ids_by_name()
        if annotations := tasks.read_annotations(self.review):
            model = train_in_stages(annotations, nd.Settings(effort=0.003), {}, base=self.models.base)
            self.models.use_trained(model, existing_ids)

    def run_segment_all(self):
        self.review.saves.flush()
        old_documents = {name: self.review.read_document(name) for name in self.review.cases}
        tasks.segment_all(self.review, self.bind_model())
        for name, old_document in old_documents.items():
            document = self.review.open_document(name)
            pixels = get_pixels(document)
            old_pixels, old_status = self.expected[name]
            assert document.status is old_status
            assert old_status not in (Status.ACCEPTED, Status.PARTLY_ACCEPTED) or pixels == old_pixels
            for shape in filter(old_document.is_protected, old_document.get_shapes()):
                points = document.find_shape(shape.id).fit.shape.points
                np.testing.assert_array_equal(points, shape.fit.shape.points)
            self.expected[name] = pixels, old_status
        self.undo_stacks.clear()
        self.run_open_case()

    def run_reopen(self):
        self.review.save_models(self.models.model, self.models.base)
        self.review.saves.flush()
        self.review = Review(self.directory / "images")
        self.models = ModelHistory(self.review.structures)
        self.models.use(*self.review.read_models())
        self.undo_stacks.clear()
        for name, expected in self.expected.items():
            document = self.review.read_document(name)
            assert (get_pixels(document), document.status) == expected
        self.run_open_case()

    def run_export(self):
        statuses = tasks.export_review(self.review, self.directory / "export")
        for name, (pixels, status) in self.expected.items():
            assert statuses[name] is status
            path = self.directory / "export" / "masks" / self.review.cases[name].mask_name
            if status is Status.REJECTED:
                assert not path.exists()
            elif pixels or path.exists():
                mask = nd.read_scan(path, as_labels=True).data.ravel()
                assert set(np.flatnonzero(mask).tolist()) == set().union(*pixels.values())
                for structure_id, structure in self.review.structures.get_listed().items():
                    structure_pixels = set().union(*(pixels[key] for key in pixels if key[0] == structure_id))
                    assert set(np.flatnonzero(mask == structure.value).tolist()) <= structure_pixels


# The number of times that each action occurs in a sequence. The slow ones are rare.
ACTION_COUNTS = {
    "adopt": 2,
    "open_case": 6,
    "draw": 5,
    "fit": 4,
    "complete": 1,
    "pin": 3,
    "paint": 5,
    "erase": 4,
    "delete": 3,
    "clear": 1,
    "accept": 5,
    "reject": 2,
    "undo": 6,
    "rename": 2,
    "retrain": 1,
    "segment_all": 2,
    "reopen": 3,
    "export": 3,
}


def make_neck_dataset(request):
    """Return three stacks of three slices, and their model."""
    stacks = ([image.data] * 3 for image, _ in request.getfixturevalue("neck_cases")[5:8])
    return [nd.Scan.from_array(stack, (4, 1, 1)) for stack in stacks], request.getfixturevalue("neck_model")


def make_cell_dataset(request):
    """Return three colour images, and their instance model."""
    cases = request.getfixturevalue("cell_cases")[3:]
    scans = [nd.Scan.from_array(labels).with_colours(image) for image, labels in cases]
    return scans, request.getfixturevalue("cell_model")


def make_pelvis_dataset(request):
    """Return two volumes, and their m-rep model."""
    scans = [image for image, _ in request.getfixturevalue("pelvic_volumes")[3:]]
    return scans, request.getfixturevalue("pelvis_model")


@pytest.mark.parametrize(
    ("make_dataset", "seed"), [(make_neck_dataset, 0), (make_cell_dataset, 1), (make_pelvis_dataset, 2)]
)
def test_random_actions_change_only_their_target_and_export_matches_document(
    make_dataset, seed, request, tmp_path
):
    scans, model = make_dataset(request)
    for index, scan in enumerate(scans):
        suffix = ".png" if scan.is_colour else ".nii"
        nd.write_scan(tmp_path / "images" / f"case{index}{suffix}", scan)
    editor = RandomEditor(tmp_path, model, seed)
    actions = editor.rng.permutation(np.repeat(list(ACTION_COUNTS), list(ACTION_COUNTS.values())))
    for action in ["fit", *actions, "reopen", "export"]:
        print(action, editor.case_name)  # pytest shows the sequence if it fails
        getattr(editor, f"run_{action}")()
        assert editor.get_state() == editor.expected[editor.case_name]
