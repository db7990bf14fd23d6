"""Dice against the number of marks of a simulated user, beside interpolation and SAM alone.

The user marks the middle slice, and then the slices at further fractions of the structure's extent. The plot
is saved as marks.png in the working directory.
"""

from collections import defaultdict

import matplotlib.pyplot as plt
import numpy as np
from common import parse_arguments, print_row, read_split, run_timed

import napari_deform as nd
from napari_deform.completion.planes import make_crop
from napari_deform.geometry.masks import compute_dice, compute_signed_distances
from napari_deform.model.mask_fits import trace_outlines
from napari_deform.networks.sam import OUTPUT_SIZE, get_sam

SLICE_FRACTIONS = (0.5, 0.15, 0.85, 0.33, 0.67)
MARK_COUNTS = (1, 3, 5)
STRUCTURE_COUNT = 4  # of each set, from different cases


def draw_box(mask, plane, rng):
    """Return a box around the 2D `mask` on `plane`, whose sides are 4 ± 3% too far out."""
    pixels = np.argwhere(mask)
    bounds = np.array([pixels.min(0) - 0.5, pixels.max(0) + 0.5])
    bounds += np.ptp(bounds, axis=0) * rng.normal([[-0.04], [0.04]], 0.03, (2, 2))
    return nd.Mark("box", np.insert(bounds, 0, plane[0], 1), plane)


def predict_sam_mask(image_2d, box):
    """Return SAM's single answer to `box` on the crop that the product uses, with no prior."""
    crop = make_crop(image_2d, box, [])
    logits, _ = get_sam().predict(
        crop.sample_image(image_2d), crop.to_fractions(box.bounds), np.empty((0, 2)), []
    )
    pixels = np.moveaxis(np.indices(image_2d.data.shape), 0, -1)
    rows, columns = (
        np.moveaxis(crop.to_fractions(pixels) * OUTPUT_SIZE, -1, 0).clip(0, OUTPUT_SIZE - 1).astype(int)
    )
    return logits[0][rows, columns] > 0


def interpolate_linearly(masks, scan):
    """Return the volume between `masks`, given by slice index, from their blended signed distances."""
    indices = sorted(masks)
    distances = np.array([compute_signed_distances(masks[index], scan.spacing[1:]) for index in indices])
    volume = np.zeros(scan.data.shape, bool)
    for index in range(indices[0], indices[-1] + 1):
        weights = [np.interp(index, indices, row) for row in np.eye(len(indices))]
        volume[index] = np.tensordot(weights, distances, 1) > 0
    return volume


def score_structure(scan, reference, rng):
    """Yield (method, mark count, Dice, seconds) for the mask `reference` of `scan`."""
    present = np.flatnonzero(reference.any((1, 2)))
    planes = [
        (int(present[round(fraction * (len(present) - 1))]), None, None) for fraction in SLICE_FRACTIONS
    ]
    boxes = {plane: draw_box(reference[plane[0]], plane, rng) for plane in planes}
    sam_masks = {plane: predict_sam_mask(scan.extract_plane(plane), box) for plane, box in boxes.items()}
    for count in MARK_COUNTS:
        planes_subset = list(dict.fromkeys(planes[:count]))
        prompts = {
            "Outlines, Complete": [
                trace_outlines(reference[plane[0]], scan, plane) for plane in planes_subset
            ],
            "Boxes, Complete": [boxes[plane] for plane in planes_subset],
        }
        for method, marks in prompts.items():
            result, seconds = run_timed(nd.annotate, scan, marks)
            yield method, count, compute_dice(result.mask, reference), seconds
        sections = {
            "Outlines, interpolation": {plane[0]: reference[plane[0]] for plane in planes_subset},
            "Boxes, SAM and interpolation": {plane[0]: sam_masks[plane] for plane in planes_subset},
        }
        for method, masks in sections.items():
            volume, seconds = run_timed(interpolate_linearly, masks, scan)
            yield method, count, compute_dice(volume, reference), seconds


def run_benchmark(dataset_directory, axes):
    """Print each method's mean Dice and median time on the test cases, and plot the Dice on `axes`."""
    rng = np.random.default_rng(0)
    results = defaultdict(list)
    images, labels = read_split(dataset_directory / "test")
    for index in range(STRUCTURE_COUNT):
        values = np.unique(labels[index].data)[1:]
        reference = labels[index].data == values[index % len(values)]
        for method, count, dice, seconds in score_structure(images[index], reference, rng):
            results[method, count].append((dice, seconds))
    for method in dict.fromkeys(method for method, _ in results):
        dice, seconds = np.array([results[method, count] for count in MARK_COUNTS]).T
        print_row(dataset_directory.name, method, *dice.mean(0), *np.median(seconds, 0))
        axes.plot(MARK_COUNTS, dice.mean(0), "o-" if "Complete" in method else "o--", label=method)
    axes.set(title=dataset_directory.name, xlabel="Marked slices", ylabel="Dice", xticks=MARK_COUNTS)
    axes.legend()


if __name__ == "__main__":
    options = parse_arguments(__doc__, "abdomen-mr")
    print_row(
        "Set", "Method", *(f"{name}, {count} marks" for name in ("Dice", "Seconds") for count in MARK_COUNTS)
    )
    figure, all_axes = plt.subplots(1, len(options.datasets), squeeze=False, layout="constrained")
    for name, axes in zip(options.datasets, all_axes[0], strict=True):
        run_benchmark(options.data_directory / name, axes)
    figure.savefig("marks.png")
