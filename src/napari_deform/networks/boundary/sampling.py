"""Training batches for the boundary network: augmented profiles along perturbed copies of the true shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm

from napari_deform.geometry.scan import Array, Scan
from napari_deform.geometry.topology import Topology
from napari_deform.networks.boundary import profiles
from napari_deform.networks.boundary.profiles import ImageCrop

# Low-frequency cosines along a profile: (4, samples).
PROFILE_BASIS = np.cos(
    np.arange(4)[:, None] * np.linspace(0, np.pi, len(profiles.SAMPLE_OFFSETS)), dtype=np.float32
)
NEGATIVE_FRACTION = 0.07  # of shapes, placed at random so that the network learns to predict no boundary
MIN_NEGATIVE_DISTANCE = 0.8  # radii; a shape nearer to the object is not a negative sample
# The other CT samples get no windowed input, so that the model also works on rescaled copies.
CT_WINDOW_FRACTION = 0.8
FREE_PERTURBATION_RANGE = (0.02, 0.13)  # RMS, for a contour without a prior, in units of its profile scale
POINTS_PER_SAMPLE = 768  # profiles are sampled in bulk, which is faster
SHUFFLE_BUFFER_SAMPLES = 16
SHADING_VARIANCES = (0.04, 0.18)  # between near-identical scans, and between scans from many scanners
MIN_AUGMENTATION_STRENGTH = 0.25  # new scans always vary a little more than the training scans


@dataclass(frozen=True, eq=False)
class BoundarySample:
    """A true shape, the image around it, and a field that is 1 inside the object and 0 outside."""

    topology: Topology
    shape: Array
    image_crop: ImageCrop
    inside_field: Scan


@dataclass(frozen=True, eq=False)
class ProfileBatch:
    """The profiles of one or more shapes, concatenated along the point axis."""

    values: Array  # (points, samples, channels)
    position_features: Array  # (points, features)
    structure_indices: Array  # (points,)
    neighbours: Array  # (layers, points, neighbours) point indices

    @classmethod
    def from_shapes(
        cls, values: Array, position_features: Array, topology: Topology, structure_index: int
    ) -> ProfileBatch:
        """Return the batch of shapes that share `topology` and `structure_index`.

        `values` is (shapes, points, samples, channels), and `position_features` (shapes, points, features).
        """
        shape_count = len(values)
        id_features = np.tile(topology.point_id_features.astype(np.float32), (shape_count, 1))
        neighbours = [
            topology.layer_neighbours + index * topology.point_count for index in range(shape_count)
        ]
        return cls(
            values.reshape(-1, *values.shape[2:]),
            np.hstack([position_features.reshape(len(id_features), -1), id_features]),
            np.full(len(id_features), structure_index),
            np.concatenate(neighbours, 1),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[ProfileBatch]) -> ProfileBatch:
        """Return one batch with the points of all `batches`."""
        offsets = np.cumsum([0, *(len(batch.structure_indices) for batch in batches)])
        neighbours = [batch.neighbours + offset for batch, offset in zip(batches, offsets, strict=False)]
        return cls(
            np.concatenate([batch.values for batch in batches]),
            np.concatenate([batch.position_features for batch in batches]),
            np.concatenate([batch.structure_indices for batch in batches]),
            np.concatenate(neighbours, 1),
        )

    def slice_points(self, start: int, count: int) -> ProfileBatch:
        """Return `count` points from index `start`. Neighbour indices are clipped to that range."""
        selection = slice(start, start + count)
        neighbours = (self.neighbours[:, selection] - start).clip(0, count - 1)
        return ProfileBatch(
            self.values[selection],
            self.position_features[selection],
            self.structure_indices[selection],
            neighbours,
        )


@dataclass(frozen=True, eq=False)
class BoundarySamples:
    """The training samples of one structure."""

    samples: Sequence[BoundarySample]
    has_correspondence: bool  # whether they share one topology, so that the structure has a prior


def iter_batches(
    structure_samples: Sequence[BoundarySamples],
    ct_window: Array,
    point_count: int | None,
    rng: np.random.Generator,
) -> Iterator[tuple[ProfileBatch, Array]]:
    """Yield shuffled batches of `structure_samples` with their targets (points, bins), without end.

    A batch has exactly `point_count` points, or one whole shape if that is None. A fixed size cuts some
    curves, but gives every step the same cost. `ct_window` is the network's, and `rng` makes all draws.
    """
    strengths = [
        _estimate_augmentation_strength(structure.samples) if structure.has_correspondence else 0.6
        for structure in structure_samples
    ]
    normalized_shapes = [
        _normalize_training_shapes(structure.samples) if structure.has_correspondence else None
        for structure in structure_samples
    ]
    while True:
        buffer = []
        for structure_index in rng.integers(len(structure_samples), size=SHUFFLE_BUFFER_SAMPLES).tolist():
            samples = structure_samples[structure_index].samples
            sample = samples[rng.integers(len(samples))]
            inputs, position_features, targets = _sample_augmented_profiles(
                sample, normalized_shapes[structure_index], ct_window, strengths[structure_index], rng
            )
            for index in range(len(inputs)):
                batch = ProfileBatch.from_shapes(
                    inputs[[index]], position_features[[index]], sample.topology, structure_index
                )
                buffer.append((batch, targets[index]))
        shuffled = [buffer[index] for index in rng.permutation(len(buffer))]
        if point_count is None:
            yield from shuffled
        else:
            yield from _iter_fixed_size_batches(shuffled, point_count)


def _normalize_training_shapes(samples: Sequence[BoundarySample]) -> Array:
    return samples[0].topology.normalize_shapes(np.array([sample.shape for sample in samples]))


def _iter_fixed_size_batches(
    batches: Sequence[tuple[ProfileBatch, Array]], point_count: int
) -> Iterator[tuple[ProfileBatch, Array]]:
    """Yield the points of `batches` in runs of `point_count`, and drop the remainder."""
    all_profiles = ProfileBatch.concatenate([batch for batch, _ in batches])
    all_targets = np.concatenate([targets for _, targets in batches])
    for start in range(0, len(all_targets) - point_count + 1, point_count):
        yield all_profiles.slice_points(start, point_count), all_targets[start : start + point_count]


def _sample_augmented_profiles(
    sample: BoundarySample,
    normalized_shapes: Array | None,
    ct_window: Array,
    strength: float,
    rng: np.random.Generator,
) -> tuple[Array, Array, Array]:
    """Return the network inputs, position features and targets of several perturbed copies of `sample`."""
    topology = sample.topology
    count = int(np.clip(POINTS_PER_SAMPLE // topology.point_count, 2, 12))
    if normalized_shapes is None:
        shapes = _perturb_without_prior(sample.shape, topology, count, rng)
    else:
        shapes = _perturb_with_prior(sample.shape, normalized_shapes, topology, count, rng)
    is_negative = rng.random(count) < NEGATIVE_FRACTION
    if is_negative.any():
        shapes[is_negative] = _make_negative_shapes(shapes[is_negative], sample, topology, rng)
    normals = topology.compute_normals(shapes)
    radii = topology.compute_radius(shapes) * np.exp(rng.normal(0, 0.08, count))
    expected_offsets = ((sample.shape - shapes) * normals).sum(-1) / radii[:, None]
    targets = profiles.build_targets(sample.inside_field, shapes, normals, radii, expected_offsets)
    targets[is_negative] = 0

    values = profiles.sample_profiles(sample.image_crop, topology, shapes, normals, radii)
    is_reversed = (rng.random(count) < 0.5) & (topology.dims == 2)  # a curve's direction is arbitrary
    values[is_reversed] = values[is_reversed, ..., ::-1]
    position_features = topology.compute_position_features(shapes, normals, radii)
    ct_profiles = profiles.apply_ct_window(values.mean(-1), ct_window, rng.random(count) < CT_WINDOW_FRACTION)
    shading = _sample_shading(position_features, topology, strength, rng)
    channel_profiles = [
        channel * np.exp(0.2 * rng.standard_normal((count, 1, 1), np.float32)) + shading[..., 0]
        for channel in profiles.sample_channel_profiles(sample.image_crop, shapes, normals, radii)
    ]
    augmented = _augment_intensity(values, shading, strength, rng)
    inputs = profiles.build_network_input(augmented, ct_profiles, channel_profiles)

    # Profiles rotate with the object, so a rotation changes only the position features.
    rotations = _sample_rotations(0.15, count, topology.dims, rng)
    rotated_features = position_features.reshape(count, -1, topology.dims) @ rotations
    return inputs, rotated_features.reshape(position_features.shape), targets


def _perturb_without_prior(
    true_shape: Array, topology: Topology, count: int, rng: np.random.Generator
) -> Array:
    """Return `count` contours with errors like the U-Net's: a small shift, a dilation and smooth noise."""
    basis, frequencies = topology.smooth_basis
    spectrum = 1 / (1 + (frequencies * 12 / topology.point_count) ** 2)
    noise = rng.normal(size=(count, len(spectrum))) * spectrum / np.linalg.norm(spectrum) @ basis.T
    normal_offsets = 0.8 * noise + rng.normal(0, 0.4, (count, 1))
    displacements = normal_offsets[..., None] * topology.compute_normals(true_shape)
    magnitudes = topology.compute_radius(true_shape) * rng.uniform(*FREE_PERTURBATION_RANGE, (count, 1, 1))
    return true_shape + magnitudes * (displacements + rng.normal(0, 0.5, (count, 1, topology.dims)))


