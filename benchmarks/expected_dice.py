"""How well the expected Dice and the flags predict the true errors on a dataset."""

import numpy as np
from common import MULTI_STRUCTURE_DATASETS, SINGLE_STRUCTURE_DATASETS, parse_arguments, print_row, read_split
from scipy.stats import spearmanr

import napari_deform as nd


def compute_first_decile_fraction(errors):
    """Return the fraction of the sum of `errors` that the first tenth of its elements contribute."""
    cumulative_errors = np.r_[0, errors.cumsum()]
    return np.interp(len(errors) / 10, np.arange(len(errors) + 1), cumulative_errors) / errors.sum()


def run_benchmark(dataset_directory, model):
    """Print how the assessments of `model` compare with its true Dice on the test cases."""
    true_dice_rows = []
    expected_dice_rows = []
    flag_rows = []
    sort_keys = []
    for image, labels in zip(*read_split(dataset_directory / "test"), strict=True):
        result = model.segment(image)
        dice_by_structure = {row["structure"]: row["dice"] for row in nd.score(result, labels)}
        assessments = [result.assessments[name] for name in dice_by_structure]
        true_dice_rows.append(list(dice_by_structure.values()))
        expected_dice_rows.append([assessment.expected_dice for assessment in assessments])
        flag_rows.append([bool(assessment.flags) for assessment in assessments])
        # The review sorts its cases by this key.
        sort_keys.append(min((not assessment.flags, assessment.expected_dice) for assessment in assessments))
    true_dice = np.array(true_dice_rows)
    expected_dice = np.array(expected_dice_rows)
    is_flagged = np.array(flag_rows)
    case_errors = (1 - true_dice).sum(1)
    review_order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    print_row(
        dataset_directory.name,
        np.mean(list(model.expected_dice.values())),
        true_dice.mean(),
        np.abs(expected_dice - true_dice).mean(),
        f"{spearmanr(expected_dice.ravel(), true_dice.ravel())[0]:.2f}",
        f"{is_flagged.mean():.0%}",
        np.count_nonzero((true_dice < 0.5) & ~is_flagged),
        f"{compute_first_decile_fraction(case_errors[review_order]):.0%}",
        f"{compute_first_decile_fraction(np.sort(case_errors)[::-1]):.0%}",
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, *MULTI_STRUCTURE_DATASETS, *SINGLE_STRUCTURE_DATASETS)
    print_row("Set", "Expected", "Dice", "Error", "Rank", "Flagged", "Wrong and ok", "First tenth", "At best")
    for name in options.datasets:
        directory = options.data_directory / name
        run_benchmark(directory, nd.train(*read_split(directory / "train")))
