"""M-reps fitted to masks with and without legality, and to sparse outlines against slice interpolation."""

import numpy as np
from common import parse_arguments, print_peak_memory, print_row, run_timed, trace_longest_contour
from scipy import interpolate, ndimage

import napari_deform as nd
from napari_deform.geometry.masks import compute_bounding_box, compute_dice, find_largest_component


def interpolate_slices(mask, slice_indices):
    """Return a 3D mask from the linear interpolation of the signed distances of `mask[slice_indices]`.

    The first and last of those slices are extended by half of the mean step between them.
    """
    signed_distances = [
        ndimage.distance_transform_edt(slice_mask) - ndimage.distance_transform_edt(~slice_mask)
        for slice_mask in mask[slice_indices]
    ]
    all_indices = np.arange(len(mask))
    margin = np.diff(slice_indices).mean() / 2
    spline = interpolate.make_interp_spline(slice_indices, signed_distances, k=1)
    interpolated_mask = spline(all_indices.clip(slice_indices[0], slice_indices[-1])) > 0
    is_in_range = (all_indices >= slice_indices[0] - margin) & (all_indices <= slice_indices[-1] + margin)
    return interpolated_mask & is_in_range[:, None, None]


def score_sparse_outlines(mask, outline_count):
    """Return the Dice of an m-rep and of slice interpolation, given `outline_count` outlines of `mask`."""
    nonempty_indices = np.flatnonzero(mask.data.any((1, 2)))
    positions = (np.arange(outline_count) + 0.5) * len(nonempty_indices) / outline_count
    slice_indices = nonempty_indices[positions.astype(int)]
    sparse_mask = np.zeros_like(mask.data)
    drawings = []
    for index in slice_indices.tolist():
        plane = index, None, None
        sparse_mask[index] = ndimage.binary_fill_holes(find_largest_component(mask.data[index])[0])
        contour = trace_longest_contour(mask.with_data(sparse_mask).extract_plane(plane))
        drawings.append(nd.Drawing.from_contour(contour, mask, plane))
    mrep_dice = compute_dice(nd.fit_mrep(drawings, mask).to_mask(mask), mask.data)
    interpolation_dice = compute_dice(interpolate_slices(sparse_mask, slice_indices), mask.data)
    return mrep_dice, interpolation_dice


def read_cropped_masks(label_directory):
    """Return the first ten labels in `label_directory` as binary masks, cropped with a margin."""
    masks = []
    for path in sorted(label_directory.iterdir())[:10]:
        labels = nd.read_scan(path)
        cropped_labels = labels.crop(compute_bounding_box(labels.data))
        masks.append(cropped_labels.with_data(cropped_labels.data > 0).pad(8))
    return masks


def print_legality_rows(dataset_name, masks):
    """Print the Dice, the illegal count and the time of fits to `masks`, with legality on and off."""
    for legal in (True, False):
        fits, seconds = zip(*(run_timed(nd.fit_mrep, mask, legal=legal) for mask in masks), strict=True)
        mean_dice = np.mean([fit.dice for fit in fits])
        illegal_count = sum(not fit.mrep.is_legal for fit in fits)
        legality = "on" if legal else "off"
        print_row(dataset_name, legality, mean_dice, f"{illegal_count} of {len(fits)}", np.median(seconds))


if __name__ == "__main__":
    options = parse_arguments(__doc__, "hippocampus", "prostate-mr", "kidney-masks")
    masks_by_dataset = {
        name: read_cropped_masks(options.data_directory / name / "test" / "labels")
        for name in options.datasets
    }
    # Compile the kernels before timing.
    nd.fit_mrep(next(iter(masks_by_dataset.values()))[0])
    print_row("Set", "Legality", "Dice", "Illegal", "Fit, s")
    for name, masks in masks_by_dataset.items():
        print_legality_rows(name, masks)
    print_row("Set", "Outlines", "M-rep", "Interpolation")
    for name, masks in masks_by_dataset.items():
        for outline_count in (3, 5):
            print_row(
                name,
                outline_count,
                *np.mean([score_sparse_outlines(mask, outline_count) for mask in masks], 0),
            )
    print_peak_memory()
