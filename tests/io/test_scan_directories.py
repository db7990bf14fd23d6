"""Scans that are directories: Zarr stores, and a file for each slice."""

import numpy as np
import pytest
import zarr

import napari_deform as nd
from napari_deform.core.read_options import ReadOptions
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.datasets.labelled import read_dataset

VOLUME = np.random.default_rng(0).integers(0, 256, (12, 20, 24), dtype=np.uint8)
MASK = np.pad(np.ones((4, 8, 8), np.uint8), ((4, 4), (6, 6), (8, 8)))


def write_ome_zarr(path, volume, zarr_format=3):
    """Write `volume` with singleton time and channel axes, voxels of 2 × 0.5 × 0.25 µm and a second level."""
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    datasets = [
        {"path": name, "coordinateTransformations": [{"type": "scale", "scale": [9, 1, 2, size, size / 2]}]}
        for name, size in (("full", 0.5), ("half", 1))
    ]
    metadata = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group = zarr.create_group(
        path, zarr_format=zarr_format, attributes={"ome": metadata} if zarr_format == 3 else metadata
    )
    group["full"] = volume[None, None]
    group["half"] = volume[None, None, :, ::2, ::2]


def write_slices(directory, volume):
    for index, pixels in enumerate(volume):
        nd.write_scan(directory / f"scan7_z{index}.png", nd.Scan.from_array(pixels))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_is_read_at_full_resolution_in_mm(zarr_format, tmp_path):
    write_ome_zarr(tmp_path / "a.ome.zarr", VOLUME, zarr_format)
    scan = nd.read_scan(tmp_path / "a.ome.zarr")
    assert (scan.name, scan.is_volume) == ("a", True)
    np.testing.assert_array_equal(scan.data, VOLUME)
    assert scan.spacing == pytest.approx([0.002, 0.0005, 0.00025])


def test_zarr_with_several_images_or_too_many_voxels_is_refused(tmp_path):
    zarr.create_group(tmp_path / "series.zarr")
    write_ome_zarr(tmp_path / "series.zarr" / "0", VOLUME)
    assert nd.read_scan(tmp_path / "series.zarr").data.shape == VOLUME.shape
    write_ome_zarr(tmp_path / "series.zarr" / "1", VOLUME)
    with pytest.raises(nd.DeformError, match="holds 2 images"):
        nd.read_scan(tmp_path / "series.zarr")
    zarr.create_array(tmp_path / "huge.zarr", shape=(10**4,) * 3, dtype="u1")
    with pytest.raises(nd.DeformError, match="the limit is"):
        nd.read_scan(tmp_path / "huge.zarr")


def test_slices_are_stacked_in_numeric_order_and_a_gap_is_refused(tmp_path):
    write_slices(tmp_path, VOLUME)
    np.testing.assert_array_equal(nd.read_scan(tmp_path).data, VOLUME)
    assert nd.read_scan(tmp_path, axes="TYX").has_time_axis
    (tmp_path / "scan7_z4.png").unlink()
    with pytest.raises(nd.DeformError, match=r"missing or repeated after scan7_z3\.png"):
        nd.read_scan(tmp_path)
    (tmp_path / "scan7_z0.png").rename(tmp_path / "overview.png")
    with pytest.raises(nd.DeformError, match="not the slices of one scan"):
        nd.read_scan(tmp_path)


@pytest.mark.parametrize(
    ("write", "suffix", "axes"), [(write_ome_zarr, ".ome.zarr", ""), (write_slices, "", "ZYX")]
)
@pytest.mark.parametrize(("image_path", "label_path"), [("images/{}", "labels/{}"), ("{}", "{}_mask")])
def test_dataset_pairs_scan_directories(write, suffix, axes, image_path, label_path, tmp_path):
    for name in "ab":
        write(tmp_path / (image_path.format(name) + suffix), VOLUME)
        write(tmp_path / (label_path.format(name) + suffix), MASK)
    dataset = read_dataset(tmp_path, tmp_path, None, options=ReadOptions(axes))
    assert not dataset.failures + dataset.unpaired_paths
    assert [(item.scan.name, item.mask.shape) for item in dataset.annotations] == [
        ("a", (4, 8, 8)),
        ("b", (4, 8, 8)),
    ]
    assert [case.mask_name for case in find_cases(tmp_path, options=ReadOptions(axes))[0]] == [
        "a.tif",
        "b.tif",
    ]
