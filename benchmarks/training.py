"""Time to the first model and to an update, and the effect of unlabelled scans of other organs."""

from contextlib import suppress
from itertools import islice

import numpy as np
from common import parse_arguments, print_row, read_split, run_timed

import napari_deform as nd
from napari_deform.core.progress import CancelledError, Progress
from napari_deform.core.threads import limit_blas_threads
from napari_deform.data.labels import split_labels
from napari_deform.editing.stages import train_in_stages
from napari_deform.geometry.masks import compute_dice


def compute_mean_dice(model, test_split):
    """Return the mean Dice of `model` over its structures, on every second case of `test_split`."""
    dice_scores = []
    for image, reference in islice(zip(*test_split, strict=True), 0, None, 2):
        prediction = model.segment(image).mask
        for structure in model.structures:
            dice_scores.append(compute_dice(prediction == structure.value, reference.data == structure.value))
    return np.mean(dice_scores)


def train_early_model(annotations, current_model=None):
    """Return the first model that staged training previews, and cancel the later stages."""
    models = []

    def cancel_on_model(fraction, preview):
        if isinstance(preview, nd.Model):
            models.append(preview)
            raise CancelledError

    with limit_blas_threads(), suppress(CancelledError):
        progress = Progress(cancel_on_model)
        train_in_stages(annotations, nd.Settings(), {}, current=current_model, progress=progress)
    return models[0]


def measure_stage_times(dataset_directory):
    """Print the time to the first model, its Dice, and the time to update it."""
    training_cases = zip(*read_split(dataset_directory / "train"), strict=True)
    annotations = [annotation for case in training_cases for annotation in split_labels(*case)]
    first_model, first_seconds = run_timed(train_early_model, annotations)
    mean_dice = compute_mean_dice(first_model, read_split(dataset_directory / "test"))
    _, update_seconds = run_timed(train_early_model, annotations, first_model)
    print_row(dataset_directory.name, f"{first_seconds:.1f}", mean_dice, f"{update_seconds:.1f}")


def measure_self_training_robustness(data_directory, effort=0.25):
    """Print the Dice from three labelled patients, without unlabelled scans and with a mixed set of them.

    Two thirds of the mixed set are hearts, and one third are abdomens or prostates.
    """
    heart_directory = data_directory / "heart-stacks"
    test_split = read_split(heart_directory / "test")
    images, labels = read_split(heart_directory / "train")
    other_organ_images = [
        image
        for name in ("abdomen-mr", "prostate-mr")
        for image in read_split(data_directory / name / "train")[0][:5]
    ]
    mixed_images = [*sorted((heart_directory / "unlabelled").iterdir())[:20], *other_organ_images]
    for description, unlabelled in (("none", []), ("a third of other organs", mixed_images)):
        model = nd.train(images[:6], labels[:6], unlabelled=unlabelled, effort=effort)
        note = model.notes[-1] if unlabelled else ""
        print_row(f"Unlabelled: {description}", compute_mean_dice(model, test_split), note)


def warm_up(data_directory):
    """Train briefly on one case, to load the libraries as the dock does when it opens."""
    images, labels = read_split(data_directory / "echo-lv" / "train")
    nd.train(images[:1], labels[:1], effort=0.001)


if __name__ == "__main__":
    options = parse_arguments(__doc__, "echo-lv", "blood-cells", "heart-stacks", "hippocampus")
    warm_up(options.data_directory)
    print_row("Set", "First model, s", "Its Dice", "Update, s")
    for name in options.datasets:
        measure_stage_times(options.data_directory / name)
    measure_self_training_robustness(options.data_directory)
