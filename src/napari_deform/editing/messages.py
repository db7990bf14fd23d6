"""Status messages and readouts for the dock."""

from collections import defaultdict
from collections.abc import Sequence

from napari_deform.data.fits import Fit, compute_mean_confidence
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.model.measurements import compute_totals, is_microscopy
from napari_deform.model.result import Segmentation

MAX_READOUT_LINES = 4


def describe_results(results: Sequence[Segmentation], omitted_count: int = 0) -> tuple[str, bool]:
    """Return the status message for `results`, and whether it is a warning.

    `omitted_count` is the number of the model's shapes that the user's edits have overruled.
    """
    flags = [flag for result in results for flag in result.flags]
    absent = [
        structure.name
        for result in results
        for structure in result.structures
        if not result[structure.name].fits
    ]
    sentences = []
    if flags:
        sentences.append(f"Check this: {'; '.join(flags)}.")
    else:
        if absent:
            sentences.append(f"Not in this scan: {', '.join(absent)}.")
        sentences.append("Fitted.")
    sentences += [f"The image is {result.orientation}." for result in results[:1] if result.orientation]
    if omitted_count:
        sentences.append("What you edited, accepted or deleted stays as it was.")
    elif not flags:
        sentences.append("Accept it, edit it, or undo.")
    return " ".join(sentences), bool(flags)


def describe_quality(fits: Sequence[Fit]) -> str:
    """Return a phrase that says how far to trust one structure's `fits`."""
    expected = [fit.expected_dice for fit in fits if fit.expected_dice is not None]
    text = (
        f"expected Dice {min(expected):.2f}"
        if expected
        else f"confidence {compute_mean_confidence(fits):.0%}"
    )
    return text + next((f", by the {fit.stage} model" for fit in fits if fit.stage), "")


def describe_plane(result: Segmentation, plane: Plane) -> list[str]:
    """Return a line for each structure of `result` that is outlined on `plane`."""
    unit, scale = _get_display_unit(result.scan)
    fits = [fit for fit in result.parts if fit.plane == plane]
    fits_by_name = defaultdict(list)
    for fit in fits:
        fits_by_name[fit.structure.name].append(fit)
    lines = []
    for name, pieces in fits_by_name.items():
        computed = [fit for fit in pieces if fit.uncertainty.any()]
        is_region = bool(pieces[0].shape.size_column)
        size = sum((fit.size or 0) if is_region else sum(fit.measurements().values()) for fit in pieces)
        line = f"{name}: {size * scale ** (2 if is_region else 1):.5g} {unit}{'²' if is_region else ''}"
        if len(pieces) > 1:
            line += f" in {len(pieces)} pieces"
        lines.append(f"{line}, {describe_quality(computed) if computed else 'as drawn'}")
        if len(fits) == 1 and is_region:
            _, perimeter, long_axis = pieces[0].measurements().values()
            lines.append(
                f"Perimeter {perimeter * scale:.4g} {unit}, long axis {long_axis * scale:.4g} {unit}"
            )
    if len(lines) > MAX_READOUT_LINES:
        return [*lines[:MAX_READOUT_LINES], f"and {len(lines) - MAX_READOUT_LINES} more"]
    return lines


def format_size(fits: Sequence[Fit], scan: Scan) -> str:
    """Return the area, volume or length of one structure's `fits` on `scan`, with its unit."""
    name, value = next(iter(compute_totals(fits, scan).items()))
    if name == "volume_mm3" and value >= 100:
        return f"{value / 1000:.1f} mL"
    power, exponent = {"area": (2, "²"), "volume": (3, "³")}.get(name.partition("_")[0], (1, ""))
    unit, scale = _get_display_unit(scan)
    value *= scale**power
    return f"{value:{'.0f' if value >= 1000 else '.3g'}} {unit}{exponent}"


def format_length(length: float, scan: Scan) -> str:
    """Return `length`, which is in the unit of `scan`, with the unit that suits it."""
    unit, scale = _get_display_unit(scan)
    return f"{length * scale:.1f} {unit}"


def _get_display_unit(scan: Scan) -> tuple[str, float]:
    """Return the unit of length that suits `scan`, and how many of it are in the scan's own."""
    return ("µm", 1000) if is_microscopy(scan) else (scan.unit, 1)
