import inspect
import pickle
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings
from pydicom import Dataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from scipy.spatial.transform import Rotation

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.networks.sam import Sam, download_weights, find_weights
from napari_deform.synthetic import pictures, volumes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# The columns are the LPS directions of a series' column, row and slice axes.
AXES_BY_VIEW = {
    "axial": np.eye(3),
    "sagittal": np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0.0]]),
    "oblique": Rotation.from_euler("xyz", (17, -9, 31), degrees=True).as_matrix(),
}


@pytest.fixture(scope="session", autouse=True)
def reduced_fold_count():
    """Use two folds, because an energy evaluation trains one model per fold."""
    with patch("napari_deform.evaluation.energy_evaluation.FOLD_COUNT", 2):
        yield


@pytest.fixture(scope="session")
def train_once(tmp_path_factory, worker_id):
    """A version of `nd.train` that caches each model for all xdist workers, under the caller's name."""
    base_directory = tmp_path_factory.getbasetemp()
    cache_directory = base_directory if worker_id == "master" else base_directory.parent

    def train(images, labels, **options):
        caller_name = inspect.stack(0)[1].function
        cache_path = cache_directory / f"{caller_name}.pickle"
        with FileLock(cache_path.with_suffix(".lock")):
            if not cache_path.exists():
                model = nd.train(images, labels, **options)
                # Pickling a segmenter drops its training shapes, so they are stored separately.
                training_shapes = [segmenter.training_shapes for segmenter in model.segmenters]
                cache_path.write_bytes(pickle.dumps((model, training_shapes)))
        model, training_shapes = pickle.loads(cache_path.read_bytes())
        segmenters = (
            replace(segmenter, training_shapes=shapes)
            for segmenter, shapes in zip(model.segmenters, training_shapes, strict=True)
        )
        return replace(model, segmenters=tuple(segmenters))

    return train


@pytest.fixture(scope="session")
def sam():
    """The real model. Its weights are downloaded if they are not in the cache."""
    return Sam(find_weights() or download_weights())


@pytest.fixture(scope="session")
def two_organs():
    """A noisy volume and its labels: a bright ellipsoid that leans across the slices, and a dimmer ball."""
    z, y, x = np.indices((20, 64, 96))
    labels = np.zeros(z.shape, np.uint8)
    labels[((z - 10) / 7.4) ** 2 + ((y - 32) / 17) ** 2 + ((x - 20 - z) / 12) ** 2 < 1] = 1
    labels[((z - 8) / 4.4) ** 2 + ((y - 30) / 12) ** 2 + ((x - 72) / 12) ** 2 < 1] = 2
    values = np.array([40, 160, 110])[labels] + np.random.default_rng(0).normal(0, 10, z.shape)
    return nd.Scan.from_array(values.astype(np.float32), (3, 1, 1), name="organs"), labels


@pytest.fixture(scope="session")
def bladder_cases():
    """Ten 2D pelvic CT phantoms. The first five train `bladder_model`, and the rest are held out."""
    return [pictures.make_pelvic_ct(seed) for seed in range(10)]


@pytest.fixture(scope="session")
def bladder_model(train_once, bladder_cases):
    images = [case.image for case in bladder_cases[:5]]
    labels = [case.labels for case in bladder_cases[:5]]
    # At so low an effort, training would otherwise skip the cross-validation that gives the expected Dice.
    with patch("napari_deform.model.training.MIN_CALIBRATION_EFFORT", 0):
        return train_once(images, labels, structures={"bladder": [1]}, effort=0.2)


@pytest.fixture(scope="session")
def bladder_arcs(bladder_cases):
    """The upper two thirds of each bladder's wall, as open curves in pixel coordinates."""
    rings = (
        curves.resample_with_correspondence(case.image.to_index(case.outlines["bladder"]), 60)
        for case in bladder_cases
    )
    return [np.roll(ring, 20, 0)[:41] for ring in rings]


@pytest.fixture(scope="session")
def line_model(train_once, bladder_cases, bladder_arcs):
    """An open-snake model, trained on arcs of which every second one is reversed."""
    drawings = [
        [nd.Drawing(arc[:: (-1) ** index], is_open=True)] for index, arc in enumerate(bladder_arcs[:5])
    ]
    return train_once([case.image for case in bladder_cases[:5]], drawings, effort=0.12)


@pytest.fixture(scope="session")
def heart_cases():
    """Eight echocardiogram phantoms. The first five train `heart_model`."""
    return [pictures.make_echocardiogram(seed) for seed in range(8)]


@pytest.fixture(scope="session")
def heart_model(train_once, heart_cases):
    outlines = [
        {name: case.image.to_index(contour) for name, contour in case.outlines.items()}
        for case in heart_cases[:5]
    ]
    return train_once([case.image for case in heart_cases[:5]], outlines, effort=0.12)


@pytest.fixture(scope="session")
def public_data_directory():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return directory


@pytest.fixture(scope="session")
def pelvic_volumes():
    """Five (image, labels) pairs of 3D pelvic CT. The first three train `pelvis_model`."""
    return [volumes.make_pelvic_ct(seed) for seed in range(5)]


@pytest.fixture(scope="session")
def pelvis_model(train_once, pelvic_volumes):
    structures = {"bladder": [1], "prostate": [2]}
    return train_once(*zip(*pelvic_volumes[:3], strict=True), structures=structures, effort=0.12)


