import subprocess
import sys

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.completion.planes import outline_plane
from napari_deform.geometry.masks import compute_dice
from napari_deform.networks.sam import DIRECTORY_VARIABLE, find_weights

BOX = nd.Mark("box", [[18, 28], [82, 112]])


def make_image(mask, spacing=None):
    return nd.Scan.from_array(50 + 100 * mask + np.random.default_rng(0).normal(0, 8, mask.shape), spacing)


@pytest.mark.parametrize("spacing", [(1, 1), (2, 1)])
def test_box_follows_shape_that_is_no_ellipse(sam, spacing):
    expected = np.zeros((110, 150), bool)
    expected[20:80, 30:60] = True
    expected[55:80, 30:110] = True
    assert compute_dice(outline_plane(make_image(expected, spacing), [BOX], sam), expected) > 0.9


def test_clicks_include_and_exclude(sam):
    rows, columns = np.indices((110, 150))
    left = np.hypot(rows - 50, columns - 52) < 22
    right = np.hypot(rows - 50, columns - 92) < 19
    image = make_image(left + 0.55 * (right & ~left))
    inside = nd.Mark("inside", [50, 52])
    both = outline_plane(image, [BOX, inside, nd.Mark("inside", [50, 95])], sam)
    assert compute_dice(both, left | right) > 0.85
    assert compute_dice(outline_plane(image, [BOX, inside, nd.Mark("outside", [50, 95])], sam), left) > 0.85
    assert compute_dice(outline_plane(image, [inside, nd.Mark("outside", [50, 95])], sam), left) > 0.9


def test_sam_does_not_load_triton(sam):
    # Loading it after Mesa's OpenGL drivers is a segmentation fault. Other tests may have loaded it here.
    program = (
        "import sys, numpy as np, napari_deform as nd;"
        "nd.annotate(np.eye(40), [nd.Mark('box', [[5, 5], [30, 30]])]);"
        "assert 'transformers' in sys.modules and 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_box_without_sam_snaps_to_edges():
    rows, columns = np.indices((110, 150))
    expected = np.hypot((rows - 50) / 27, (columns - 72) / 35) < 1
    assert compute_dice(outline_plane(make_image(expected), [BOX], None), expected) > 0.97


def test_named_directory_of_weights_is_used_or_refused(sam, tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
    with pytest.raises(nd.DeformError, match=r"there is no config\.json"):
        find_weights()
    assert find_weights(sam.directory) == sam.directory


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        (nd.Mark("inside", [500, 5]), "off the image"),
        (nd.Mark("box", [[5, 5], [5, 40]]), "less than one pixel"),
        (nd.Mark("inside", [1, 5, 5], (1, None, None)), "2 axes"),
        (nd.Mark("outside", [5, 5]), "no outline, box, click or stroke inside"),
    ],
)
def test_invalid_mark_is_refused(sam, mark, message):
    with pytest.raises(nd.DeformError, match=message):
        nd.annotate(np.zeros((50, 50)), [mark])
