"""The training examples in a viewer: the user's own layers, and the documents outside a review."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer, Shapes

from napari_deform.core.errors import prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import Annotation
from napari_deform.data.case import EditableShape
from napari_deform.data.drawings import Drawing
from napari_deform.data.labels import split_labels
from napari_deform.data.names import anonymize_names
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.instances import is_crowded
from napari_deform.editing.training_data import (
    exclude_frames,
    get_scribbles,
    get_trusted_shapes,
    is_whole_solid,
    to_annotations,
)
from napari_deform.geometry.scan import Scan
from napari_deform.model.result import Segmentation
from napari_deform.plugin.layer_sync import scans
from napari_deform.plugin.layer_sync.labels_sync import INSTANCES, SCRIBBLES
from napari_deform.plugin.layer_sync.outlines import IMAGE_ID
from napari_deform.plugin.layer_sync.pairing import find_partner, get_annotation_layers, get_title
from napari_deform.plugin.layer_sync.sync import LayerSync
from napari_deform.plugin.layer_sync.views import CaseView

type ExampleKey = tuple[str, str, object]  # a layer's id, its image's, and the label value or outline name
type Reader = Callable[[], Scan | list[Drawing]]


@dataclass(frozen=True)
class Source:
    """One layer's annotations on one image. Reading them can be slow, so `read` is left to a worker."""

    layer_name: str
    ids: tuple[str, str]  # of the layer and the image, which stay when they are renamed
    title: str  # what the layer's name says beyond the image's
    scan: Scan
    read: Reader
    names: Mapping[int, str | None] = field(default_factory=dict)  # of label values; None if removed
    rejected_frames: Collection[int] = ()
    annotations: Sequence[Annotation] = ()  # of a document, which are named already


@dataclass(frozen=True)
class LayerExample:
    layer_name: str
    key: ExampleKey
    annotation: Annotation
    layer_ids: tuple[str, ...] = ()  # of all the layers that it is in


def find_sources(viewer: Any, sync: LayerSync) -> list[Source]:
    """Return the annotations of each layer in `viewer` and document in `sync`, without reading them."""
    images = {
        scans.get_layer_id(image): image
        for image in scans.list_images(viewer)
        if image.ndim <= 4 and scans.REVIEWED not in image.metadata
    }
    documents: dict[Image, CaseDocument] = {}

    def get_document(image: Image) -> CaseDocument:
        if image not in documents:
            documents[image] = sync.get_view(image).document
        return documents[image]

    def make_source(layer: Layer, image: Image, read: Reader) -> Source:
        document = get_document(image)
        names = get_label_names(layer, document)
        ids = scans.get_layer_id(layer), scans.get_layer_id(image)
        rejected_frames = document.state.get_rejected_frames()
        return Source(layer.name, ids, get_title(layer, image), document.scan, read, names, rejected_frames)

    sources = []
    for layer in get_annotation_layers(viewer):
        if isinstance(layer, Shapes):
            drawings = _get_drawings(viewer, sync, layer, images)
            sources += [make_source(layer, image, items.copy) for image, items in drawings.items() if items]
            for view, shapes in _get_shown_shapes(sync, layer, images).items():
                if stacks := to_annotations(view.document, _select_whole_stacks(view.document, shapes)):
                    sources.append(replace(make_source(layer, view.image, list), annotations=stacks))
        elif (image := find_partner(viewer, layer)) in images.values():
            sources.append(make_source(layer, image, partial(_read_labels, layer, image)))  # type: ignore[arg-type]
    for layer, binding in sync.surfaces.bindings.items():
        image = binding.view.image
        shape = binding.shape
        if image in images.values() and shape and shape in binding.view.document.state.approved_shapes:
            structure = binding.view.document.structures.get(shape.structure_id)
            source = make_source(layer, image, partial(_rasterize, shape, get_document(image).scan))
            sources.append(replace(source, title="", names={1: structure.name if structure else None}))
    for layer, view in sync.labels.get_views(INSTANCES).items():
        if (
            view.image in images.values()
            and is_crowded(view.document)
            and (shapes := get_trusted_shapes(view.document))
        ):
            annotations = to_annotations(view.document, shapes)
            sources.append(replace(make_source(layer, view.image, list), annotations=annotations))
    for layer, view in sync.labels.get_views(SCRIBBLES).items():
        if view.image in images.values() and (scribbles := get_scribbles(view.document)):
            sources.append(replace(make_source(layer, view.image, list), annotations=scribbles))
    return sources


def get_label_names(layer: Layer, document: CaseDocument) -> dict[int, str | None]:
    """Return the current name in `document` of each named value of `layer`, or None if it was removed."""
    names = dict(layer.metadata.get(scans.NAMES, {}))
    for value, structure_id in layer.metadata.get(scans.STRUCTURE_IDS, {}).items():
        if structure_id in document.structures.records:
            structure = document.structures.get(structure_id)
            names[value] = structure.name if structure else None
    return names


