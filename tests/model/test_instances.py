import json
from dataclasses import replace
from pathlib import Path

import dask.array
import numpy as np
import pytest
import shapely
import zarr
from roifile import roiread
from skimage.measure import regionprops_table

import napari_deform as nd
from napari_deform.core.read_options import ReadOptions
from napari_deform.data.annotations import Annotation
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.datasets.cases import Case
from napari_deform.model import tiling
from napari_deform.model.measurements import build_measurement_rows
from napari_deform.model.tracing import trace_annotations
from napari_deform.synthetic import pictures
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.result_files import write_result
from napari_deform.workflows.segment import segment_directory
from napari_deform.workflows.structure_sets import write_structures


def trace_instances(scan, labels):
    box = tuple(slice(0, size) for size in labels.shape)
    return nd.Segmentation(
        scan, trace_annotations([Annotation(scan, "cell", 1, labels > 0, box, instances=labels)])
    )


def test_tiles_give_each_instance_once(cell_cases, cell_model, monkeypatch):
    image = np.tile(cell_cases[4][0], (2, 2, 1))
    expected = cell_model.segment(image)
    monkeypatch.setattr(tiling, "TILE_SIZE", 90)
    assert len(tiling.plan_tiles(cell_model.segmenters, expected.scan)) >= 9
    actual = cell_model.segment(image)
    assert sorted(fit.instance for fit in actual.fits) == list(range(1, 4 * 9 + 1))
    for fit in expected.parts:
        overlaps = np.bincount(actual.instances[expected.instances == fit.instance])
        assert overlaps[1:].max() > 0.9 * fit.area
    assert actual.flags == expected.flags


def test_instances_are_separated_in_each_slice_and_frame(cell_cases, cell_model):
    image, labels = cell_cases[4]
    for frames in (True, False):
        grid = nd.Scan.from_array(np.zeros((2, *labels.shape)), frames=frames)
        result = cell_model.segment(grid.with_colours(np.array([image, np.roll(image, 2, 1)])))
        assert len(np.unique(result.instances)) == len(np.unique(labels))
        assert np.mean((np.roll(result.instances[0], 2, 1) == result.instances[1])[labels > 0]) > 0.9


def test_measurements_match_scikit_image_in_micrometres():
    image, labels = pictures.make_nuclei(0)
    scan = image.with_channels(np.stack([image.data, 255 - image.data], -1))
    result = trace_instances(scan, labels.data)
    rows = build_measurement_rows(result)
    properties = ("area", "centroid", "axis_major_length", "intensity_mean")
    expected = regionprops_table(result.instances, scan.channels, properties)
    for column, name, scale in [
        ("area_um2", "area", 0.25),
        ("area_mm2", "area", 0.25e-6),
        ("centroid_row", "centroid-0", 1),
        ("centroid_column", "centroid-1", 1),
        ("major_axis_um", "axis_major_length", 0.5),
        ("mean_intensity_2", "intensity_mean-1", 1),
    ]:
        assert [row[column] for row in rows] == pytest.approx(scale * expected[name]), column
    assert sum(row["total_intensity_1"] for row in rows) == image.data[labels.data > 0].sum()


def test_stack_has_centroid_and_intensity_of_whole_organ(two_organs):
    scan, labels = two_organs
    box = tuple(slice(0, size) for size in labels.shape)
    rows = build_measurement_rows(
        nd.Segmentation(scan, trace_annotations([Annotation(scan, "ball", 1, labels == 2, box)]))
    )
    assert [rows[-1][f"centroid_{name}"] for name in ("slice", "row", "column")] == pytest.approx([8, 30, 72])
    assert rows[-1]["mean_intensity"] == pytest.approx(scan.data[labels == 2].mean())
    assert rows[4]["circularity"] == pytest.approx(1, abs=0.05)


def test_exports_for_qupath_and_fiji_enclose_each_instance(tmp_path):
    image, labels = pictures.make_nuclei(1)
    result = trace_instances(image, labels.data)
    write_structures(tmp_path, "a", result, "geojson", automatic=True)
    write_structures(tmp_path, "a", result, "imagej", automatic=True)
    features = json.loads((tmp_path / "structures" / "a.geojson").read_text())["features"]
    rois = roiread(tmp_path / "structures" / "a.zip")
    y, x = np.indices(labels.data.shape) + 0.5
    for fit, feature, roi in zip(result.fits, features, rois, strict=True):
        assert feature["properties"]["classification"]["name"] == "cell"
        assert feature["properties"]["name"] == str(fit.instance)
        for polygon in (shapely.geometry.shape(feature["geometry"]), shapely.Polygon(roi.coordinates())):
            np.testing.assert_array_equal(
                shapely.contains_xy(polygon, x, y), result.instances == fit.instance
            )


