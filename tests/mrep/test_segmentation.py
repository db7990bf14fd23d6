import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage

import napari_deform as nd
from napari_deform.geometry import curves, meshes, polygons
from napari_deform.geometry.masks import compute_dice
from napari_deform.mrep.population import mirror_scan
from napari_deform.mrep.separation import resolve_overlaps
from napari_deform.synthetic.volumes import WarpedEllipsoid, get_voxel_positions, make_centred_grid


def make_chiral_case(seed, spacing=(1.5, 1.5, 1.5)):
    """Return the image and mask of an object that differs strongly from its mirror image."""
    rng = np.random.default_rng(seed)
    grid = make_centred_grid(np.full(3, 80), spacing)
    ellipsoid = WarpedEllipsoid(tuple(rng.uniform(0.9, 1.1, 3) * (22, 13, 8)), 0.02, 0.02, 0.03)
    rotation = np.array([[0.8, 0.6, 0], [-0.6, 0.8, 0], [0, 0, 1]])
    mask = ellipsoid.evaluate_level_set((get_voxel_positions(grid) - rng.normal(0, 3, 3)) @ rotation) < 0
    return grid.with_data(100 + 50.0 * mask + rng.normal(0, 10, mask.shape)), grid.with_data(mask)


def test_finds_organs_in_shifted_and_padded_scan(pelvic_volumes, pelvis_model, tmp_path):
    image, labels = pelvic_volumes[3]
    padding = (20, 1), (0, 90), (70, 0)
    padded_image = nd.Scan(np.pad(image.data, padding, constant_values=-1000), image.affine)
    pelvis_model.save(tmp_path / "m.deform")
    result = nd.load(tmp_path / "m.deform").segment(padded_image)
    assert [fit.structure.name for fit in result.parts] == ["bladder", "prostate"]
    for fit in result.parts:
        value = fit.structure.value
        assert compute_dice(result.mask == value, np.pad(labels.data, padding) == value) > 0.92
        assert fit.mrep.is_legal
        assert fit.confidence > 0.7
        assert fit.uncertainty.shape == (len(fit.mrep.boundary),)


def test_scan_without_organs_gives_no_confident_fit(pelvic_volumes, pelvis_model):
    image, labels = pelvic_volumes[4]
    fat = np.random.default_rng(0).normal(-60, 12, image.data.shape)
    erased_mask = ndimage.binary_dilation(labels.data > 0, iterations=3)
    erased_image = image.with_data(np.where(erased_mask, fat, image.data))
    assert all(fit.confidence < 0.5 for fit in pelvis_model.segment(erased_image).parts)


def test_click_or_box_selects_one_of_two_objects(pelvic_volumes, pelvis_model):
    (first_image, first_labels), (second_image, second_labels) = pelvic_volumes[3:]
    image = first_image.with_data(np.concatenate([first_image.data, second_image.data], 2))
    instance_ids = np.concatenate([first_labels.data == 2, 2 * (second_labels.data == 2)], 2)
    centres = [np.argwhere(instance_ids == instance_id).mean(0).round() for instance_id in (1, 2)]
    corners = centres[1] + 24 * np.array([[0, -1, -1], [0, -1, 1], [0, 1, 1], [0, 1, -1]])
    box = nd.Drawing.from_shape(corners, "rectangle")
    for instance_id, start in ((1, centres[0] + 3), (2, [box])):
        mask = pelvis_model["prostate"].segment(image, start).mask
        assert compute_dice(mask, instance_ids == instance_id) > 0.92


def test_start_outline_constrains_fit(pelvic_volumes, pelvis_model):
    image, labels = pelvic_volumes[3]
    plane = int(np.argwhere(labels.data == 2)[:, 0].mean()), None, None
    true_outline = polygons.trace_mask(labels.with_data(labels.data == 2).extract_plane(plane))[0][0]
    enlarged_outline = true_outline + 0.13 * (true_outline - true_outline.mean(0))
    result = pelvis_model.segment(image, [nd.Drawing.from_contour(enlarged_outline, image, plane)])
    expected_mask = curves.fill(enlarged_outline, image.extract_plane(plane))
    assert compute_dice(result.mask[plane[0]] == 2, expected_mask) > 0.97


