from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import napari_deform as nd
from napari_deform.core.progress import CancelledError, Progress
from napari_deform.data.labels import split_labels
from napari_deform.editing import stages
from napari_deform.editing.messages import describe_quality
from napari_deform.evaluation.suggestions import select_next_case
from napari_deform.geometry.masks import compute_dice
from napari_deform.networks import optimizer
from napari_deform.networks.unet.inference import Predictor
from napari_deform.networks.unet.network import SegmentationNetwork

BLADDER = {"bladder": [1]}


def make_annotations(cases):
    """Return the bladder annotations of `cases`."""
    return [annotation for case in cases for annotation in split_labels(case.image, case.labels, BLADDER)]


def train_bladder_model(cases, **options):
    """Return the model that `nd.train` makes from `cases`, without stages."""
    images = [case.image for case in cases]
    labels = [case.labels for case in cases]
    return nd.train(images, labels, structures=BLADDER, **options)


def find_true_mask(crop, cases):
    """Return the part of the true mask under `crop`, which must be part of the image of one of `cases`."""
    for case in cases:
        windows = sliding_window_view(case.image.data, crop.shape)
        for row, column in np.argwhere(windows[..., 0, 0] == crop[0, 0]):
            if np.array_equal(windows[row, column], crop):
                return sliding_window_view(case.labels.data, crop.shape)[row, column]
    pytest.fail("the crop is from none of the cases")


def test_first_stage_model_is_usable_and_does_not_affect_final_model(bladder_cases, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "MIN_EFFORT_RATIO", 0.1)  # for the first stage, but not the second
    previews = []
    progress = Progress(lambda fraction, preview: previews.append(preview))
    settings = nd.Settings(effort=0.01, seed=3)
    final_model = stages.train_in_stages(make_annotations(bladder_cases[:3]), settings, {}, progress=progress)
    early_models = [preview for preview in previews if isinstance(preview, nd.Model)]
    assert [model.stage for model in (*early_models, final_model)] == ["first", ""]

    early_models[0].save(tmp_path / "first.deform")
    result = nd.load(tmp_path / "first.deform").segment(bladder_cases[7].image)
    assert compute_dice(result.mask, bladder_cases[7].labels.data) > 0.85
    assert describe_quality(result.fits).endswith("by the first model")

    final_model.save(tmp_path / "staged.deform")
    train_bladder_model(bladder_cases[:3], effort=0.01, seed=3).save(tmp_path / "plain.deform")
    assert (tmp_path / "staged.deform").read_bytes() == (tmp_path / "plain.deform").read_bytes()


def test_update_stage_learns_new_cases_and_retains_old_ones(bladder_cases, bladder_model):
    def invert_contrast(case):
        return replace(case, image=case.image.with_data(-case.image.data.clip(-200, 200)))

    def compute_uncertainty(model, case):
        segmenter = model.segmenters[0]
        return Predictor(case.image).estimate_relative_uncertainty([segmenter.network_class])

    annotations = make_annotations([*bladder_cases[:5], *map(invert_contrast, bladder_cases[5:8])])
    models = []

    def cancel_at_first_model(fraction, preview):
        if isinstance(preview, nd.Model):
            models.append(preview)
            progress.cancel_event.set()

    progress = Progress(cancel_at_first_model)
    with pytest.raises(CancelledError):
        stages.train_in_stages(annotations, nd.Settings(), {}, current=bladder_model, progress=progress)
    (updated_model,) = models
    assert updated_model.stage == "updated"
    test_case = bladder_cases[8]
    assert compute_dice(updated_model.segment(test_case.image).mask, test_case.labels.data) > 0.93
    inverted_case = invert_contrast(test_case)
    old_uncertainty = compute_uncertainty(bladder_model, inverted_case)
    new_uncertainty = compute_uncertainty(updated_model, inverted_case)
    assert new_uncertainty < min(old_uncertainty / 2, 4)


def test_self_training_learns_correct_pseudo_labels_of_matching_scans_only(
    bladder_cases, heart_cases, monkeypatch
):
    rounds = []
    resume_training = SegmentationNetwork.resume_training

    def record_round(network, stacks, *arguments, **options):
        trained_network = resume_training(network, stacks, *arguments, **options)
        rounds.append((stacks, trained_network))
        return trained_network

    monkeypatch.setattr(SegmentationNetwork, "resume_training", record_round)
    unlabelled_cases = bladder_cases[3:7]
    images = [case.image for case in unlabelled_cases]
    noise_image = images[0].with_data(np.random.default_rng(0).normal(0, 300, images[0].data.shape))
    unrelated_images = [heart_cases[0].image, noise_image, np.zeros((9, 20, 20))]
    model = train_bladder_model(bladder_cases[:3], effort=0.05, unlabelled=[*images, *unrelated_images])

    stacks, trained_network = rounds[-1]
    pseudo_labelled_stacks = stacks[3:]
    assert len(pseudo_labelled_stacks) >= 3
    assert f"{len(pseudo_labelled_stacks)} of 7 unlabelled scans" in model.notes[-1]
    for labelled in pseudo_labelled_stacks:
        expected = find_true_mask(labelled.stack.values[0, ..., 0], unlabelled_cases)
        assert compute_dice(labelled.labels[0] == 1, expected) > 0.85
    assert model.segmenters[0].network_class.network.weights is trained_network.weights


def test_suggestion_prefers_unlabelled_cluster_unless_outlier_has_high_error():
    rng = np.random.default_rng(0)
    labelled_descriptors = np.zeros((1, 4))
    near_cluster = rng.normal(0, 0.1, (8, 4))
    far_cluster = rng.normal(3, 0.1, (5, 4))
    outlier = np.full((1, 4), -5)
    suggest_case = partial(
        select_next_case, np.vstack([near_cluster, far_cluster, outlier]), labelled_descriptors
    )
    assert suggest_case() in range(8, 13)
    assert suggest_case(np.repeat([0.05, 0.05, 0.9], [8, 5, 1])) == 13


def test_each_micro_batch_gets_half_of_threads(bladder_cases, monkeypatch):
    requested_counts = set()
    original_limit_threads = optimizer.limit_threads

    def record_thread_count(count):
        requested_counts.add(count)
        return original_limit_threads(1)

    monkeypatch.setattr(optimizer, "count_threads", lambda: 4)
    monkeypatch.setattr(optimizer, "limit_threads", record_thread_count)
    train_bladder_model(bladder_cases[:2], effort=0.001)
    assert requested_counts == {2}


@pytest.mark.skipif(torch.cuda.is_available(), reason="this computer has a GPU")
@pytest.mark.parametrize(
    ("device", "message"), [("cuda", "finds no device cuda"), ("gpu", "choose cpu, cuda, mps")]
)
def test_rejects_unavailable_or_unknown_device(bladder_cases, device, message):
    with pytest.raises(nd.DeformError, match=message):
        train_bladder_model(bladder_cases[:1], device=device)
