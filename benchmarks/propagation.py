"""Dice of one outline propagated through a volume, against copying it to the other slices."""

import numpy as np
from common import parse_arguments, print_row, read_split, trace_longest_contour

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice


def run_benchmark(dataset_directory):
    """Print each method's mean Dice. Only the last baseline is told which slices the organ spans."""
    model = nd.train(*read_split(dataset_directory / "train"), kind="snake")
    dice_scores = []
    for image, reference in zip(*read_split(dataset_directory / "test"), strict=True):
        has_organ = reference.data.any((1, 2))
        plane = int(np.median(np.flatnonzero(has_organ))), None, None
        drawing = nd.Drawing.from_contour(trace_longest_contour(reference.extract_plane(plane)), image, plane)
        copied_mask = np.broadcast_to(reference.data[plane[0]] > 0, reference.data.shape)
        masks = model.segment(image, [drawing]).mask, copied_mask, copied_mask & has_organ[:, None, None]
        dice_scores.append([compute_dice(mask, reference.data) for mask in masks])
    print_row(dataset_directory.name, *np.mean(dice_scores, 0))


if __name__ == "__main__":
    options = parse_arguments(__doc__, "prostate-mr")
    print_row("Set", "Propagated", "Copied to all slices", "Copied to the organ's slices")
    for name in options.datasets:
        run_benchmark(options.data_directory / name)
