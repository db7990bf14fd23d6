"""Making m-reps from labels, which needs no model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.case import EditableShape, Origin, StructureId
from napari_deform.data.fits import Fit
from napari_deform.data.labels import split_labels
from napari_deform.data.landmarks import Landmark
from napari_deform.data.structures import Structure
from napari_deform.editing.builder import StateBuilder
from napari_deform.editing.document import CaseDocument, Change, Command
from napari_deform.geometry.scan import Scan
from napari_deform.mrep.from_annotations import fit_annotation
from napari_deform.mrep.medial_shape import MedialShape
from napari_deform.mrep.shape import MRep


@dataclass(frozen=True)
class FitMReps(Command):
    """Replace a structure's shapes by one m-rep, fitted to `labels`.

    With no `structure_id`, this is done for the label values whose structures have no shapes yet.
    `label_names` has the names of label values, where those are known.
    """

    title = "Fitting"

    structure_id: StructureId | None
    labels: Scan
    label_names: Mapping[int, str] = field(default_factory=dict)
    landmarks: Sequence[Landmark] = ()
    legal: bool = True

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        targets = self._select_labels(document, self.labels)
        if self.landmarks and len(targets) > 1:
            raise DeformError("landmarks belong to one structure; select it in the list of structures")
        builder = StateBuilder(document)
        mask_fits = {}
        remarks = []
        for index, (structure_id, annotation) in enumerate(targets.items()):
            structure = document.structures[structure_id]
            subtask = progress.subrange(index / len(targets), (index + 1) / len(targets), MedialShape)
            with prefix_errors(f"structure {structure.name}"):
                mask_fit = fit_annotation(annotation, self.landmarks, self.legal, subtask)
            remarks += [f"{structure.name}: {text}" for text in (mask_fit.doubt, *mask_fit.notes) if text]
            fit = Fit.from_drawn_shape(structure, MedialShape(mask_fit.mrep))
            builder.remove(builder.get_shapes(structure_id))
            mask_fits[builder.add(structure_id, fit, Origin.MASK).id] = mask_fit
        is_warning = any(mask_fit.doubt for mask_fit in mask_fits.values())
        return Change(builder.build(), "\n".join(remarks) or "Fitted.", is_warning, mask_fits=mask_fits)

    def _select_labels(self, document: CaseDocument, labels: Scan) -> dict[StructureId, Annotation]:
        structures = document.structures
        annotations = split_labels(labels, labels)
        known_ids = {annotation: self._find_structure(document, annotation) for annotation in annotations}
        if self.structure_id:
            matches = [
                annotation
                for annotation, key in known_ids.items()
                if key == structures.resolve(self.structure_id)
            ]
            if not matches and len(annotations) > 1:
                raise DeformError(f"the labels hold no value for {structures[self.structure_id].name}")
            return {self.structure_id: (matches or annotations)[0]}
        missing = [
            annotation for annotation, key in known_ids.items() if key is None or not document.get_shapes(key)
        ]
        if not missing and len(annotations) > 1:
            raise DeformError("every label has shapes already; select the structure whose shapes to replace")
        return {
            known_ids[annotation] or structures.register(self._make_structure(annotation)): annotation
            for annotation in missing or annotations
        }

    def _make_structure(self, annotation: Annotation) -> Structure:
        return Structure(self.label_names.get(annotation.value or 0, annotation.name), annotation.value or 1)

    def _find_structure(self, document: CaseDocument, annotation: Annotation) -> StructureId | None:
        """Match by name, or by value if the label has no name."""
        structures = document.structures
        name = self._make_structure(annotation).name
        structure_id = structures.find_by_name(name) or structures.resolve(structures.source_ids.get(name))
        return structure_id or (structures.find_by_value(annotation.value) if name.isdigit() else None)


@dataclass(frozen=True)
class AddMRep(Command):
    """Add an m-rep that was opened from a file, unless its structure has one."""

    shape_id: int
    structure: Structure
    mrep: MRep

    def apply(self, document: CaseDocument, progress: Progress) -> Change:
        builder = StateBuilder(document)
        structure_id = document.structures.register(self.structure)
        if not any(shape.is_solid for shape in builder.get_shapes(structure_id)):
            fit = Fit.from_drawn_shape(
                self.structure, MedialShape(self.mrep), builder.allocate_instance(structure_id)
            )
            builder.put(EditableShape(self.shape_id, structure_id, fit, Origin.MASK))
        return Change(builder.build(), is_undoable=False)
