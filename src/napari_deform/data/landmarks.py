"""Points that a boundary should pass through."""

from dataclasses import dataclass

from napari_deform.geometry.scan import Array


@dataclass(frozen=True)
class Landmark:
    """A point that an m-rep's boundary should pass through.

    Parameters
    ----------
    point : (3,) ndarray
        In RAS mm.
    tolerance : float
        The approximate distance within which it should pass, in mm.
    spoke : int, optional
        The main figure's spoke whose tip it attracts. By default it attracts the nearest boundary point.

    Examples
    --------
    >>> nd.Landmark(np.array([0, 0, 14.5])).tolerance
    1.0
    """

    point: Array
    tolerance: float = 1.0
    spoke: int | None = None
