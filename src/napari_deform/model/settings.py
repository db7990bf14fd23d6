"""The user's training options."""

from collections.abc import Mapping
from dataclasses import dataclass

from napari_deform.core.errors import DeformError
from napari_deform.networks.schedule import Schedule, check_device_name

SHAPE_KINDS = ("snake", "mrep")
LABEL_MODES = ("structures", "instances")


def check_label_mode(label_mode: str | None) -> None:
    """Raise `DeformError` unless `label_mode` is None or one of `LABEL_MODES`."""
    if label_mode not in (None, *LABEL_MODES):
        raise DeformError(f"label values cannot be {label_mode!r}; choose {' or '.join(LABEL_MODES)}")


@dataclass(frozen=True)
class Settings:
    """Training options. The defaults are the best known settings.

    Parameters
    ----------
    kind : {"snake", "mrep"} or dict, optional
        The shape kind, for all structures or by structure name. By default it is inferred from the labels.
    energy : str
        "learned"; the classic "edge", "gaussian", "covariance" or "sectored"; or for m-reps "quantile".
    scale : float
        The final blur of a classic energy, in pixels.
    stiffness : float
        The weight of the bending energy, relative to a classic energy.
    spline : bool
        Whether a classic snake is a cubic spline, or else a polyline.
    effort : float
        Multiplies the networks' training steps.
    seed : int
        The same seed gives the same model on the same computer.
    values : {"structures", "instances"}, optional
        What label values denote. By default it is inferred from the labels.
    device : {"cpu", "cuda", "mps"}, optional
        The device on which the networks train. By default `NAPARI_DEFORM_DEVICE`, or else any GPU.

    Examples
    --------
    >>> nd.Settings(kind={"liver": "snake"}).kind_of("liver")
    'snake'
    """

    kind: str | Mapping[str, str] | None = None
    energy: str = "learned"
    scale: float = 2
    stiffness: float = 1
    spline: bool = True
    effort: float = 1
    seed: int = 0
    values: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        kinds = self.kind.values() if isinstance(self.kind, Mapping) else filter(None, [self.kind])
        for kind in kinds:
            if kind not in SHAPE_KINDS:
                raise DeformError(f"there is no kind {kind!r}; choose {' or '.join(SHAPE_KINDS)}")
        check_label_mode(self.values)
        check_device_name(self.device)
        if not 0 < self.effort < float("inf"):
            raise DeformError(f"the effort must be a number above 0, got {self.effort}")

    def make_schedule(self, default_steps: float) -> Schedule:
        """Return a schedule of `effort` times `default_steps`, with this seed and device."""
        steps = max(1, round(self.effort * default_steps))
        return Schedule(steps, self.seed, self.device)

    def kind_of(self, structure: str) -> str | None:
        """Return the shape kind for `structure`, or None if neither `kind` nor `energy` determines it."""
        requested_kind = self.kind.get(structure) if isinstance(self.kind, Mapping) else self.kind
        required_kind = {"learned": None, "quantile": "mrep"}.get(self.energy, "snake")
        if requested_kind == "mrep" and required_kind == "snake":
            raise DeformError(f"a 3D shape has no energy {self.energy!r}; choose learned or quantile")
        if requested_kind == "snake" and required_kind == "mrep":
            raise DeformError(f"the quantile energy is for 3D shapes only, and {structure} has kind 'snake'")
        return requested_kind or required_kind
