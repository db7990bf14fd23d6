import dask.array
import numpy as np

from napari_deform.geometry.scan import Scan


def test_large_image_is_ct_unless_it_is_lazy():
    hounsfield_units = np.random.default_rng(0).normal(0, 60, (2100, 2100)).astype(np.int16)
    assert Scan.from_array(hounsfield_units).is_ct
    assert not Scan.from_array(dask.array.from_array(hounsfield_units, chunks=512)).is_ct


def test_points_are_clipped_to_the_spatial_axes_of_a_time_series():
    scan = Scan.from_array(np.zeros((2, 4, 5)), (2, 0.5), frames=True)
    points = np.array([[-9, 9], [9, 1.2]])
    np.testing.assert_allclose(scan.clip_points(points), [[0, 2], [6, 1.2]])
    np.testing.assert_allclose(scan.clip_points(points, 0.5), [[-1, 2.25], [7, 1.2]])
