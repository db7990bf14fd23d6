"""A boundary likelihood that combines the boundary network with a structure's patch network."""

from dataclasses import dataclass
from itertools import count

import numpy as np
from nibabel.affines import from_matvec

from napari_deform.deformation.posterior import Likelihood
from napari_deform.geometry.sampling import sample_points
from napari_deform.geometry.scan import Array, Scan
from napari_deform.geometry.topology import Topology
from napari_deform.networks.boundary import profiles
from napari_deform.networks.boundary.likelihood import (
    BoundaryModel,
    combine_likelihoods,
    sample_along_normals,
)
from napari_deform.networks.boundary.profiles import ImageCrop

# The exponents of the two networks' likelihoods in their product, by the number of dimensions.
PROFILE_WEIGHT = {2: 0.5, 3: 1.2}
PATCH_WEIGHT = {2: 0.18, 3: 0.13}
PATCH_PASS_INDEX = 2  # by this pass, the shape is accurate enough to centre a patch


@dataclass(frozen=True, eq=False)
class PatchAppearance:
    """A boundary model, and the `weights` of a patch network."""

    boundary_model: BoundaryModel
    weights: dict[str, Array]
    extent: Array  # the patch's half-size on each axis, in radii

    def make_likelihood(self, image_crop: ImageCrop, topology: Topology) -> Likelihood:
        """Return the likelihood of shapes of `topology` in `image_crop`.

        It counts its calls, so it is valid for one fit that calls it once in each pass.
        """
        pass_indices = count()
        log_odds = None

        def compute_likelihood(shapes: Array) -> Array:
            nonlocal log_odds
            if next(pass_indices) == PATCH_PASS_INDEX:
                log_odds = self._predict_log_odds(image_crop, topology, shapes[0])
            probabilities = self.boundary_model.predict_probabilities(image_crop, topology, shapes)
            if log_odds is None:
                return probabilities
            logits = sample_along_normals(log_odds, topology, shapes)
            return combine_likelihoods(
                probabilities, PROFILE_WEIGHT[topology.dims], logits, PATCH_WEIGHT[topology.dims]
            )

        return compute_likelihood

    def _predict_log_odds(self, image_crop: ImageCrop, topology: Topology, shape: Array) -> Scan:
        from napari_deform.networks import patches_v1  # PyTorch is slow to import

        centre = shape.mean(0)
        extent = topology.compute_radius(shape) * self.extent
        points = centre + extent * patches_v1.get_sample_grid(topology.dims)
        values = sample_points(image_crop.image, points)[None]
        ct_window = self.boundary_model.network.ct_window
        windowed = profiles.apply_ct_window(values, ct_window, np.array([image_crop.is_ct]))
        channels = [profiles.standardize_profiles(values)]
        if windowed is not None:
            channels.append(windowed)
        logits = patches_v1.predict_logits(self.weights, np.concatenate(channels))
        spacing = 2 * extent / len(logits)
        return Scan(logits, from_matvec(np.diag(spacing), centre - extent + spacing / 2))