def test_box_correction_changes_only_its_instance(sam, cell_cases, cell_model):
    image, _ = cell_cases[4]
    before = cell_model.segment(image)
    pixels = np.argwhere(before.instances == 5)
    after = cell_model.segment(image, corrections=[nd.Mark("box", [pixels.min(0) - 1, pixels.max(0) + 1])])
    assert sorted(fit.instance for fit in after.fits) == sorted(fit.instance for fit in before.fits)
    is_elsewhere = (before.instances != 5) & (after.instances != 5)
    np.testing.assert_array_equal(after.instances[is_elsewhere], before.instances[is_elsewhere])
    assert np.mean(after.instances[before.instances == 5] == 5) > 0.8
    assert after.expected_dice == before.expected_dice


def test_missing_values_in_tile_without_instances_are_flagged(cell_cases, cell_model, monkeypatch):
    image = np.pad(cell_cases[4][0].astype(np.float32), ((0, 0), (0, 400), (0, 0)), constant_values=np.nan)
    monkeypatch.setattr(tiling, "TILE_SIZE", 90)
    assert any("NaN" in flag for flag in cell_model.segment(image).flags)


@pytest.fixture
def mosaic(cell_cases):
    """A colour image of 20 × 20 phantoms, and the mask of a nucleus in the last one."""
    image, labels = cell_cases[4]
    pixels = np.tile(image, (20, 20, 1))
    nucleus = np.zeros(pixels.shape[:2], bool)
    nucleus[-len(labels) :, -labels.shape[1] :] = labels == labels.max()
    return pixels, nucleus


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_click_reads_only_nearby_chunks_of_large_lazy_image(mosaic, cell_cases, cell_model, dtype):
    pixels, expected = mosaic
    read_ids = set()

    def read_chunk(chunk, block_id):
        read_ids.add(block_id[:2])
        return chunk

    chunked = dask.array.from_array(pixels.astype(dtype), chunks=cell_cases[4][0].shape)
    lazy_image = chunked.map_blocks(read_chunk, meta=chunked._meta)
    result = cell_model.segment(lazy_image, np.argwhere(expected).mean(0))
    assert compute_dice(result.mask, expected) > 0.85
    assert 0 < len(read_ids) < 0.2 * 20**2


def test_batch_with_start_does_not_read_distant_zarr_chunks(mosaic, cell_model, tmp_path):
    pixels, expected = mosaic
    for name in ("images", "starts"):
        (tmp_path / name).mkdir()
    store_path = tmp_path / "images" / "a.zarr"
    zarr.create_array(store_path, data=pixels, chunks=(256, 256, 3))
    (store_path / "c" / "0" / "0" / "0").write_bytes(b"corrupt")
    row, column = np.argwhere(expected).mean(0)
    (tmp_path / "starts" / "a.csv").write_text(f"axis-0,axis-1\n{row},{column}\n")
    cell_model.save(tmp_path / "model.deform")
    segment_directory(
        tmp_path / "model.deform",
        store_path.parent,
        tmp_path / "out",
        starts=tmp_path / "starts",
        read_options=ReadOptions("YXS"),
        workers=Workers(),
        diagnostics=Diagnostics(),
    )
    assert compute_dice(nd.read_scan(tmp_path / "out" / "masks" / "a.tif").data, expected) > 0.85


def test_lazy_image_gives_same_result_as_array(cell_cases, cell_model):
    image, _ = cell_cases[4]
    expected = cell_model.segment(image)
    result = cell_model.segment(dask.array.from_array(image, chunks=50))
    np.testing.assert_array_equal(result.instances, expected.instances)


def test_instance_ids_beyond_16_bits_are_written_as_integer_tiff(tmp_path):
    labels = np.zeros((600, 30), np.uint32)
    labels[5:12, 5:15] = 1
    labels[250:520, 10:25] = 2
    labels[590:, :8] = 3
    result = trace_instances(nd.Scan.from_array(labels, 0.5), labels)
    result = replace(result, fits=[replace(fit, instance=70_000 * fit.instance) for fit in result.fits])
    write_result(tmp_path, Case("a", Path("a.png")), result, {"cell": "a"})
    instances = nd.read_scan(tmp_path / "instances" / "a.tif")
    assert instances.data.dtype == np.uint32
    np.testing.assert_array_equal(instances.data, 70_000 * labels)
    np.testing.assert_allclose(instances.spacing, 0.5)
