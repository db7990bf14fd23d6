"""Suggesting the next case of a review to label."""

from functools import lru_cache

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress, map_in_threads
from napari_deform.core.subsampling import subsample_evenly
from napari_deform.data.case import Status
from napari_deform.editing.review.store import Review
from napari_deform.editing.review.tasks import get_unlabelled_cases
from napari_deform.evaluation.suggestions import compute_descriptor, select_next_case
from napari_deform.geometry.scan import Array
from napari_deform.io.datasets.cases import Case

MAX_CANDIDATES = 200


def suggest_case(review: Review, progress: Progress = NO_PROGRESS) -> str:
    """Return the name of the unlabelled case in `review` that is the most informative to label."""
    review.saves.flush()
    unlabelled = get_unlabelled_cases(review)
    unlabelled_names = {case.name for case in unlabelled}
    labelled = [
        case
        for name, case in review.cases.items()
        if name not in unlabelled_names and review.get_entry(name).verdict is not Status.REJECTED
    ]
    cases = [*subsample_evenly(unlabelled, MAX_CANDIDATES), *labelled]
    features = {
        case.name: vector
        for case, vector in zip(cases, map_in_threads(_compute_features, cases, progress), strict=True)
        if vector is not None
    }
    if not (candidates := [name for name in features if name in unlabelled_names]):
        raise DeformError("every case that can be read has labels or a verdict")
    expected_dice = [review.results.get_expected_dice(name) for name in candidates]
    errors = np.array([1 if dice is None else 1 - dice for dice in expected_dice])
    labelled_features = [vector for name, vector in features.items() if name not in unlabelled_names]
    return candidates[select_next_case([features[name] for name in candidates], labelled_features, errors)]


@lru_cache(4096)
def _compute_features(case: Case) -> Array | None:
    """Return None if the case cannot be read, which the user is told on opening it."""
    try:
        return compute_descriptor(case.read_image())
    except DeformError:
        return None