@pytest.mark.parametrize("as_mrep", [False, True])
def test_accepts_start_shape_from_another_frame_of_reference(as_mrep, pelvic_volumes, pelvis_model):
    image, labels = pelvic_volumes[4]
    affine = from_matvec(np.eye(3), [400, -250, 90]) @ labels.affine @ np.diag([1, 2, 1, 1])
    previous_mask = nd.Scan(2 * (labels.data[:, ::2] == 2), affine)
    start = nd.fit_mrep(previous_mask).mrep if as_mrep else previous_mask
    result = pelvis_model["prostate"].segment(image, start)
    assert compute_dice(result.mask, labels.data == 2) > 0.92


def test_trains_one_model_on_mixed_lateralities_spacings_and_orientations():
    cases = [
        tuple(nd.Scan(scan.data.T, scan.affine[:, [2, 1, 0, 3]]) for scan in make_chiral_case(0)),
        make_chiral_case(1, (3, 1, 1)),
        tuple(map(mirror_scan, make_chiral_case(2))),
        make_chiral_case(3, (1, 2, 1)),
    ]
    model = nd.train(*zip(*cases, strict=True), effort=0.08)
    training_shapes = model.segmenters[0].training_shapes
    assert [training_shape.mirrored for training_shape in training_shapes] == [False, False, True, False]
    assert min(training_shape.dice for training_shape in training_shapes) > 0.95
    figures = [training_shape.shape.mrep.main for training_shape in training_shapes]
    centred_tips = np.array([figure.tips - figure.tips.mean(0) for figure in figures])
    # The atoms correspond across cases.
    assert np.linalg.norm(centred_tips - centred_tips.mean(0), axis=-1).mean() < 2
    for is_mirrored in (False, True):
        image, mask = map(mirror_scan, make_chiral_case(9)) if is_mirrored else make_chiral_case(9)
        result = model.segment(image)
        assert compute_dice(result.mask, mask.data) > 0.92
        assert result.fit.mirrored == is_mirrored
        assert result.fit.mrep.is_legal


def test_quantile_model_segments_after_save_and_load(pelvic_volumes, tmp_path):
    images, training_labels = zip(*pelvic_volumes[:4], strict=True)
    model = nd.train(images, training_labels, structures={"bladder": [1]}, energy="quantile", effort=0.1)
    model.save(tmp_path / "q.deform")
    image, labels = pelvic_volumes[4]
    result = nd.load(tmp_path / "q.deform").segment(image)
    assert compute_dice(result.mask, labels.data == 1) > 0.9
    assert result.fit.mrep.is_legal


def test_resolve_overlaps_separates_neighbours_but_not_nested_shapes():
    mrep = nd.fit_mrep(WarpedEllipsoid().make_mask()).mrep
    grid = make_centred_grid(np.full(3, 90), (1, 1, 1))

    def count_overlapping_voxels(other_mrep):
        first_mask, second_mask = (
            meshes.as_mask(resolved.boundary, resolved.faces, grid)
            for resolved in resolve_overlaps([mrep, other_mrep])
        )
        return (first_mask & second_mask).sum()

    shifted_mrep = mrep.moved(from_matvec(np.eye(3), [0, 0, 18]))
    assert count_overlapping_voxels(shifted_mrep) == 0
    nested_mrep = mrep.moved(np.diag([0.5, 0.5, 0.5, 1]))
    assert count_overlapping_voxels(nested_mrep) == pytest.approx(mrep.volume / 8, rel=0.05)


def test_rejects_implausibly_large_voxels(pelvis_model, pelvic_volumes):
    image = pelvic_volumes[3][0]
    with pytest.raises(nd.DeformError, match="check the voxel size"):
        pelvis_model.segment(nd.Scan.from_array(image.data, 20 * image.spacing))
