import numpy as np
import pytest
import tifffile
from PIL import Image

import napari_deform as nd
from napari_deform.io.labels import read_label_file

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 24), dtype=np.uint8)


@pytest.mark.parametrize("axes", ["YX", "CYX"])
def test_several_ome_series_are_refused(tmp_path, axes):
    data = np.stack([PIXELS, PIXELS]) if "C" in axes else PIXELS
    with tifffile.TiffWriter(tmp_path / "plate.ome.tif") as writer:
        for _ in range(3):
            writer.write(data, metadata={"axes": axes})
    with pytest.raises(nd.DeformError, match=r"plate\.ome\.tif.*3 series"):
        nd.read_scan(tmp_path / "plate.ome.tif")


def test_only_a_thumbnail_may_be_skipped(tmp_path):
    for name, second_page in {"thumbnail": PIXELS[::4, ::4], "two": PIXELS[:-2]}.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", PIXELS)
        tifffile.imwrite(tmp_path / f"{name}.tif", second_page, append=True)
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "thumbnail.tif").data, PIXELS)
    with pytest.raises(nd.DeformError, match="2 series"):
        nd.read_scan(tmp_path / "two.tif")


def test_slices_tagged_as_colours_need_axes(tmp_path):
    mask = np.stack([50 * index < PIXELS for index in range(4)]).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", mask, photometric="rgb", planarconfig="separate")
    for as_labels in (False, True):
        with pytest.raises(nd.DeformError, match=r"4 planes may be slices or colours; pass --axes"):
            nd.read_scan(tmp_path / "a.tif", as_labels=as_labels)
    image = nd.read_scan(tmp_path / "a.tif", axes="zyx")
    np.testing.assert_array_equal(image.data, mask)
    np.testing.assert_array_equal(read_label_file(tmp_path / "a.tif", image)[0].data, mask)


def test_axes_order_frames_slices_and_channels(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (5, 6, 2, 20, 24), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", data)
    scan = nd.read_scan(tmp_path / "a.tif", axes="ZTCYX")
    assert scan.has_time_axis
    np.testing.assert_array_equal(scan.channels, data.transpose(1, 0, 3, 4, 2))
    # A result is written with its own axes, which take precedence.
    nd.write_scan(tmp_path / "mask.tif", scan.with_data(scan.data))
    np.testing.assert_array_equal(read_label_file(tmp_path / "mask.tif", scan)[0].data, scan.data)
    for axes, message in {None: "pass --axes", "ZYX": "does not match the axes", "ZZYX": "cannot be"}.items():
        with pytest.raises(nd.DeformError, match=message):
            nd.read_scan(tmp_path / "a.tif", axes=axes)


@pytest.mark.parametrize(
    ("unit", "expected_mm"),
    [("micrometer", 0.001), ("Millimetres", 1), ("NM", 1e-6), ("Microns", 0.001), ("pixel", None)],
)
def test_imagej_unit_may_be_spelled_out(unit, expected_mm, tmp_path):
    metadata = {"unit": unit, "spacing": 2, "axes": "ZYX"}
    tifffile.imwrite(
        tmp_path / "a.tif", np.stack([PIXELS] * 5), imagej=True, resolution=(2, 2), metadata=metadata
    )
    scan = nd.read_scan(tmp_path / "a.tif")
    assert scan.unit == ("mm" if expected_mm else "px")
    assert scan.spacing == pytest.approx(np.multiply([2, 0.5, 0.5], expected_mm) if expected_mm else [1] * 3)


def test_min_is_white_image_is_inverted_but_a_mask_is_not(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, photometric="miniswhite")
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "a.tif").data, Image.open(tmp_path / "a.tif"))
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "a.tif", as_labels=True).data, PIXELS)
    tifffile.imwrite(tmp_path / "binary.tif", PIXELS > 200, photometric="miniswhite")
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "binary.tif").data, PIXELS > 200)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((20, 24), {}),
        ((3, 20, 24), {}),
        ((20, 24, 2), {"channels": True}),
        ((5, 20, 24), {"frames": True}),
        ((2, 5, 20, 24, 2), {"frames": True, "channels": True}),
    ],
)
def test_ome_tiff_is_written_with_ome_xml(tmp_path, shape, options):
    data = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    spacing = (2, 0.5, 0.25)[len(options) - len(shape) :]
    scan = nd.Scan.from_array(data, spacing, **options)
    nd.write_scan(tmp_path / "a.ome.tif", scan)
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        assert 'PhysicalSizeX="250.0"' in file.ome_metadata
    restored = nd.read_scan(tmp_path / "a.ome.tif")
    np.testing.assert_array_equal(restored.data, scan.data)
    assert restored.spacing == pytest.approx(spacing)
    assert restored.has_time_axis == scan.has_time_axis
