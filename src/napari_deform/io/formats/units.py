"""Units of length, as image headers spell them."""

import re

MM_PER_SYMBOL = {"m": 1e3, "cm": 10, "mm": 1, "nm": 1e-6, "Å": 1e-7, "pm": 1e-9, "inch": 25.4, "in": 25.4}
MM_PER_SYMBOL |= dict.fromkeys(["um", "µm", "μm", "\\u00B5m", "micron", "microns"], 1e-3)
MM_PER_NAME = {symbol.casefold(): size for symbol, size in MM_PER_SYMBOL.items()} | {
    "meter": 1e3,
    "centimeter": 10,
    "millimeter": 1,
    "micrometer": 1e-3,
    "nanometer": 1e-6,
    "picometer": 1e-9,
    "angstrom": 1e-7,
    "inches": 25.4,
}


def get_mm_per_unit(unit: object, is_legacy: bool = False) -> float | None:
    """Return the length of `unit` in mm, or None if it is no known length. See `ReadOptions.is_legacy`."""
    if is_legacy:
        return MM_PER_SYMBOL.get(str(unit))
    return MM_PER_NAME.get(re.sub("met(er|re)s?$", "meter", str(unit).strip().casefold()))
