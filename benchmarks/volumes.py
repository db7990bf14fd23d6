"""M-rep segmentation with no start: by number of cases, by energy, and with and without legality."""

import inspect
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
from common import parse_arguments, print_peak_memory, print_row, read_split, run_timed, subsample_cases

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.mrep.optimise import optimise_figure
from napari_deform.synthetic.volumes import make_pelvic_ct

DAY_COUNT = 8
SMALL_CASE_COUNT = 3


@contextmanager
def disable_legality():
    """Patch out the legality constraints, for which training and segmentation have no option."""

    def optimise_unconstrained(*arguments, **options):
        call = inspect.signature(optimise_figure).bind(*arguments, **options)
        return optimise_figure(**call.arguments | {"legal": False})

    with ExitStack() as stack:
        for module in ("population", "subfigures"):
            stack.enter_context(patch(f"napari_deform.mrep.{module}.optimise_figure", optimise_unconstrained))
        stack.enter_context(
            patch("napari_deform.mrep.manifold.interpolate_while_legal", lambda start, target: target)
        )
        yield


LEGALITY_CONTEXTS = {"on": nullcontext, "off": disable_legality}


def run_trial(training_split, test_split, **settings):
    """Train with `settings` on one (images, labels) split, and test on another.

    Return the mean and minimum Dice, the fraction of legal results, the median seconds per scan, and the
    seconds of training.
    """
    test_images, test_labels = test_split
    model, training_seconds = run_timed(nd.train, *training_split, kind="mrep", **settings)
    results, seconds = zip(*(run_timed(model.segment, image) for image in test_images), strict=True)
    dice_scores = [
        compute_dice(result.mask, labels.data == model.structures[0].value)
        for result, labels in zip(results, test_labels, strict=True)
    ]
    legal_fraction = np.mean([result.fit.mrep.is_legal for result in results])
    return [np.mean(dice_scores), min(dice_scores), legal_fraction, np.median(seconds), training_seconds]


def run_dataset_benchmark(dataset_directory):
    """Print a row for a few training cases, and a row for each energy and legality with all of them."""
    images, labels = read_split(dataset_directory / "train")
    test_split = read_split(dataset_directory / "test")
    if len(images) > SMALL_CASE_COUNT:
        scores = run_trial(subsample_cases(images, labels, SMALL_CASE_COUNT), test_split)
        print_row(dataset_directory.name, "learned", SMALL_CASE_COUNT, "on", *scores)
    for energy in ("learned", "quantile"):
        for legality, legality_context in LEGALITY_CONTEXTS.items():
            with legality_context():
                scores = run_trial((images, labels), test_split, energy=energy)
            print_row(dataset_directory.name, energy, len(images), legality, *scores)


def run_leave_one_day_out(organ, label_value):
    """Repeat the experiment of Han et al.: train on all days of one patient but the day to segment."""
    daily_cases = [make_pelvic_ct(0, day) for day in range(DAY_COUNT)]

    def run_fold(day):
        training_split = list(zip(*daily_cases[:day], *daily_cases[day + 1 :], strict=True))
        test_split = list(zip(daily_cases[day], strict=True))
        return run_trial(training_split, test_split, structures={organ: [label_value]}, energy="quantile")

    for legality, legality_context in LEGALITY_CONTEXTS.items():
        with legality_context():
            fold_scores = np.array([run_fold(day) for day in range(DAY_COUNT)])
        means = fold_scores.mean(0)
        min_dice = fold_scores[:, 1].min()
        print_row(f"phantom {organ}", "quantile", DAY_COUNT - 1, legality, means[0], min_dice, *means[2:])


if __name__ == "__main__":
    options = parse_arguments(__doc__, "hippocampus", "prostate-mr")
    print_row(
        "Set", "Energy", "Cases", "Legality", "Dice", "Worst", "Legal results", "Scan, s", "Training, s"
    )
    for name in options.datasets:
        run_dataset_benchmark(options.data_directory / name)
    run_leave_one_day_out("bladder", 1)
    run_leave_one_day_out("prostate", 2)
    print_peak_memory()
