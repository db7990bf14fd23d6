"""The trained boundary network, and the boundary likelihood that combines it with the U-Net's logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.geometry.sampling import sample_lines, sample_points
from napari_deform.geometry.scan import Array, Scan
from napari_deform.geometry.topology import Topology
from napari_deform.networks.boundary import profiles
from napari_deform.networks.boundary.profiles import ImageCrop
from napari_deform.networks.boundary.sampling import (
    BoundarySample,
    BoundarySamples,
    ProfileBatch,
    iter_batches,
)
from napari_deform.networks.schedule import Schedule

MICRO_BATCH_POINTS = {2: 256, 3: None}  # keyed by the number of dimensions; None is one whole surface
# The exponents of the two networks' likelihoods in their product.
PROFILE_WEIGHT = {2: 0.5, 3: 1.0}
UNET_WEIGHT = {2: 0.11, 3: 0.15}
LOGIT_LIMIT = 4  # on new scans, U-Net logits beyond this are overconfident


@dataclass(frozen=True, eq=False)
class BoundaryNetwork:
    """A trained boundary network. A model has one for all its contours, and one for all its surfaces."""

    weights: dict[str, Array]
    ct_window: Array  # level and width in Hounsfield units; empty unless trained on CT
    channel_count: int

    @classmethod
    def train(
        cls,
        structure_samples: Sequence[BoundarySamples],
        schedule: Schedule,
        progress: Progress = NO_PROGRESS,
    ) -> BoundaryNetwork:
        """Return a network trained for `schedule` on `structure_samples`, which has an item per structure."""
        from napari_deform.networks import optimizer
        from napari_deform.networks.boundary import architecture  # PyTorch is slow to import

        rng = np.random.default_rng(schedule.seed)
        first_sample = structure_samples[0].samples[0]
        topology = first_sample.topology
        all_samples = [sample for structure in structure_samples for sample in structure.samples]
        ct_window = _estimate_ct_window(all_samples)
        untrained = cls({}, ct_window, max(len(first_sample.image_crop.channels), 1))
        micro_batch_iterators = [
            iter_batches(structure_samples, ct_window, MICRO_BATCH_POINTS[topology.dims], child_rng)
            for child_rng in rng.spawn(optimizer.MICRO_BATCH_COUNT)
        ]
        weight_shapes = untrained.get_weight_shapes(topology, len(structure_samples))
        weights = architecture.train_weights(
            weight_shapes, topology.layer_dilations, micro_batch_iterators, schedule, rng, progress=progress
        )
        return cls(weights, ct_window, untrained.channel_count)

    def get_weight_shapes(self, topology: Topology, structure_count: int) -> dict[str, tuple[int, ...]]:
        """Return the shape that each weight must have for `structure_count` structures of `topology`."""
        from napari_deform.networks.boundary import architecture

        # The channels of `profiles.build_network_input`.
        input_count = topology.parallel_profile_count + 1
        if len(self.ct_window) > 0:
            input_count += 1
        if self.channel_count > 1:
            input_count += self.channel_count
        position_feature_count = 2 * topology.dims + topology.point_id_features.shape[1]
        return architecture.get_weight_shapes(
            input_count, position_feature_count, structure_count, len(topology.layer_dilations)
        )


@dataclass(frozen=True, eq=False)
class BoundaryModel:
    """A shared boundary network, bound to one of its structures."""

    network: BoundaryNetwork
    structure_index: int

    def crop_image(self, scan: Scan, shape: Array, topology: Topology, margin: float = 1.3) -> ImageCrop:
        """Return the crop of `scan` within `margin` radii of `shape` (points, dims) of `topology`."""
        return ImageCrop.from_shape(scan, shape, topology, margin, self.network.channel_count)

    def predict_probabilities(self, crop: ImageCrop, topology: Topology, shapes: Array) -> Array:
        """Return the probability (shapes, points, bins) of the boundary at each of `profiles.BIN_OFFSETS`.

        `shapes` (shapes, points, dims) have `topology`, and are in the mm of `crop`.
        """
        from napari_deform.networks.boundary import architecture

        normals = topology.compute_normals(shapes)
        radii = topology.compute_radius(shapes)
        values = profiles.sample_profiles(crop, topology, shapes, normals, radii)
        is_ct = np.full(len(values), crop.is_ct)
        ct_profiles = profiles.apply_ct_window(values.mean(-1), self.network.ct_window, is_ct)
        channel_profiles = profiles.sample_channel_profiles(crop, shapes, normals, radii)
        inputs = profiles.build_network_input(values, ct_profiles, channel_profiles)
        position_features = topology.compute_position_features(shapes, normals, radii)
        batch = ProfileBatch.from_shapes(inputs, position_features, topology, self.structure_index)
        probabilities = architecture.predict_probabilities(
            self.network.weights, topology.layer_dilations, batch
        )
        return probabilities.reshape(*shapes.shape[:2], -1)

    def compute_likelihood(
        self,
        crop: ImageCrop,
        logits: Scan | None,
        topology: Topology,
        shapes: Array,
        logits_only: bool = False,
    ) -> Array:
        """Return `predict_probabilities(crop, topology, shapes)`, combined with any U-Net `logits`.

        If `logits_only`, those alone decide where on each profile the boundary lies.
        """
        probabilities = self.predict_probabilities(crop, topology, shapes)
        if logits is None:
            return probabilities
        inside_logits = LOGIT_LIMIT * np.tanh(sample_along_normals(logits, topology, shapes) / LOGIT_LIMIT)
        if logits_only:
            return combine_likelihoods(probabilities, 0, inside_logits, 2 * UNET_WEIGHT[topology.dims])
        return combine_likelihoods(
            probabilities, PROFILE_WEIGHT[topology.dims], inside_logits, UNET_WEIGHT[topology.dims]
        )


def sample_along_normals(field: Scan, topology: Topology, shapes: Array) -> Array:
    """Return `field` (shapes, points, bins) at each bin along the normals of `shapes` of `topology`."""
    directions = topology.compute_normals(shapes) * topology.compute_radius(shapes)[:, None, None]
    return sample_lines(field, shapes, directions, profiles.BIN_OFFSETS)


def combine_likelihoods(
    probabilities: Array, profile_weight: float, inside_logits: Array, logit_weight: float
) -> Array:
    """Return the weighted product of two boundary likelihoods (..., bins).

    One is `probabilities`, with the exponent `profile_weight`. The other has the exponent `logit_weight`: the
    cumulative sum of `inside_logits` is the log-likelihood of leaving the object at each bin. Each profile
    keeps the sum that it has in `probabilities`.
    """
    exit_log_likelihoods = inside_logits.cumsum(-1) - inside_logits / 2
    log_probabilities = np.log(probabilities + np.float32(1e-9))
    log_likelihoods = logit_weight * exit_log_likelihoods + profile_weight * log_probabilities
    likelihoods = np.exp(np.maximum(log_likelihoods - log_likelihoods.max(-1, keepdims=True), -40))
    return likelihoods * (probabilities.sum(-1, keepdims=True) / likelihoods.sum(-1, keepdims=True))


def _estimate_ct_window(samples: Sequence[BoundarySample]) -> Array:
    """Return the level and width that span the values just inside the objects; empty unless all are CT."""
    if not all(sample.image_crop.is_ct for sample in samples):
        return np.empty(0)
    inner_values = []
    for sample in samples:
        radius = sample.topology.compute_radius(sample.shape)
        inner_points = sample.shape - 0.2 * radius * sample.topology.compute_normals(sample.shape)
        inner_values.append(sample_points(sample.image_crop.image, inner_points))
    lower_quartile, level, upper_quartile = np.percentile(np.concatenate(inner_values), [25, 50, 75])
    return np.array([level, max(3 * (upper_quartile - lower_quartile), 50)])
