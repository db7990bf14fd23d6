"""Dice and time of 2D fits from start outlines, against scikit-image's snakes and the classic energies."""

from functools import partial

import numpy as np
from common import parse_arguments, print_peak_memory, print_row, read_split, run_timed, subsample_cases
from skimage import filters, segmentation

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.formats.shapes_csv import read_drawings


def fill_start(image, start):
    """Return the mask of the outline `start` itself."""
    return curves.fill(start, image)


def run_active_contour(image, start):
    """Return the mask from scikit-image's `active_contour`."""
    contour = segmentation.active_contour(filters.gaussian(image.data, 2), curves.resample(start, 100))
    return curves.fill(contour, image)


def run_morphological_contour(image, start):
    """Return the mask from scikit-image's morphological geodesic active contour."""
    edge_map = segmentation.inverse_gaussian_gradient(image.data / 255, sigma=2)
    return segmentation.morphological_geodesic_active_contour(edge_map, 30, curves.fill(start, image))


def run_model(model, image, start):
    """Return the mask from a trained `model`."""
    return model.segment(image, start).mask


def run_benchmark(dataset_directory):
    """Print one row for each method on one dataset."""
    training_images, training_labels = read_split(dataset_directory / "train")
    test_images, test_labels = read_split(dataset_directory / "test")
    start_directory = dataset_directory / "test" / "starts"
    starts = [read_drawings(start_directory / f"{image.name}.csv")[0].vertices for image in test_images]

    def print_scores(method_name, segment, training_seconds=0):
        timed_masks = [run_timed(segment, *case) for case in zip(test_images, starts, strict=True)]
        masks, seconds = zip(*timed_masks, strict=True)
        dice_scores = [
            compute_dice(mask, labels.data) for mask, labels in zip(masks, test_labels, strict=True)
        ]
        print_row(
            dataset_directory.name,
            method_name,
            np.mean(dice_scores),
            min(dice_scores),
            f"{1000 * np.median(seconds):.0f}",
            f"{training_seconds:.1f}",
        )

    print_scores("The start", fill_start)
    print_scores("scikit-image active_contour", run_active_contour)
    print_scores("scikit-image morphological", run_morphological_contour)
    for energy in ("edge", "gaussian", "covariance", "sectored"):
        model, seconds = run_timed(nd.train, training_images, training_labels, energy=energy)
        print_scores(energy, partial(run_model, model), seconds)
    for case_count in (3, 20):
        model, seconds = run_timed(nd.train, *subsample_cases(training_images, training_labels, case_count))
        print_scores(f"learned, {case_count} examples", partial(run_model, model), seconds)


if __name__ == "__main__":
    options = parse_arguments(__doc__, "echo-lv", "cardiac-mr-lv", "fetal-head")
    print_row("Set", "Method", "Dice", "Worst", "Fit, ms", "Training, s")
    for name in options.datasets:
        run_benchmark(options.data_directory / name)
    print_peak_memory()
