"""A review is found after its images move, and is never matched to other images."""

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.data.case import Status
from napari_deform.editing.commands.outlines import AddOutlines, NewOutline
from napari_deform.editing.commands.verdicts import Accept
from napari_deform.editing.review import tasks
from napari_deform.editing.review.store import Review

TRIANGLE = np.array([[5.0, 5], [5, 25], [25, 15]])


def write_images(directory, seed, suffix=".nii"):
    """Write random images a and b in `directory`, and return it."""
    rng = np.random.default_rng(seed)
    for name in "ab":
        pixels = rng.integers(256, size=(40, 50), dtype=np.uint8)
        nd.write_scan(directory / f"{name}{suffix}", nd.Scan.from_array(pixels))
    return directory


def accept_outline(review, vertices=TRIANGLE):
    """Draw and accept an outline on case `a`, and return its mask."""
    document = review.open_document("a")
    structure_id = review.structures.register(nd.Structure("cell"))
    outline = NewOutline(document.history.allocate_shape_id(), nd.Drawing(vertices), structure_id)
    document.execute(AddOutlines((outline,)))
    document.execute(Accept())
    review.saves.flush()
    return document.to_segmentation().mask


def assert_accepted(image_directory, expected_mask):
    """Assert that case a of the review of `image_directory` is accepted, with `expected_mask`."""
    document = Review(image_directory).read_document("a")
    assert document.status is Status.ACCEPTED
    assert expected_mask.any()
    np.testing.assert_array_equal(document.to_segmentation().mask, expected_mask)


def read_files(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_review_is_found_after_directories_are_renamed(tmp_path):
    image_directory = write_images(tmp_path / "in", 0)
    (tmp_path / "out" / ".finished").mkdir(parents=True)
    (tmp_path / "out" / "report.csv").write_text("case,structure,status,expected_dice\nb,cell,ok,0.8\n")
    accept_outline(Review(image_directory, results=tmp_path / "out"))
    (tmp_path / "out").rename(tmp_path / "results of May")
    review = Review(image_directory.rename(tmp_path / "scans"))
    assert review.get_entry("a").verdict is Status.ACCEPTED
    assert review.results.get_expected_dice("b") == 0.8


def test_review_is_found_after_image_format_changes(tmp_path):
    image_directory = write_images(tmp_path / "in", 0, ".png")
    expected_mask = accept_outline(Review(image_directory))
    image_directory.rename(tmp_path / "archive")
    assert_accepted(write_images(image_directory, 0, ".tif"), expected_mask)


@pytest.mark.parametrize("second_name", ["study B", "study A"])
def test_different_images_with_same_file_names_get_new_review(second_name, tmp_path):
    first_image_directory = write_images(tmp_path / "data" / "study A", 0)
    first_review = Review(first_image_directory)
    first_mask = accept_outline(first_review)
    first_files = read_files(first_review.directory)
    first_image_directory.rename(tmp_path / "archive")

    second_image_directory = write_images(tmp_path / "data" / second_name, 1)
    review = Review(second_image_directory)
    assert review.directory != first_review.directory
    assert not review.open_document("a").get_shapes()
    assert tasks.export_review(review, tmp_path / "export") == dict.fromkeys("ab", Status.UNREVIEWED)
    assert not (tmp_path / "export" / "masks").exists()
    second_mask = accept_outline(review, TRIANGLE + 10)
    assert read_files(first_review.directory) == first_files
    assert_accepted(second_image_directory, second_mask)

    assert_accepted(second_image_directory.rename(tmp_path / "data" / "renamed"), second_mask)
    assert_accepted((tmp_path / "archive").rename(first_image_directory), first_mask)


def test_numbered_review_is_found_after_first_review_is_moved(tmp_path):
    image_directory = write_images(tmp_path / "in", 0)
    accept_outline(Review(image_directory))
    review = Review(write_images(image_directory, 1))
    assert review.directory.name == "in-review-2"
    assert review.notices == ["in-review is the review of other images, so this is a new one."]
    expected_mask = accept_outline(review, TRIANGLE + 10)
    (tmp_path / "in-review").rename(tmp_path / "archive")
    assert_accepted(image_directory, expected_mask)


def test_corrupted_unrelated_review_does_not_block_new_review(tmp_path):
    (tmp_path / "other-review").mkdir()
    (tmp_path / "other-review" / "review.json").write_text("{")
    assert Review(write_images(tmp_path / "in", 0)).directory.name == "in-review"