def read_examples(
    sources: Sequence[Source], typed_names: Collection[str], progress: Progress = NO_PROGRESS
) -> list[LayerExample]:
    """Return the examples of `sources`. `typed_names` are kept even if only one case has them.

    Layer names tell structures apart only where one image has several layers, or all agree.
    """
    titles = {(source.scan, source.title) for source in sources if not source.annotations}
    layer_counts = Counter(scan for scan, _ in titles)
    uses_titles = len({title for _, title in titles}) == 1 or max(layer_counts.values(), default=0) > 1
    outlines: dict[Scan, list[tuple[Source, Drawing]]] = defaultdict(list)
    examples = []
    for index, source in enumerate(sources):
        progress.report(index / len(sources))
        source = source if uses_titles else replace(source, title="")
        with prefix_errors(source.layer_name):
            examples += [
                LayerExample(source.layer_name, (*source.ids, annotation.name), annotation, source.ids[:1])
                for annotation in source.annotations
            ]
            content = source.read()
            if isinstance(content, Scan):
                examples += _split_labels(source, content)
            elif content:
                outlines[source.scan] += [(source, drawing) for drawing in content]
    for scan, items in outlines.items():  # together, as nested outlines may be in different layers
        with prefix_errors(scan.name):
            examples += _split_outlines(scan, items)
    shared = anonymize_names([example.annotation for example in examples], typed_names)
    return [
        replace(example, annotation=annotation) for example, annotation in zip(examples, shared, strict=True)
    ]


def _get_shown_shapes(
    sync: LayerSync, layer: Shapes, images: Mapping[str, Image]
) -> dict[CaseView, list[EditableShape]]:
    """Return the trusted shapes that `layer` shows of each view of `images`."""
    shapes = {}
    for view in dict.fromkeys(binding.view for binding in sync.rows.get_bindings(layer).values()):
        if view.image_id in images and not is_crowded(view.document):
            shape_ids = sync.rows.get_shape_ids(layer, view)
            shapes[view] = [shape for shape in get_trusted_shapes(view.document) if shape.id in shape_ids]
    return shapes


def _select_whole_stacks(document: CaseDocument, shapes: Sequence[EditableShape]) -> list[EditableShape]:
    structure_ids = {shape.structure_id for shape in shapes if is_whole_solid(document, shape)}
    return [shape for shape in shapes if shape.structure_id in structure_ids]


def _get_drawings(
    viewer: Any, sync: LayerSync, layer: Shapes, images: Mapping[str, Image]
) -> dict[Image, list[Drawing]]:
    """Return the layer's unbound outlines, and the trusted document shapes that it shows, by image."""
    drawings: dict[Image, list[Drawing]] = defaultdict(list)
    for view, shapes in _get_shown_shapes(sync, layer, images).items():
        document = view.document
        stack_shapes = set(_select_whole_stacks(document, shapes))
        for shape in shapes:
            if shape not in stack_shapes:
                name = "" if document.is_unnamed(shape) else document.structures[shape.structure_id].name
                drawings[images[view.image_id]] += shape.fit.shape.to_drawings(document.scan, name)
    unbound = sync.rows.get_unbound(layer)
    default_image = find_partner(viewer, layer) if unbound else None
    for outline in unbound:
        # An outline whose own image has been closed is no example for any other.
        image = images.get(
            outline.get_text(IMAGE_ID) or (scans.get_layer_id(default_image) if default_image else "")
        )
        if image is not None and image.ndim <= layer.ndim:
            drawings[image].append(outline.to_drawing(layer, image))
    return drawings


def _read_labels(layer: Labels, image: Image) -> Scan:
    return Scan(scans.resample_labels_layer(layer, image), np.eye(3))


def _rasterize(shape: EditableShape, scan: Scan) -> Scan:
    return scan.with_data((Segmentation(scan, [shape.fit]).mask > 0).view(np.uint8))


def _split_labels(source: Source, labels: Scan) -> list[LayerExample]:
    annotations = split_labels(source.scan, labels) if labels.data.any() else []
    examples = []
    for annotation in exclude_frames(annotations, source.rejected_frames):
        default_name = (
            f"{source.title} {annotation.name}".strip()
            if len(annotations) > 1
            else source.title or annotation.name
        )
        if name := source.names.get(annotation.value or 0, default_name):
            key = (*source.ids, annotation.value)
            examples.append(
                LayerExample(source.layer_name, key, replace(annotation, name=name), source.ids[:1])
            )
    return examples


def _split_outlines(scan: Scan, items: Sequence[tuple[Source, Drawing]]) -> list[LayerExample]:
    examples = []
    for annotation in split_labels(
        scan, [replace(drawing, name=drawing.name or source.title) for source, drawing in items]
    ):
        vertex_ids = {id(drawing.vertices) for drawing in annotation.drawings}
        members = [(source, drawing) for source, drawing in items if id(drawing.vertices) in vertex_ids]
        first_source, first_drawing = members[0]
        # Unnamed outlines of one layer are told apart only by how they nest.
        name = first_drawing.name or (annotation.name if annotation.name.startswith("inner") else "")
        layer_names = ", ".join(dict.fromkeys(source.layer_name for source, _ in members))
        layer_ids = tuple(dict.fromkeys(source.ids[0] for source, _ in members))
        examples.append(LayerExample(layer_names, (*first_source.ids, name), annotation, layer_ids))
    return examples
