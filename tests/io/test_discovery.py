import json

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.datasets.labelled import read_dataset
from napari_deform.io.datasets.mask_discovery import find_masks
from napari_deform.workflows.convert import convert_file


def create_empty_files(directory, relative_paths):
    """Create an empty file, and its parent directories, at each of `relative_paths`."""
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    "labels_by_image",
    [
        {
            "imagesTr/a_0000.nii.gz": "labelsTr/a.nii.gz",
            "imagesTr/b_0000.nii.gz": "labelsTr/b.nii.gz",
            "imagesTr/b_0001.nii.gz": None,
        },
        {"images/a.png": "masks/A_mask.PNG", "images/b.png": "masks/b-gt.tif"},
        {"a.nii": "a_seg.nii", "b.nrrd": "b.seg.nrrd"},
        {"a/imaging.nii.gz": "a/segmentation.nii.gz", "b/ct.mha": "b/mask.mha"},
        {"images/a.png": "labels/a.inner.csv", "images/b.png": "labels/b.zip"},
    ],
)
def test_pairs_images_with_labels(labels_by_image, tmp_path):
    create_empty_files(tmp_path, filter(None, [*labels_by_image, *labels_by_image.values()]))
    cases, unpaired_paths = find_cases(tmp_path, tmp_path)
    assert [case.name for case in cases] == ["a", "b"]
    expected_pairs = [
        (tmp_path / image, tmp_path / label) for image, label in labels_by_image.items() if label
    ]
    assert [(case.image_path, *case.label_paths) for case in cases] == expected_pairs
    assert not unpaired_paths
    if "csv" not in str(labels_by_image):
        mask_cases = find_masks(tmp_path)[0]
        assert [case.image_path for case in mask_cases] == [case.label_paths[0] for case in cases]


def test_reads_cases_and_groups_from_csv(tmp_path):
    (tmp_path / "list.csv").write_text("Image;Label;Group\nscans\\é 1.png;m/x.png;p1\n", "utf-8")
    (case,), _ = find_cases(tmp_path / "list.csv", tmp_path / "list.csv")
    assert case.name == "é 1"
    assert case.image_path == tmp_path / "scans" / "é 1.png"
    assert case.label_paths == (tmp_path / "m" / "x.png",)
    assert case.group == "p1"


def test_reads_patient_directories_with_dicom_series_and_rtstruct(write_series, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 99, (5, 20, 30))
    mask = np.pad(np.ones((3, 10, 10), bool), ((1, 1), (5, 5), (5, 15)))
    for patient_id in ("p1", "p2"):
        patient_directory = tmp_path / "in" / patient_id
        write_series(patient_directory / "CT", pixels)
        scan = nd.read_scan(patient_directory / "CT")
        nd.write_scan(tmp_path / "mask.nii", scan.with_data(mask))
        convert_file(
            tmp_path / "mask.nii", patient_directory / "RS.dcm", patient_directory / "CT", {"Gland": [1]}
        )
    annotations = read_dataset(tmp_path / "in", tmp_path / "in", {"gland": []}).annotations
    actual = [(annotation.scan.name, annotation.name, annotation.mask.sum()) for annotation in annotations]
    assert actual == [("p1", "gland", 300), ("p2", "gland", 300)]
    assert [len(case.series_paths) for case in find_masks(tmp_path / "in")[0]] == [5, 5]


def test_each_series_in_directory_is_separate_case(write_series, tmp_path):
    for slice_count in (3, 4):
        write_series(tmp_path / "scans", np.zeros((slice_count, 8, 8)))
    cases, _ = find_cases(tmp_path / "scans")
    assert sorted(len(case.read_image().data) for case in cases) == [3, 4]
    assert [case.mask_name for case in cases] == ["scans-1.nii.gz", "scans-2.nii.gz"]


@pytest.mark.parametrize(
    ("relative_paths", "expected"),
    [
        ("images/p1/s1.png labels/p1/s2.png", {"p1": []}),
        ("images/p1/s1.png images/p1/s2.png labels/p1/s1.png", {"p1-s1": ["s1.png"], "p1-s2": []}),
        (
            "images/p1/a.png labels/p1/a.inner.png labels/p1/a.outer.png",
            {"p1": ["a.inner.png", "a.outer.png"]},
        ),
        (
            "s1/s1_T1w.nii s1/s1_T2w.nii s1/s1_T1w_label-SC_seg.nii",
            {"s1_T1w": ["s1_T1w_label-SC_seg.nii"], "s1_T2w": []},
        ),
        ("a.png a.inner.png b.png b.mask.png", {"a": ["a.inner.png"], "b": ["b.mask.png"]}),
    ],
)
def test_pairs_nested_and_dotted_file_names(relative_paths, expected, tmp_path):
    create_empty_files(tmp_path, relative_paths.split())
    cases = find_cases(tmp_path, tmp_path)[0]
    assert {case.name: [path.name for path in case.label_paths] for case in cases} == expected


def test_structure_names_come_from_mask_file_names(heart_cases, tmp_path):
    case = heart_cases[0]
    nd.write_scan(tmp_path / "p1" / "image.png", case.image)
    for name, value in (("inner", 1), ("outer", 2)):
        nd.write_scan(tmp_path / "p1" / f"{name}_mask.png", case.labels.with_data(case.labels.data == value))
    annotations = read_dataset(tmp_path, tmp_path, None).annotations
    assert [annotation.name for annotation in annotations] == ["inner", "outer"]


def test_returns_every_skipped_file(tmp_path):
    create_empty_files(tmp_path, ("p1.png", "p1.followup.png", "p3_seg.png"))
    cases, skipped_paths = find_cases(tmp_path)
    assert [case.name for case in cases] == ["p1"]
    assert [path.name for path in skipped_paths] == ["p1.followup.png", "p3_seg.png"]


@pytest.mark.parametrize("label_map", [None, {"Bladder": []}])
@pytest.mark.parametrize(
    "label_names",
    [{"background": 0, "Bladder": 1, "ignore": 2}, {"0": "background", "1": "Bladder", "2": "ignore"}],
)
def test_structure_names_come_from_dataset_json(label_names, label_map, tmp_path):
    labels = np.zeros((40, 40), np.uint8)
    labels[5:20, 5:20] = 1
    labels[25:] = 2
    nd.write_scan(tmp_path / "imagesTr" / "a_0000.png", nd.Scan.from_array(50 * labels))
    nd.write_scan(tmp_path / "labelsTr" / "a.png", nd.Scan.from_array(labels))
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": label_names}))
    annotations = read_dataset(tmp_path, tmp_path, label_map).annotations
    pixel_counts = {annotation.name: annotation.mask.sum() for annotation in annotations}
    assert pixel_counts == {"Bladder": 225, "ignore": 600}