def _sample_rotations(angle_std: float, count: int, dims: int, rng: np.random.Generator) -> Array:
    generators = rng.normal(0, angle_std, (count, dims, dims))
    return expm(generators - generators.swapaxes(1, 2)).astype(np.float32)


def _perturb_with_prior(
    true_shape: Array, normalized_shapes: Array, topology: Topology, count: int, rng: np.random.Generator
) -> Array:
    """Return `count` shapes like the intermediate ones of a fit.

    Each is blended with one of the training set's `normalized_shapes`, stretched, warped and shifted.
    """
    normalized = topology.normalize_shapes(true_shape)
    dims = topology.dims
    magnitudes = rng.uniform(*topology.perturbation_range, (count, 1, 1))
    blend_weights = rng.random((count, 1, 1)) * np.minimum(magnitudes, 1)
    blend_targets = normalized_shapes[rng.integers(len(normalized_shapes), size=count)]
    shapes = normalized + blend_weights * (blend_targets - normalized)
    stretch = rng.normal(0, 0.06, (count, dims, dims)) + rng.normal(0, 0.08, (count, 1, 1)) * np.eye(dims)
    basis, frequencies = topology.smooth_basis
    spectrum = (frequencies[:, None] + 1) ** -2.0
    coefficients = rng.normal(0, 0.05, (count, len(spectrum), dims)) * spectrum / np.linalg.norm(spectrum)
    noise = basis @ coefficients
    shapes += magnitudes * (shapes @ stretch + noise + rng.normal(0, 0.11, (count, 1, dims)))
    return true_shape.mean(0) + topology.compute_radius(true_shape) * shapes


