"""Renaming, recolouring, merging and removing structures, including those that only a layer names."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from napari.layers import Labels, Shapes

from napari_deform.data.case import StructureId
from napari_deform.data.structures import Colour, Structure
from napari_deform.editing.commands.outlines import AssignStructure
from napari_deform.editing.commands.removal import MergeStructures, RemoveStructure
from napari_deform.editing.document import CaseDocument, Command
from napari_deform.geometry.scan import Scan
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.examples import LayerExample
from napari_deform.plugin.workspace import Workspace


def rename_structure(
    workspace: Workspace, old: Structure, new: Structure, examples: Sequence[LayerExample]
) -> None:
    """Give `old` the name of `new` in `workspace`, merging it with a structure or `examples` so named."""

    def rename(structure_id: StructureId) -> None:
        structures = workspace.structures
        if structures.find_by_name(new.name) or any(
            example.annotation.name == new.name for example in examples
        ):
            _execute(workspace, MergeStructures(structure_id, structures.register(new)))
        else:
            structures.restyle(structure_id, name=new.name)
            workspace.jobs.set_status(f"{old.name} is now {new.name}.")

    _run_on_structure(workspace, old, examples, rename)


def recolour_structure(
    workspace: Workspace, structure: Structure, colour: Colour, examples: Sequence[LayerExample]
) -> None:
    _run_on_structure(workspace, structure, examples, partial(workspace.structures.restyle, colour=colour))


def remove_structure(workspace: Workspace, structure: Structure, examples: Sequence[LayerExample]) -> None:
    _run_on_structure(workspace, structure, examples, lambda key: _execute(workspace, RemoveStructure(key)))


def move_example(workspace: Workspace, example: LayerExample, image_id: str) -> None:
    """Make `example` in `workspace` belong to the image `image_id`."""
    for layer in (scans.find_layer_by_id(workspace.viewer, layer_id) for layer_id in example.layer_ids):
        if isinstance(layer, Shapes):
            workspace.sync.shapes.move_outlines(layer, example.key[1], image_id)
        if isinstance(layer, Shapes | Labels):
            layer.metadata[scans.IMAGE] = image_id
    workspace.sync.layers_changed.emit()


def _run_on_structure(
    workspace: Workspace,
    structure: Structure,
    examples: Sequence[LayerExample],
    action: Callable[[StructureId], object],
) -> None:
    """Tie the layers' examples of `structure` to its id, and then call `action` with that id.

    Only the layers that are open now are tied, so a name does not carry over to other data.
    """
    layers = [
        (example, scans.find_layer_by_id(workspace.viewer, layer_id))
        for example in examples
        if example.annotation.name == structure.name
        for layer_id in example.layer_ids
    ]
    for _, layer in layers:
        if isinstance(layer, Shapes):
            workspace.sync.shapes.adopt(layer)

    def run_action() -> None:
        structure_id = workspace.structures.register(structure)
        for example, layer in layers:
            if isinstance(layer, Labels):
                known_ids = layer.metadata.get(scans.STRUCTURE_IDS, {})
                layer.metadata[scans.STRUCTURE_IDS] = known_ids | {example.key[2]: structure_id}
            elif isinstance(layer, Shapes):
                _name_outlines(workspace, layer, example, structure_id)
        action(structure_id)
        workspace.sync.layers_changed.emit()

    workspace.queue.call_after_edits(run_action)


def _name_outlines(
    workspace: Workspace, layer: Shapes, example: LayerExample, structure_id: StructureId
) -> None:
    """Assign the unnamed outlines that the example took its name for from the layer's title."""
    view = workspace.sync.views.get(example.key[1])
    if view is None or view.document.get_shapes(structure_id):
        return
    layer_shape_ids = workspace.sync.rows.get_shape_ids(layer, view)
    unnamed_ids = {shape.id for shape in view.document.get_shapes() if view.document.is_unnamed(shape)}
    workspace.submit(view, AssignStructure(layer_shape_ids & unnamed_ids, structure_id))


def _execute(workspace: Workspace, command: Command) -> None:
    """Run a command on the structure table, in the undo history of the image in view if there is one."""
    view = workspace.sync.find_active_view()
    document = (
        view.document if view else CaseDocument(Scan.from_array(np.zeros((1, 1))), workspace.structures)
    )
    workspace.queue.submit(document, command)
