"""Formats that allow overlap give each structure the extent that its labels had."""

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.geometry import curves
from napari_deform.geometry.masks import compute_dice
from napari_deform.io.labels import read_label_file
from napari_deform.workflows.structure_sets import write_structures

# The column offset, the radius and the added intensity. The CTV is in the PTV, which overlaps the bladder.
DISCS = {"PTV": (0, 16, 60), "CTV": (-3, 8, 90), "bladder": (24, 18, 35)}


def make_case(seed):
    """Return an image, and the outline and the mask of each structure."""
    rng = np.random.default_rng(seed)
    centre = np.array([40, 36]) + rng.uniform(-4, 4, 2)
    scan = nd.Scan.from_array(rng.normal(0, 3, (80, 96)))
    outlines = {
        name: curves.make_ellipse(centre + np.array([0, offset]), *radius * np.eye(2))
        for name, (offset, radius, _) in DISCS.items()
    }
    masks = {name: curves.fill(outline, scan) for name, outline in outlines.items()}
    pixels = scan.data + sum(masks[name] * intensity for name, (_, _, intensity) in DISCS.items())
    return scan.with_data(pixels), outlines, masks


def test_structure_file_has_nested_and_overlapping_structures_whole(tmp_path):
    scans, outlines, _ = zip(*map(make_case, range(3)), strict=True)
    model = nd.train(scans, outlines, effort=0.06)
    scan, _, expected_masks = make_case(3)
    result = model.segment(scan)
    assert not result.flags
    write_structures(tmp_path, "a", result, "slicer", automatic=True)
    segments, _ = read_label_file(tmp_path / "structures" / "a.seg.nrrd", scan)
    masks = {segment.name: segment.to_full_mask(scan) for segment in segments}
    for name, expected in expected_masks.items():
        assert compute_dice(masks[name], expected) > 0.94
    expected_overlap = np.sum(expected_masks["PTV"] & expected_masks["bladder"])
    assert np.sum(masks["PTV"] & masks["bladder"]) == pytest.approx(expected_overlap, rel=0.3)
    assert not (masks["CTV"] & (result.mask == model["PTV"].structures[0].value)).any()
