"""A perturbation cloud as lines over its image."""

from dataclasses import dataclass

import numpy as np

from napari_deform.evaluation.energy_datasets import MRepDataset
from napari_deform.evaluation.energy_evaluation import EnergyEvaluation
from napari_deform.geometry import meshes
from napari_deform.geometry.scan import Array
from napari_deform.plugin.overlays.vectors import to_line_segments

POINT_COUNT = 32  # on each drawn contour: napari's drawing time grows with the number of lines
MAX_SURFACES = 250


@dataclass(frozen=True, eq=False)
class Cloud:
    """The perturbed shapes of one case, in its image's indices. The last shape is the true one."""

    shapes: Array  # (shapes, points, axes)
    faces: Array | None  # None for contours

    @classmethod
    def from_evaluation(cls, evaluation: EnergyEvaluation, case: int) -> Cloud:
        """Return the cloud of the case with index `case` in `evaluation`."""
        dataset = evaluation.dataset
        shapes = np.vstack([evaluation.make_cloud(case), dataset.true_shapes[case][None]])
        if isinstance(dataset, MRepDataset):
            return cls(dataset.scans[case].to_index(shapes), dataset.surface_topology.faces)
        training_shape = dataset.training_shapes[case]
        return cls(training_shape.shape.to_index(training_shape.scan, shapes), None)

    def get_line_segments(
        self, indices: Array, axis: int, height: float, full_resolution: bool = False
    ) -> tuple[Array, Array]:
        """Return the shapes at `indices` as segments (count, 2, axes), and each segment's shape index.

        Surfaces are cut where `axis` is at `height`. Contours are subsampled unless `full_resolution`.
        """
        if self.faces is None:
            stride = 1 if full_resolution else self.shapes.shape[1] // POINT_COUNT
            contours = self.shapes[indices, ::stride]
            segments = to_line_segments(contours).reshape(-1, 2, contours.shape[-1])
            return segments, np.repeat(indices, contours.shape[1])
        indices = indices[-MAX_SURFACES:]
        sections = [
            meshes.compute_cross_section(shape, self.faces, shape[:, axis] - height)
            for shape in self.shapes[indices]
        ]
        return np.concatenate(sections), np.repeat(indices, [len(section) for section in sections])