@pytest.fixture(scope="session")
def bladder_stack_model(train_once, pelvic_volumes):
    """A model of the bladder as contours on each slice."""
    images, labels = zip(*pelvic_volumes[:3], strict=True)
    return train_once(images, labels, structures={"bladder": [1]}, kind="snake", effort=0.12)


@pytest.fixture(scope="session")
def neck_cases():
    """Nine (image, labels) pairs with a ring and a left-right pair. The first five train `neck_model`."""
    return [pictures.neck(seed) for seed in range(9)]


@pytest.fixture(scope="session")
def neck_model(train_once, neck_cases):
    structures = {name: [value] for value, name in pictures.NECK_STRUCTURES.items()}
    return train_once(*zip(*neck_cases[:5], strict=True), structures=structures, effort=0.2)


def sample_cell_centres(rng, count, image_shape):
    """Return `count` well-separated centres, except that cells 0 and 1 touch, as do cells 2 and 3."""
    centres = []
    while len(centres) < count:
        is_paired = len(centres) in (1, 3)
        angle = rng.uniform(0, 7)
        if is_paired:
            centre = centres[-1] + 19 * np.array([np.cos(angle), np.sin(angle)])
            other_centres = centres[:-1]
        else:
            centre = rng.uniform(0, image_shape)
            other_centres = centres
        is_inside = (centre > 13).all() and (centre < np.array(image_shape) - 13).all()
        if is_inside and all(np.linalg.norm(centre - other) > 27 for other in other_centres):
            centres.append(centre)
        elif is_paired and rng.random() < 0.05:
            centres.pop()
    return centres


def make_cell_case(seed, count):
    """Return an RGB image and the labels of `count` red cells, among three green ones of equal luminance."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((150, 170), np.uint8)
    image = np.full((*labels.shape, 3), 40.0)
    pixel_indices = np.moveaxis(np.indices(labels.shape), 0, -1)
    centres = sample_cell_centres(rng, count + 3, labels.shape)
    distances = np.linalg.norm(pixel_indices[:, :, None] - centres, axis=-1)
    for index in range(count + 3):
        is_red = index < count
        cell_mask = (distances.argmin(-1) == index) & (distances[..., index] < rng.uniform(10, 11.5))
        shading = 1 - 0.35 * (distances[cell_mask, index, None] / 11) ** 2
        image[cell_mask] = shading * ((220, 90, 90) if is_red else (90, 156, 90))
        labels[cell_mask] = index + 1 if is_red else 0
    noisy_image = image + rng.normal(0, 6, image.shape)
    return noisy_image.clip(0, 255).astype(np.uint8), labels


@pytest.fixture(scope="session")
def cell_cases():
    """Six (image, labels) pairs with one label value per cell. The first four train `cell_model`."""
    return [make_cell_case(seed, count) for seed, count in enumerate((5, 7, 6, 8, 9, 4))]


@pytest.fixture(scope="session")
def cell_model(train_once, cell_cases):
    return train_once(*zip(*cell_cases[:4], strict=True), effort=0.1)


@pytest.fixture
def write_series():
    """A writer of DICOM series with random file names. It returns the (column, row, slice) → LPS affine."""

    def write(directory, pixels, view="axial", slice_offsets=None, spacing=(3, 0.5, 0.8)):
        directory.mkdir(parents=True, exist_ok=True)
        axes = AXES_BY_VIEW[view]
        origin = np.array([-31.5, 12.25, 80])
        series_uids = {
            name: generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
        }
        if slice_offsets is None:
            slice_offsets = spacing[0] * np.arange(len(pixels))
        for index, offset in enumerate(slice_offsets):
            dataset = Dataset()
            dataset.update(series_uids)
            dataset.SOPClassUID = CTImageStorage
            dataset.SOPInstanceUID = generate_uid()
            dataset.Modality = "CT"
            dataset.PatientName = "Secret^Name"
            dataset.PixelSpacing = list(spacing[1:])
            dataset.SliceThickness = spacing[0]
            dataset.ImageOrientationPatient = [f"{value:.8f}" for value in axes[:, :2].T.ravel()]
            dataset.ImagePositionPatient = [f"{value:.6f}" for value in origin + offset * axes[:, 2]]
            dataset.RescaleSlope = 1
            dataset.RescaleIntercept = -1024
            dataset.InstanceNumber = len(pixels) - index
            dataset.ensure_file_meta()
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            dataset.set_pixel_data((pixels[index] + 1024).astype(np.uint16), "MONOCHROME2", 16)
            file_name = dataset.SOPInstanceUID[-9:].replace(".", "")
            dataset.save_as(directory / file_name, enforce_file_format=True)
        affine = np.eye(4)
        affine[:3] = np.column_stack([axes * spacing[::-1], origin])
        return affine

    return write


@pytest.fixture
def intercept_replace(monkeypatch):
    """A function that installs a callback, which gets the target of each `Path.replace` and may raise."""
    original_replace = Path.replace

    def install(callback):
        def replace_path(source, target):
            callback(target)
            return original_replace(source, target)

        monkeypatch.setattr(Path, "replace", replace_path)

    return install


@pytest.fixture
def open_file_names(intercept_replace):
    """A set of the names of files that cannot be replaced, as on Windows while Excel has them open."""
    names = set()

    def refuse_open_file(target):
        if target.name in names and target.exists() and ".finished" not in target.parts:
            raise PermissionError(13, "Access is denied")

    intercept_replace(refuse_open_file)
    return names
