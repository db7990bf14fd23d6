"""The `demo` command, on synthetic pelvic CT."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from napari_deform.cli.console import print_message, show_progress
from napari_deform.core.errors import DeformError
from napari_deform.data.drawings import Drawing
from napari_deform.data.labels import split_labels
from napari_deform.geometry.curves import fill
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.outputs.directory import OutputDirectory
from napari_deform.io.scans import write_scan
from napari_deform.model.model import Model
from napari_deform.model.settings import Settings
from napari_deform.synthetic.pictures import make_pelvic_ct, make_rough_outline
from napari_deform.workflows.train import train_model

TRAINING_COUNT = 5
TEST_COUNT = 5
EFFORT = 0.2  # enough for the synthetic bladders, in under a minute on two cores


def has_display() -> bool:
    return sys.platform in ("win32", "darwin") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def run_in_napari() -> None:
    if not (find_spec("PyQt6") or find_spec("PySide6") or find_spec("PyQt5")):
        raise DeformError("napari needs Qt; install napari-deform with its extra `all`, or add --no-window")
    from napari_deform.plugin.demo import show

    show()


def run_in_terminal(output_directory: Path) -> None:
    """Train, segment and print the scores. The model, images and masks go to `output_directory`."""
    with OutputDirectory(output_directory).stage_outputs(".demo") as staging_directory:
        _train_and_segment(staging_directory)
    print_message(f"The model, images and masks are in {output_directory}")


def _train_and_segment(output_directory: Path) -> None:
    phantoms = [make_pelvic_ct(seed) for seed in range(TRAINING_COUNT + TEST_COUNT)]
    annotations = [
        annotation
        for phantom in phantoms[:TRAINING_COUNT]
        for annotation in split_labels(phantom.image, phantom.labels, {"bladder": [1]})
    ]
    with show_progress("Training") as progress:
        model = train_model(annotations, Settings(effort=EFFORT), progress=progress)
    model.save(output_directory / "bladder.deform")
    print_message(f"Trained on {TRAINING_COUNT} synthetic CT slices. Dice on {TEST_COUNT} new ones:")
    print_message(f"{'case':24}{'rough start':>12}{'edge snake':>12}{'trained':>12}")
    for seed, phantom in enumerate(phantoms[TRAINING_COUNT:]):
        image = phantom.image
        truth = phantom.labels.data
        rough_outline = make_rough_outline(phantom.outlines["bladder"], seed)
        start = [Drawing(image.to_index(rough_outline))]
        masks = [
            fill(rough_outline, image),
            Model().segment(image, start).mask,
            model.segment(image, start).mask,
        ]
        write_scan(output_directory / "images" / f"{image.name}.nii.gz", image)
        write_scan(output_directory / "masks" / f"{image.name}.nii.gz", image.with_data(masks[-1]))
        print_message(f"{image.name:24}" + "".join(f"{compute_dice(mask, truth):12.3f}" for mask in masks))
