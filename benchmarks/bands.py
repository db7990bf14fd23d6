"""Whether the band that is shown as 90% is honest, and whether the least certain boundary holds the errors.

Only the true objects that a fit overlaps on their plane count, as a band cannot show a missing one.
"""

import numpy as np
from common import MULTI_STRUCTURE_DATASETS, SINGLE_STRUCTURE_DATASETS, parse_arguments, print_row, read_split
from scipy.spatial import KDTree
from skimage.measure import label

import napari_deform as nd
from napari_deform.geometry import curves, meshes, polygons
from napari_deform.geometry.overlap import extract_surface_elements
from napari_deform.geometry.scan import get_plane_index
from napari_deform.model.bands import compute_band_widths

SAMPLE_SPACING = 0.5  # pixels along a true contour


def sample_true_boundary(fit, reference, has_instances):
    """Return points in mm on the object of `reference` that `fit` overlaps most, and their weights."""
    grid = fit.shape.get_grid(reference)
    objects = label(grid.data if has_instances else grid.data == fit.structure.value)
    inside = nd.Segmentation(reference, [fit]).mask > 0
    overlaps = np.bincount(objects[inside if fit.shape.spans_slices else inside[get_plane_index(fit.plane)]])
    if not overlaps[1:].any():
        return None
    mask = grid.with_data(objects == 1 + overlaps[1:].argmax())
    if fit.shape.spans_slices:
        return extract_surface_elements(mask)
    step = SAMPLE_SPACING * grid.spacing.min()
    rings = [ring for piece in polygons.trace_mask(mask) for ring in piece]
    points = np.vstack(
        [curves.resample(ring, 4 + int(curves.compute_perimeter(ring) / step)) for ring in rings]
    )
    return points, np.full(len(points), step)


def measure_errors(fit, reference, has_instances):
    """Return the error, the band's half width and the weight at each sample of the true boundary."""
    if (samples := sample_true_boundary(fit, reference, has_instances)) is None:
        return np.empty((3, 0))
    points, weights = samples
    shape = fit.shape
    normals = (
        meshes.compute_vertex_normals(shape.points, fit.mrep.faces) if shape.spans_slices else shape.normals
    )
    tree = KDTree(shape.points)
    distances, nearest = tree.query(points)
    # The part of the distance that is only due to the spacing of the fit's vertices does not count.
    half_spacings = tree.query(shape.points, 3)[0][nearest, -1] / 2
    normal_distances = np.abs(((points - shape.points[nearest]) * normals[nearest]).sum(1))
    errors = np.maximum(normal_distances, distances - half_spacings)
    return np.array([errors, compute_band_widths(fit, reference)[nearest], weights])


def score_bands(results, references):
    """Return the fraction of the true boundaries inside the band, and of the error in the widest tenth."""
    errors, widths, weights = np.hstack(
        [
            measure_errors(
                fit, reference, has_instances=len(np.unique(reference.data)) > len(result.structures) + 1
            )
            for result, reference in zip(results, references, strict=True)
            for fit in result.fits
        ]
    )
    is_widest = widths >= np.percentile(widths, 90, weights=weights, method="inverted_cdf")
    return np.average(errors <= widths, weights=weights), np.average(is_widest, weights=errors * weights)


if __name__ == "__main__":
    options = parse_arguments(__doc__, *MULTI_STRUCTURE_DATASETS, *SINGLE_STRUCTURE_DATASETS)
    print_row("Set", "Inside the band", "Error in the least certain tenth")
    for name in options.datasets:
        model = nd.train(*read_split(options.data_directory / name / "train"))
        images, references = read_split(options.data_directory / name / "test")
        print_row(name, *score_bands(list(map(model.segment, images)), references))
