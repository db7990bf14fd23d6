"""The soft Dice error of a mask."""

import numpy as np
import pytest

from napari_deform.networks.unet.uncertainty import NEIGHBOURHOOD_SHAPE, SoftDiceTerms


@pytest.mark.parametrize("voxel_count", [0, 1, 2, 5])
def test_soft_dice_terms_match_direct_sum(voxel_count):
    rng = np.random.default_rng(voxel_count)
    probabilities = rng.random((6, 40, 30))
    voxels = rng.integers(0, probabilities.shape, (voxel_count, 3))
    mask = np.zeros(probabilities.shape, bool)
    mask[tuple(voxels.T)] = True
    offsets = np.moveaxis(np.indices(mask.shape), 0, -1)[..., None, :] - voxels
    is_near = (2 * np.abs(offsets) < NEIGHBOURHOOD_SHAPE).all(-1).any(-1)
    weighted = probabilities * np.where(is_near, 1, 0.25)
    terms = SoftDiceTerms.from_probabilities(probabilities, mask, far_weight=0.25)
    np.testing.assert_allclose(terms.expected_errors, np.abs(weighted - mask).sum((1, 2)))
    np.testing.assert_allclose(terms.denominators, (weighted + mask).sum((1, 2)))
