"""Argument parsing, data loading, timing and output for the benchmarks."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

import napari_deform as nd
from napari_deform.geometry import polygons

MULTI_STRUCTURE_DATASETS = "heart-stacks", "abdomen-mr", "head-neck-ct", "lungs-xray", "blood-cells"
SINGLE_STRUCTURE_DATASETS = "echo-lv", "cardiac-mr-lv", "fetal-head", "hippocampus", "prostate-mr"


def parse_arguments(description, *default_datasets):
    """Return the options `data_directory` and `datasets`, which defaults to `default_datasets`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data_directory", type=Path, help="a directory of datasets, each with {train,test}/{images,labels}"
    )
    parser.add_argument("datasets", nargs="*", default=default_datasets)
    return parser.parse_args()


def read_split(split_directory):
    """Return a list of the images in `split_directory`, and a list of their labels."""
    image_paths = sorted((split_directory / "images").iterdir())
    images = [nd.read_scan(path) for path in image_paths]
    labels = [nd.read_scan(split_directory / "labels" / path.name) for path in image_paths]
    return images, labels


def trace_longest_contour(mask):
    """Return the outer contour of the 2D scan `mask` that has the most points, in mm."""
    pieces = polygons.trace_mask(mask.with_data(mask.data > 0))
    return max((outer for outer, *_ in pieces), key=len)


def subsample_cases(images, labels, count):
    """Return `count` of `images` and of `labels`, at evenly spaced indices."""
    indices = np.linspace(0, len(images) - 1, count).round().astype(int)
    return [images[index] for index in indices], [labels[index] for index in indices]


def run_timed(function, *args, **kwargs):
    """Return the result of `function(*args, **kwargs)`, and its duration in seconds."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def print_peak_memory():
    """Print the peak resident memory of this process."""
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Peak memory: {megabytes:.0f} MB")


def print_row(*cells):
    """Print `cells` as a row of a Markdown table, with floats to three decimals."""
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)
