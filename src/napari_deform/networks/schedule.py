"""The step count, seed and device of a training run."""

import re
from dataclasses import dataclass, replace

from napari_deform.core.errors import DeformError

DEVICES = ("cpu", "cuda", "mps")
DEVICE_VARIABLE = "NAPARI_DEFORM_DEVICE"


def check_device_name(name: str | None) -> None:
    """Raise `DeformError` unless `name` is None or one of `DEVICES`, with an optional index."""
    if name is not None and not re.fullmatch(rf"({'|'.join(DEVICES)})(:\d+)?", name):
        raise DeformError(f"there is no device {name!r}; choose {', '.join(DEVICES)}")


@dataclass(frozen=True)
class Schedule:
    steps: int
    seed: int = 0
    device: str | None = None  # one of `DEVICES`, optionally indexed ("cuda:1"); None selects the fastest
    use_pretrained: bool = True  # whether a new U-Net is initialised from the pretrained weights
    patch_size: int = 96  # pixels, for a U-Net
    # The fraction of a U-Net's patches in which structures get their own intensity gain.
    tissue_gain_fraction: float = 0.3

    def scale_steps(self, fraction: float, seed_offset: int = 0) -> Schedule:
        """Return a copy with `fraction` of the steps (at least 1), and `seed_offset` added to the seed."""
        return replace(self, steps=max(1, round(fraction * self.steps)), seed=self.seed + seed_offset)
