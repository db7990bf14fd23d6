"""Accuracy with no start: the final shapes, their U-Net alone, and a baseline U-Net."""

import time
from functools import partial

import numpy as np
from common import (
    MULTI_STRUCTURE_DATASETS,
    SINGLE_STRUCTURE_DATASETS,
    parse_arguments,
    print_peak_memory,
    print_row,
    read_split,
    run_timed,
)
from unet import BaselineSegmenter

import napari_deform as nd
from napari_deform.geometry.overlap import compute_overlap_metrics
from napari_deform.geometry.sampling import sample_points
from napari_deform.networks.unet.inference import Predictor, isolate_instance

BASELINE_TIME_FACTORS = (1, 4, 10)  # of our training's CPU time; it stops once it matches our Dice


def segment_with_shapes(model, scan):
    """Return the label array of the final shapes of `model` on `scan`."""
    return model.segment(scan).mask


def segment_with_network_only(model, scan):
    """Return the label array of the U-Net components that initialise the shapes of `model` on `scan`.

    The components are filtered as in `Model.segment`, so any difference is due to the shapes alone.
    """
    labels = np.zeros(scan.data.shape, np.uint8)
    prediction = Predictor(scan).predict_instances(model.segmenters[0].network_class.network, None)
    if not prediction:
        return labels
    probability_map = prediction.probability_map
    for segmenter in model.segmenters:
        class_index = segmenter.network_class.class_index
        class_log_odds = probability_map.compute_logits(class_index)
        log_odds = isolate_instance(class_log_odds, prediction.instance_labels[class_index - 1] > 0)
        if scan.is_volume:
            field = probability_map.to_volume_scan(log_odds, scan)
        else:
            field = probability_map.make_2d_scan(log_odds[0], scan)
        if not (log_odds > 0).any():
            continue
        box = scan.get_box_around(field.to_mm(np.argwhere(field.data > 0)), 2 * probability_map.pixel_size)
        if box:
            points = scan.to_mm(np.moveaxis(np.mgrid[box], 0, -1))
            is_inside = (sample_points(field, points) > 0) & field.contains_points(points)
            labels[box][is_inside] = segmenter.structure.value
    return labels


def score_method(segment, images, references, label_values):
    """Return the mean Dice, the worst case's Dice, the mean HD95 where defined, and the median seconds.

    `segment` maps each of `images` to a label array, which is compared with `references` on `label_values`.
    """

    def compute_metrics(prediction, reference, value):
        mask_pair = reference.with_data(prediction == value), reference.with_data(reference.data == value)
        return compute_overlap_metrics([mask_pair], 2)

    predictions, seconds = zip(*(run_timed(segment, image) for image in images), strict=True)
    metrics_by_case = [
        [compute_metrics(prediction, reference, value) for value in label_values]
        for prediction, reference in zip(predictions, references, strict=True)
    ]
    dice, hd95 = (
        np.array([[metrics.get(key, np.nan) for metrics in case_metrics] for case_metrics in metrics_by_case])
        for key in ("dice", "hd95")
    )
    return f"{dice.mean():.4f}", dice.mean(1).min(), f"{np.nanmean(hd95):.2f}", np.median(seconds)


def run_benchmark(dataset_directory):
    """Print a row for each method on one dataset."""
    training_split = read_split(dataset_directory / "train")
    test_split = read_split(dataset_directory / "test")
    start_time = time.process_time()
    model = nd.train(*training_split)
    training_seconds = time.process_time() - start_time
    label_values = [structure.value for structure in model.structures]
    kinds = " ".join(segmenter.kind for segmenter in model.segmenters)

    shape_scores = score_method(partial(segment_with_shapes, model), *test_split, label_values)
    print_row(dataset_directory.name, f"Shapes ({kinds})", *shape_scores, round(training_seconds))
    scores = score_method(partial(segment_with_network_only, model), *test_split, label_values)
    print_row(dataset_directory.name, "Network alone", *scores, "")
    for factor in BASELINE_TIME_FACTORS:
        seconds = factor * training_seconds
        scores = score_method(BaselineSegmenter(*training_split, seconds).segment, *test_split, label_values)
        print_row(dataset_directory.name, "Baseline U-Net", *scores, round(seconds))
        if float(scores[0]) >= float(shape_scores[0]):
            break


if __name__ == "__main__":
    options = parse_arguments(__doc__, *MULTI_STRUCTURE_DATASETS, *SINGLE_STRUCTURE_DATASETS)
    print_row("Set", "Method", "Dice", "Worst", "HD95", "Scan, s", "Training, CPU-s")
    for name in options.datasets:
        run_benchmark(options.data_directory / name)
    print_peak_memory()
