import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from napari_deform.networks.boundary import architecture, profiles
from napari_deform.networks.boundary.sampling import ProfileBatch
from napari_deform.networks.optimizer import orthogonalize_matrix
from napari_deform.networks.unet.architecture import compute_loss
from napari_deform.networks.unet.network import SegmentationNetwork
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY, FreeContour


def predict_reference_probabilities(weights, topology, profile_values, position_features, structure_index):
    """Return the boundary network's output, computed with explicit loops over points and cells."""
    cell_size = profiles.CELL_SIZE
    cell_count = profiles.CELL_COUNT
    point_count = topology.point_count
    windows = np.array(
        [
            [profile[cell * cell_size : (cell + 2) * cell_size].ravel() for cell in range(cell_count)]
            for profile in profile_values
        ]
    )
    position_embedding = (position_features @ weights["place"][structure_index])[:, None]
    hidden = windows @ weights["stem"] + weights["depth"][structure_index] + position_embedding
    for layer, (cell_dilation, point_dilation) in enumerate(topology.layer_dilations):
        activations = np.maximum(hidden, 0)
        for point, cell in np.ndindex(point_count, cell_count):
            taps = [
                activations[point, tap_cell] if 0 <= tap_cell < cell_count else 0 * activations[0, 0]
                for tap_cell in (cell - cell_dilation, cell, cell + cell_dilation)
            ]
            previous_activation = activations[point - point_dilation, cell]
            next_activation = activations[(point + point_dilation) % point_count, cell]
            taps.append((previous_activation + next_activation) / 2)
            hidden[point, cell] += np.concatenate(taps) @ weights[f"layer{layer}"] + weights[f"bias{layer}"]
    odds = np.exp((np.maximum(hidden, 0) @ weights["head"]).reshape(point_count, -1))
    return odds / (1 + odds.sum(1, keepdims=True))


def compute_uniform_loss(predicted_class, true_class, is_annotated, parent_classes=(0, 0)):
    """Return the U-Net loss when every pixel is of `true_class`, and confidently given `predicted_class`."""
    logits = 20 * torch.eye(3)[predicted_class].reshape(1, 3, 1, 1).repeat(1, 1, 4, 4)
    targets = torch.eye(4)[true_class].reshape(1, 4, 1, 1).repeat(1, 1, 4, 4)
    return float(compute_loss(logits, targets, torch.tensor([is_annotated]), parent_classes))


def test_batch_of_mixed_topologies_and_structures_matches_reference_implementation():
    rng = np.random.default_rng(0)
    weight_shapes = architecture.get_weight_shapes(4, 4, 2, len(CONTOUR_TOPOLOGY.layer_dilations))
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in weight_shapes.items()}
    batches = []
    expected = []
    for structure_index, topology in enumerate((FreeContour(21, 1), CONTOUR_TOPOLOGY)):
        profile_shape = 1, topology.point_count, len(profiles.SAMPLE_OFFSETS), 4
        profile_values = rng.standard_normal(profile_shape, np.float32)
        position_features = rng.standard_normal((1, topology.point_count, 4), np.float32)
        batches.append(ProfileBatch.from_shapes(profile_values, position_features, topology, structure_index))
        expected.append(
            predict_reference_probabilities(
                weights, topology, profile_values[0], position_features[0], structure_index
            )
        )
    batch = ProfileBatch.concatenate(batches)
    actual = architecture.predict_probabilities(weights, CONTOUR_TOPOLOGY.layer_dilations, batch)
    np.testing.assert_allclose(actual, np.vstack(expected), atol=1e-5)


@pytest.mark.parametrize("shape", [(20, 90), (90, 20)])
def test_orthogonalize_preserves_singular_vectors_and_equalizes_singular_values(shape):
    matrix = np.random.default_rng(0).normal(size=shape)
    left_vectors, _, right_vectors = np.linalg.svd(matrix, full_matrices=False)
    projected = left_vectors.T @ orthogonalize_matrix(torch.from_numpy(matrix)).numpy() @ right_vectors.T
    np.testing.assert_allclose(projected, np.diag(projected.diagonal()), atol=1e-9)
    assert (np.abs(projected.diagonal() - 1) < 0.35).all()


def test_loss_does_not_treat_unannotated_structure_as_background():
    assert compute_uniform_loss(predicted_class=2, true_class=0, is_annotated=[True, True]) > 10
    assert compute_uniform_loss(predicted_class=2, true_class=0, is_annotated=[True, False]) < 1e-3
    assert compute_uniform_loss(predicted_class=1, true_class=0, is_annotated=[True, False]) > 10
    nested_loss = compute_uniform_loss(
        predicted_class=2, true_class=1, is_annotated=[True, False], parent_classes=(0, 1)
    )
    assert nested_loss < 1e-3


def test_entry_points_do_not_import_pytorch():
    modules = "napari_deform.cli", "napari_deform.api", "napari_deform.plugin.widgets.main_dock"
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_fine_tuning_interpolates_weights_by_square_root_of_new_case_fraction(bladder_model, monkeypatch):
    network = replace(bladder_model.segmenters[0].network_class.network, case_count=6)
    shifted_network = replace(network, weights={name: weight + 4 for name, weight in network.weights.items()})
    monkeypatch.setattr(SegmentationNetwork, "resume_training", lambda *_, **__: shifted_network)
    monkeypatch.setattr("napari_deform.networks.unet.network.extend_postprocessing", lambda config, _: config)
    labelled = SimpleNamespace(stack=SimpleNamespace(brightness=network.plan.brightness))
    tuned_network = network.fine_tune([labelled] * 2, schedule=None)
    assert tuned_network.case_count == 8
    np.testing.assert_allclose(tuned_network.weights["head.weight"], network.weights["head.weight"] + 2, 1e-5)
