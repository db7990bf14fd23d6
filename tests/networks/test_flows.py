import numpy as np
import pytest
from scipy import ndimage

from napari_deform.data.labels import split_training_labels
from napari_deform.geometry.scan import Scan
from napari_deform.model.training_data import TrainingStacks, group_by_structure, resolve_label_mode
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.component_statistics import learn_postprocessing
from napari_deform.networks.unet.flows import compute_flows, find_basins
from napari_deform.networks.unet.patch_sampling import PatchSource, iter_batches
from napari_deform.networks.unet.plan import plan_network
from napari_deform.networks.unet.resampling import reflect_points
from napari_deform.synthetic import pictures


def make_plan(cases):
    """Return the plan, post-processing and stacks for (image, labels) pairs."""
    annotations = [item for image, labels in cases for item in split_training_labels(image, labels)]
    annotations, _ = resolve_label_mode(annotations, None)
    stacks = TrainingStacks.from_annotations(list(group_by_structure(annotations).values()), annotations)
    postprocessing = learn_postprocessing(stacks.labelled_stacks, stacks.parent_classes)
    return plan_network(stacks.labelled_stacks, 0, postprocessing), postprocessing, stacks.labelled_stacks


def compute_agreement(labels, basins):
    """Return the fraction of the pixels of `labels` on which labels and basins are each other's commonest."""
    counts = np.zeros((labels.max() + 1, basins.max() + 1))
    np.add.at(counts, (labels[labels > 0], basins[labels > 0]), 1)
    return min(counts.max(0).sum(), counts.max(1).sum()) / counts.sum()


@pytest.mark.parametrize("radius", [8, 40])
def test_flow_of_disc_is_radial(radius):
    offsets = np.moveaxis(np.indices((101, 101)), 0, -1) - 50
    distances = np.linalg.norm(offsets, axis=-1)
    flows = compute_flows((distances < radius).astype(int), np.ones(2))
    is_tested = (distances > 0.3 * radius) & (distances < radius)
    assert np.mean(-(flows * offsets).sum(-1)[is_tested] / distances[is_tested]) > 0.98
    assert not flows[distances >= radius].any()


@pytest.mark.parametrize("seed", range(3))
def test_basins_of_true_flows_are_instances_through_slices(seed):
    labels = pictures.make_nuclei(seed)[1].data
    stack = np.array([labels, np.roll(labels, 2, 0)])
    flows = np.array([np.moveaxis(compute_flows(plane, np.ones(2)), -1, 0) for plane in stack])
    assert ndimage.label(labels)[1] < 0.6 * labels.max()
    assert compute_agreement(stack, find_basins(flows, stack > 0)) > 0.98


def test_augmented_flows_point_to_centre():
    rows, columns = np.indices((150, 300))
    image = Scan.from_array(np.random.default_rng(0).random(rows.shape), (2, 1))
    discs = np.hypot(2 * (rows % 30 - 15), columns % 60 - 30) < 18
    plan, postprocessing, (labelled,) = make_plan([(image, image.with_data(discs))])
    rng = np.random.default_rng(0)
    batch = next(iter_batches([PatchSource(labelled, plan, postprocessing, rng)], plan, Schedule(1), rng))
    for targets in batch.targets:
        instance_labels = ndimage.label(targets[1] > 0.5)[0]
        expected = np.moveaxis(compute_flows(instance_labels, np.ones(2)), -1, 0)
        assert np.median((expected * targets[-2:]).sum(0)[instance_labels > 0]) > 0.9


def test_only_many_compact_objects_get_flows(neck_cases):
    assert make_plan([pictures.make_nuclei(seed) for seed in range(3)])[0].flow_classes == (1,)
    assert make_plan(neck_cases[:3])[0].flow_classes == ()
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(300, 300)), 6)
    vessels = np.abs(field) < 0.15 * field.std()
    assert ndimage.label(vessels)[1] > 5
    assert make_plan([(Scan.from_array(field), Scan.from_array(vessels))])[0].flow_classes == ()


def test_reflected_points_match_symmetric_padding():
    image = np.arange(35).reshape(5, 7)
    points = np.moveaxis(np.mgrid[:1, -9:14, -9:16], 0, -1).astype(np.float32)
    _, rows, columns = np.moveaxis(reflect_points(points, image.shape)[0].round().astype(int), -1, 0)
    np.testing.assert_array_equal(image[rows, columns], np.pad(image, 9, "symmetric"))
