"""Dice before and after fine-tuning on three cases, on the original test images and on inverted ones."""

import numpy as np
from common import parse_arguments, print_row, read_split, run_timed

import napari_deform as nd


def format_mean_dice(model, images, labels):
    """Return the mean Dice of `model` over all structures of `images`, as text."""
    dice_scores = [
        row["dice"]
        for image, reference in zip(images, labels, strict=True)
        for row in nd.score(model.segment(image), reference)
    ]
    return f"{np.mean(dice_scores):.4f}"


def invert_intensities(images):
    """Return `images` with each intensity subtracted from its image's maximum."""
    return [image.with_data(image.data.max() - image.data) for image in images]


def run_benchmark(dataset_directory, base_model):
    """Fine-tune `base_model` on the first three test cases, and print its Dice on the next twelve."""
    images, labels = read_split(dataset_directory / "test")
    fine_tuned_model, seconds = run_timed(nd.train, images[:3], labels[:3], model=base_model)
    inverted_model = nd.train(invert_intensities(images[:3]), labels[:3], model=base_model)
    test_images = images[3:15]
    test_labels = labels[3:15]
    original_scores = [
        format_mean_dice(model, test_images, test_labels)
        for model in (base_model, fine_tuned_model, inverted_model)
    ]
    inverted_scores = [
        format_mean_dice(model, invert_intensities(test_images), test_labels)
        for model in (base_model, inverted_model)
    ]
    print_row(dataset_directory.name, *original_scores, *inverted_scores, round(seconds))


if __name__ == "__main__":
    options = parse_arguments(__doc__, "echo-lv", "lungs-xray", "heart-stacks", "prostate-mr")
    print_row("Set", "Before", "After", "After inverted ones", "Inverted, before", "After", "Seconds")
    for name in options.datasets:
        directory = options.data_directory / name
        run_benchmark(directory, nd.train(*read_split(directory / "train")))
