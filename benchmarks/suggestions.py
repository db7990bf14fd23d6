"""Dice after labelling 3, 5 and 10 cases that the review suggests, against as many selected at random.

The pool is a dataset's training cases. Models train at a low effort, and are scored on its test cases.
"""

import numpy as np
from common import parse_arguments, print_row, read_split

import napari_deform as nd
from napari_deform.evaluation.suggestions import compute_descriptor, select_next_case
from napari_deform.geometry.masks import compute_dice

CASE_COUNTS = 3, 5, 10
EFFORT = 0.15
RANDOM_ORDER_COUNT = 2


def suggest_order(images):
    """Return the indices of the first `max(CASE_COUNTS)` of `images` that the review would suggest."""
    descriptors = [compute_descriptor(image) for image in images]
    selected_indices = []
    while len(selected_indices) < max(CASE_COUNTS):
        remaining_indices = [index for index in range(len(images)) if index not in selected_indices]
        unlabelled = [descriptors[index] for index in remaining_indices]
        labelled = [descriptors[index] for index in selected_indices]
        selected_indices.append(remaining_indices[select_next_case(unlabelled, labelled)])
    return selected_indices


def train_and_score(case_indices, training_split, test_split):
    """Return the mean Dice on `test_split` of a model trained on `case_indices` of `training_split`."""
    images, labels = training_split
    selected_images = [images[index] for index in case_indices]
    selected_labels = [labels[index] for index in case_indices]
    model = nd.train(selected_images, selected_labels, effort=EFFORT)
    test_cases = zip(*test_split, strict=True)
    return np.mean(
        [compute_dice(model.segment(image).mask, reference.data) for image, reference in test_cases]
    )


def run_benchmark(dataset_directory):
    """Print the Dice of suggested and of random cases, for each of `CASE_COUNTS`."""
    training_split = read_split(dataset_directory / "train")
    test_split = read_split(dataset_directory / "test")
    images, _ = training_split
    random_orders = [
        np.random.default_rng(seed).permutation(len(images)) for seed in range(RANDOM_ORDER_COUNT)
    ]
    for case_count in CASE_COUNTS:
        suggested_dice, *random_dice = (
            train_and_score(order[:case_count], training_split, test_split)
            for order in (suggest_order(images), *random_orders)
        )
        print_row(dataset_directory.name, case_count, suggested_dice, np.mean(random_dice))


if __name__ == "__main__":
    options = parse_arguments(__doc__, "echo-lv")
    print_row("Set", "Cases", "Suggested", "Random")
    for name in options.datasets:
        run_benchmark(options.data_directory / name)