def _make_negative_shapes(
    shapes: Array, sample: BoundarySample, topology: Topology, rng: np.random.Generator
) -> Array:
    """Return `shapes` rescaled and moved to random positions in the crop of `sample`, off its object."""
    image = sample.image_crop.image
    centre = sample.shape.mean(0)
    min_distance = MIN_NEGATIVE_DISTANCE * topology.compute_radius(sample.shape)
    shifts = image.to_mm(rng.random((len(shapes), 1, topology.dims)) * image.data.shape) - centre
    shifts *= np.maximum(1, min_distance / np.linalg.norm(shifts, axis=-1, keepdims=True))
    scales = np.exp(rng.normal(0, 0.25, (len(shapes), 1, 1)))
    return centre + shifts + (shapes - shapes.mean(1, keepdims=True)) * scales


def _estimate_augmentation_strength(samples: Sequence[BoundarySample]) -> float:
    """Return the strength of intensity augmentation, up to 1, from the variance of shading in `samples`.

    Strong augmentation of near-identical scans only obscures their fine detail.
    """
    if len(samples) < 3:
        return 1
    topology = samples[0].topology
    shape_basis = np.column_stack([np.ones(topology.point_count), topology.smooth_basis[0][:, :12]])
    profile_basis = np.linalg.qr(PROFILE_BASIS.T)[0]
    shading_coefficients = []
    for sample in samples:
        shapes = sample.shape[None]
        normals = topology.compute_normals(shapes)
        radii = topology.compute_radius(shapes)
        values = profiles.sample_profiles(sample.image_crop, topology, shapes, normals, radii)
        mean_profiles = profiles.standardize_profiles(values)[0].mean(-1)
        shading_coefficients.append(shape_basis.T @ mean_profiles @ profile_basis)
    variance = np.var(shading_coefficients, 0, ddof=1).sum() / (topology.point_count**2 * len(profile_basis))
    return float(np.clip(np.interp(variance, SHADING_VARIANCES, (0, 1)), MIN_AUGMENTATION_STRENGTH, 1))


def _sample_shading(
    position_features: Array, topology: Topology, strength: float, rng: np.random.Generator
) -> Array:
    """Return a random log-gain (shapes, points, samples, 1): a linear gradient plus smooth shadows."""
    count = len(position_features)
    offsets = profiles.SAMPLE_OFFSETS.astype(np.float32)
    positions = position_features[..., : topology.dims]
    normals = position_features[..., topology.dims :]
    gradient = 0.2 * rng.standard_normal((count, topology.dims, 1), np.float32)
    ramp = positions @ gradient + normals @ gradient * offsets
    shape_basis = topology.smooth_basis[0][:, :12].astype(np.float32)
    shadows = shape_basis @ rng.standard_normal((count, shape_basis.shape[1], 4), np.float32) @ PROFILE_BASIS
    return strength * (ramp + 0.08 * rng.random((count, 1, 1), np.float32) * shadows)[..., None]


def _augment_intensity(values: Array, shading: Array, strength: float, rng: np.random.Generator) -> Array:
    """Return standardised profiles with random gamma, `shading` and noise, as from another scanner."""
    axes = tuple(range(1, values.ndim))
    per_shape_size = (len(values), *[1] * len(axes))
    values = values - values.min(axes, keepdims=True)
    values /= values.max(axes, keepdims=True) + np.float32(1e-20)
    values **= np.exp(0.35 * strength * rng.standard_normal(per_shape_size, np.float32))
    noise = strength * rng.random(per_shape_size, np.float32) * (rng.random(values.shape, np.float32) - 0.5)
    return profiles.standardize_profiles(values * np.exp(shading)) + noise
