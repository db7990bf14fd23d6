"""Intensity augmentation of training patches, to simulate other scanners and patients."""

import numpy as np

from napari_deform.geometry.kernels import compile_kernel
from napari_deform.geometry.scan import Array
from napari_deform.networks.unet.stacks import IGNORE_LABEL

# A tone curve is a lookup table over these standardised intensities.
TONE_CURVE_INPUTS = np.linspace(-0.5, 2.5, 193)
# Disease or a contrast agent can change an organ's brightness by these factors.
ORGAN_GAIN_RANGE = (0.16, 1.8)
# The parts of one organ are identified by their relative contrast, so they change less.
PART_GAIN_RANGE = (0.55, 1.5)


def sample_tissue_gains(structure_count: int, is_single_object: bool, rng: np.random.Generator) -> Array:
    """Return an intensity gain for each label value, drawn from `rng`.

    About half of the `structure_count` structures get a gain other than 1. The range is narrower if
    `is_single_object`, as the structures are then parts of one organ.
    """
    gains = np.ones(IGNORE_LABEL + 1, np.float32)
    low, high = np.log(PART_GAIN_RANGE if is_single_object else ORGAN_GAIN_RANGE)
    log_gains = rng.uniform(low, high, structure_count)
    is_changed = rng.random(structure_count) < 0.55
    gains[1 : structure_count + 1] = np.exp(log_gains * is_changed)
    return gains


def sample_tone_curves(channel_count: int, rng: np.random.Generator) -> Array:
    """Return lookup tables (`channel_count`, entries) with a gamma, sinusoid, gain and offset from `rng`.

    The channels' parameters are strongly correlated.
    """

    def sample_parameter(std: float) -> Array:
        return rng.normal(0, std) + rng.normal(0, 0.3 * std * (channel_count > 1), (channel_count, 1))

    gamma = np.exp(sample_parameter(0.25))
    curves = np.sign(TONE_CURVE_INPUTS) * np.abs(TONE_CURVE_INPUTS) ** gamma
    amplitude = sample_parameter(0.05)
    frequency = rng.uniform(3, 10)
    phase = rng.uniform(0, 2 * np.pi)
    curves += amplitude * np.sin(frequency * TONE_CURVE_INPUTS + phase)
    gain = np.exp(sample_parameter(0.2))
    offset = sample_parameter(0.07)
    return ((curves - 0.4) * gain + 0.4 + offset).astype(np.float32)


@compile_kernel(fastmath=True)
def augment_intensity(
    image: Array,
    tone_input_count: int,
    tone_curves: Array,
    shading: Array,
    noise_std: float,
    noise: Array,
    blur: float,
) -> None:
    """Augment `image` (size, size, inputs) in place.

    Blur it by `blur`, which sharpens if negative. Apply `tone_curves` and the gain `shading` (size, size) to
    the first `tone_input_count` inputs, which excludes windowed CT. Add the flat `noise` times `noise_std`.
    """
    size, _, input_count = image.shape
    values = image.reshape(-1)
    original = image.reshape(-1).copy()
    row_stride = size * input_count
    laplacian_weight = np.float32(blur / 5)
    for k in range(row_stride, len(values) - row_stride):
        vertical_sum = original[k - row_stride] + original[k + row_stride]
        neighbour_sum = vertical_sum + original[k - input_count] + original[k + input_count]
        values[k] += laplacian_weight * (neighbour_sum - np.float32(4) * original[k])
    channel_count, entry_count = tone_curves.shape
    for input_index in range(tone_input_count):
        curve = tone_curves[input_index % channel_count]
        for i in range(size):
            for j in range(size):
                level = image[i, j, input_index] - TONE_CURVE_INPUTS[0]
                position = level / (TONE_CURVE_INPUTS[1] - TONE_CURVE_INPUTS[0])
                position = min(max(position, 0.0), entry_count - 1.001)
                entry = int(position)
                mapped = curve[entry] + (position - entry) * (curve[entry + 1] - curve[entry])
                image[i, j, input_index] = mapped * shading[i, j]
    for k in range(len(values)):
        values[k] += np.float32(noise_std) * noise[k]
