"""The API and the command line run the same use cases, and name their files safely."""

import csv
import sys
from dataclasses import replace

import numpy as np
import pytest

import napari_deform as nd
from napari_deform import cli
from napari_deform.editing.commands.removal import MergeStructures
from napari_deform.editing.document import CaseDocument
from napari_deform.editing.models import BoundModel
from napari_deform.editing.structure_table import StructureTable
from napari_deform.geometry.masks import compute_dice
from napari_deform.synthetic.pictures import make_rough_outline


def run_command(monkeypatch, *arguments):
    """Run the command line with `arguments`, and assert that it succeeds."""
    monkeypatch.setattr(sys, "argv", ["napari-deform", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    assert not exit_info.value.code


def write_dataset(directory, cases, labelled_count):
    """Write the images of `cases`, and the labels of the first `labelled_count`."""
    for index, case in enumerate(cases):
        nd.write_scan(directory / "images" / f"c{index}.nii", case.image)
        if index < labelled_count:
            nd.write_scan(directory / "labels" / f"c{index}.nii", case.labels)


def measure_distance(fit, point):
    """Return the distance from the mean of the points of `fit` to `point`."""
    return np.linalg.norm(fit.shape.points.mean(0) - point)


def test_evaluate_reads_patient_ids_from_case_table(bladder_cases, tmp_path):
    write_dataset(tmp_path, bladder_cases[:6], 6)
    rows = [f"images/c{index}.nii,labels/c{index}.nii,patient {index // 2}" for index in range(6)]
    csv_path = tmp_path / "cases.csv"
    csv_path.write_text("\n".join(["image,label,group", *rows]))
    evaluation = nd.evaluate(csv_path, csv_path, design=nd.Design(count=10), effort=0.001)
    assert evaluation.patient_ids.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.filterwarnings("error:Not used")
def test_train_does_not_count_labelled_cases_as_unlabelled(bladder_cases, tmp_path):
    write_dataset(tmp_path, bladder_cases[:5], 3)
    model = nd.train(tmp_path / "images", tmp_path / "labels", unlabelled=tmp_path / "images", effort=0.002)
    assert " of 2 unlabelled scans" in model.notes[-1]


@pytest.mark.parametrize("names", [("HU>200", "HU<200"), ("CTVn", "CTVN")])
def test_structure_file_names_are_unique_on_any_file_system(
    names, heart_cases, heart_model, tmp_path, monkeypatch
):
    segmenters = [
        replace(segmenter, structure=replace(segmenter.structure, name=name))
        for segmenter, name in zip(heart_model.segmenters, names, strict=True)
    ]
    nd.Model(tuple(segmenters)).save(tmp_path / "model.deform")
    nd.write_scan(tmp_path / "in" / "a .png", heart_cases[6].image)
    run_command(monkeypatch, "segment", tmp_path / "model.deform", tmp_path / "in", "-o", tmp_path / "out")
    assert len({path.name.casefold() for path in (tmp_path / "out" / "contours").iterdir()}) == 2
    rows = csv.DictReader((tmp_path / "out" / "report.csv").read_text().splitlines())
    assert [(row["case"], row["structure"]) for row in rows] == [("a", name) for name in names]


def test_named_start_keeps_its_structure_after_merge(neck_cases, neck_model):
    """The start lies on one structure and names another, which is a merge of two."""
    image, labels = neck_cases[6]
    structures = StructureTable()
    bound_model = BoundModel.from_model(neck_model, structures)
    CaseDocument(image, structures).execute(MergeStructures("left gland", "right gland"))
    model = bound_model.resolve(structures)
    centre = np.argwhere(labels.data == 1).mean(0)
    outline = centre + 14 * np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    start = nd.Start([nd.Drawing(outline, "right gland")])
    fits = model.segment(image, start)["right gland"].parts
    assert min(measure_distance(fit, centre) for fit in fits) < 10


def test_painted_correction_keeps_single_pixel_island_and_hole(bladder_cases, bladder_model):
    case = bladder_cases[6]
    painted = case.labels.data.copy()
    painted[5, 5] = 1
    painted[tuple(np.argwhere(case.labels.data).mean(0).astype(int))] = 0
    start = case.image.to_index(make_rough_outline(case.outlines["bladder"], 0))
    assert compute_dice(bladder_model.segment(case.image, start, corrections=painted).mask, painted) == 1
