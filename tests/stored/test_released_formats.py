"""Files of every released format version, made from synthetic scans. They must open without loss."""

from pathlib import Path

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.synthetic.pictures import make_rough_outline

STORED_DIRECTORY = Path(__file__).parent


@pytest.fixture(params=["1", "2", "3"])
def version_directory(request):
    return STORED_DIRECTORY / request.param


def test_stored_models_load_and_segment(version_directory, bladder_cases, pelvic_volumes):
    case = bladder_cases[6]
    snake_model = nd.load(version_directory / "snakes.deform")
    mrep_model = nd.load(version_directory / "mreps.deform")
    assert snake_model.segmenters
    assert mrep_model.segmenters
    for segmenter in snake_model.segmenters:
        result = nd.Model((segmenter,)).segment(case.image, case.labels)
        assert compute_dice(result.mask, case.labels.data) > 0.93
    image, labels = pelvic_volumes[3]
    for segmenter in mrep_model.segmenters:
        result = nd.Model((segmenter,)).segment(image)
        assert compute_dice(result.mask, labels.data == 1) > 0.88


@pytest.mark.parametrize("is_resaved", [False, True])
def test_version_1_models_reproduce_results_of_release_0_1_0(
    is_resaved, bladder_cases, pelvic_volumes, tmp_path
):
    """The expected values are each fit's centre in mm and its confidence, as that release computed them."""

    def segment_and_summarize(file_name, *arguments):
        model = nd.load(STORED_DIRECTORY / "1" / file_name)
        if is_resaved:
            model.save(tmp_path / file_name)
            model = nd.load(tmp_path / file_name)
        return [[*fit.shape.points.mean(0), fit.confidence] for fit in model.segment(*arguments).parts]

    case = bladder_cases[6]
    start = case.image.to_index(make_rough_outline(case.outlines["bladder"], 0))
    actual = segment_and_summarize("snakes.deform", case.image, {"learned": start, "sectored": start})
    expected = [[80.5065, 113.2114, 0.99971], [80.6941, 113.1369, 0.79736]]
    np.testing.assert_allclose(actual, expected, atol=2e-3)

    actual = segment_and_summarize("snakes.deform", case.image)
    np.testing.assert_allclose(actual, [[80.5592, 113.2702, 0.99973]], atol=2e-3)

    actual = segment_and_summarize("mreps.deform", pelvic_volumes[3][0])
    expected = [[-4.5752, 5.7956, 17.9261, 0.99962], [-5.8601, 6.2621, 18.5752, 0.67061]]
    np.testing.assert_allclose(actual, expected, atol=2e-2)


def test_reads_single_figure_mrep():
    mrep = nd.read_mrep(STORED_DIRECTORY / "1" / "ellipsoid.mrep.json")
    assert mrep.is_legal
    assert mrep.volume == pytest.approx(4 / 3 * np.pi * 25 * 15 * 11.5, rel=0.02)


def test_reads_two_figure_mrep():
    mrep = nd.read_mrep(STORED_DIRECTORY / "3" / "pieces.mrep.json")
    assert [figure.is_legal for figure in mrep.figures] == [True, True]
    assert mrep.volume == pytest.approx(4 / 3 * np.pi * (10**3 + 7**3), rel=0.04)


def test_version_4_model_keeps_its_brightness_and_ends(bladder_cases):
    model = nd.load(STORED_DIRECTORY / "5" / "snakes.deform")
    case = bladder_cases[6]
    assert compute_dice(model.segment(case.image).mask, case.labels.data) > 0.93
    network_class = model.segmenters[0].mask_class
    assert network_class.network.plan.brightness != 0.5
    assert not network_class.statistics.has_seen_ends


@pytest.mark.parametrize("directory_name", ["3-seams", "5-flows"])
def test_model_of_touching_cells_gives_its_stored_instances(directory_name, cell_cases):
    """Each model was trained on `cell_cases`. The first has the output for borders, and the second flows."""
    directory = Path(__file__).parent / directory_name
    actual = nd.load(directory / "cells.deform").segment(cell_cases[4][0]).instances
    expected = nd.read_scan(directory / "instances.png", as_labels=True).data
    assert np.count_nonzero(actual != expected) < 0.002 * np.count_nonzero(expected)
