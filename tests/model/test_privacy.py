"""A model file must not reveal the shapes or names of its training cases."""

import io
import zipfile

import numpy as np
import pytest
from skimage.draw import polygon2mask

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.mrep import initialization
from napari_deform.snake.topologies import CONTOUR_TOPOLOGY
from napari_deform.synthetic.volumes import WarpedEllipsoid

ANGLES = np.linspace(0, 2 * np.pi, 200, endpoint=False)


def make_blob_outline(seed, roughness=0.012):
    """Return a circle of radius 25 with random harmonics, whose relative amplitude has SD `roughness`."""
    rng = np.random.default_rng(seed)
    frequencies = np.arange(2, 9)[:, None]
    amplitudes = rng.normal(0, roughness, frequencies.shape)
    phases = rng.uniform(0, 7, (7, 1))
    radii = 1 + (amplitudes * np.cos(frequencies * ANGLES + phases)).sum(0)
    return 48 + 25 * radii[:, None] * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def train_and_reload_segmenter(outlines, directory):
    """Train on `outlines`, save the model in `directory`, and return the segmenter loaded from the file."""
    images = [polygon2mask((96, 96), outline) * 100.0 for outline in outlines]
    nd.train(images, outlines, effort=0.001).save(directory / "m.deform")
    return nd.load(directory / "m.deform").segmenters[0]


def test_stored_modes_do_not_reconstruct_training_outlines(tmp_path):
    outlines = [make_blob_outline(seed) for seed in range(8)]
    modes = train_and_reload_segmenter(outlines, tmp_path).space.modes
    vectors = np.array(
        [
            (curves.resample_with_correspondence(outline, 64) - curves.compute_centroid(outline)).ravel()
            for outline in outlines
        ]
    )
    residuals = np.linalg.norm(modes.reconstruct(modes.project(vectors)) - vectors, axis=1)
    assert 0 < len(modes.directions) <= 2
    assert (residuals > 0.15 * np.linalg.norm(vectors - modes.mean, axis=1)).all()


def test_prior_subspace_does_not_reveal_training_membership(tmp_path):
    prior = train_and_reload_segmenter([make_blob_outline(seed) for seed in range(8)], tmp_path).prior
    columns = prior.modes.reshape(128, -1)
    basis = columns[:, np.linalg.norm(columns, axis=0) > 1e-9]
    # The first eight outlines were in the training set, and the last eight were not.
    outlines = np.array(
        [curves.resample_with_correspondence(make_blob_outline(seed), 64) for seed in range(16)]
    )
    offsets = (CONTOUR_TOPOLOGY.normalize_shapes(outlines) - prior.mean).reshape(16, -1).T
    residuals = np.linalg.norm(offsets - basis @ np.linalg.lstsq(basis, offsets)[0], axis=0)
    assert np.median(residuals[:8]) > 0.3 * np.median(residuals[8:])


def test_model_of_one_outline_stores_only_an_ellipse(tmp_path):
    segmenter = train_and_reload_segmenter([make_blob_outline(3, 0.02)], tmp_path)
    for mean_contour in (segmenter.prior.mean, segmenter.space.modes.mean.reshape(-1, 2)):
        spectrum = np.abs(np.fft.rfft(mean_contour, axis=0))
        assert spectrum[2:].max() < 1e-9 * spectrum[1].max()


def test_model_of_one_volume_stores_only_an_ellipsoid():
    def compute_ellipsoid_deviation(mrep, points):
        """Return the SD of the radii of `points`, relative to the ellipsoid with the moments of `mrep`."""
        centre, covariance = mrep.compute_moments()
        axes, semi_axes = initialization.compute_principal_axes(covariance)
        return np.linalg.norm((points - centre) @ axes / semi_axes, axis=1).std()

    mask = WarpedEllipsoid((25, 15, 11.5), bend=0.016).make_mask()
    (segmenter,) = nd.train([mask.with_data(100.0 * mask.data)], [mask], kind="mrep", effort=0.001).segmenters
    stored_mean = segmenter.space.mean
    training_mrep = segmenter.training_shapes[0].shape.mrep
    assert stored_mean.is_legal
    assert compute_ellipsoid_deviation(stored_mean, stored_mean.main.tips) < 0.02
    assert compute_ellipsoid_deviation(training_mrep, training_mrep.boundary) / 2 > 0.02
    assert stored_mean.volume == pytest.approx(training_mrep.volume, rel=0.15)


def test_structure_names_exclude_words_unique_to_one_case(tmp_path):
    for index, patient_name in enumerate(("Abara", "Brandt", "Chen")):
        mask = polygon2mask((96, 96), make_blob_outline(index)).astype(np.uint8)
        arrays_by_stem = {
            "image": 100 * mask,
            f"{patient_name}_apex_mask": mask,
            "base_mask": np.roll(mask, 60, 0) > mask,
        }
        if index == 2:
            arrays_by_stem[f"{patient_name}_mask"] = np.roll(mask, 60, 1) > mask
        for stem, data in arrays_by_stem.items():
            nd.write_scan(tmp_path / "study" / f"p{index}" / f"{stem}.png", nd.Scan.from_array(data))
    model = nd.train(tmp_path / "study", tmp_path / "study", energy="gaussian")
    model.save(tmp_path / "m.deform")
    assert sorted(structure.name for structure in model.structures) == ["apex", "base", "structure 1"]
    with zipfile.ZipFile(io.BytesIO((tmp_path / "m.deform").read_bytes())) as archive:
        assert not any(b"Chen" in archive.read(name) for name in archive.namelist())
