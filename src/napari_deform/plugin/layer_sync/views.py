"""The document of each image layer."""

from dataclasses import dataclass, field
from typing import Any

from napari.layers import Image, Labels

from napari_deform.editing.document import CaseDocument
from napari_deform.geometry.scan import Plane
from napari_deform.mrep.result import MaskFit
from napari_deform.plugin.layer_sync import navigation, scans


@dataclass(eq=False)
class CaseView:
    """A document, and the layer that shows its scan. That is a Labels layer only if there is no image."""

    image: Image | Labels
    document: CaseDocument
    is_reviewed: bool = False  # the document is saved, so closing a layer loses nothing
    is_open: bool = True
    mask_fits: dict[int, MaskFit] = field(default_factory=dict)  # by shape id
    active_shape_id: int | None = None  # among very many shapes, the one that is shown as an outline

    def __post_init__(self) -> None:
        self.image_id = scans.get_layer_id(self.image)

    def get_plane(self, viewer: Any) -> Plane:
        return navigation.get_plane_in_view(viewer, self.image)
