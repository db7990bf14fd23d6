"""Self-contained HTML pages."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from napari_deform.io.files import write_atomically


def write_page(path: Path, template: str, **values: object) -> None:
    """Write the Jinja template named `template`, rendered with `values`, to `path`."""
    environment = Environment(loader=PackageLoader("napari_deform.io.outputs"), autoescape=True)
    with write_atomically(path) as temp_path:
        temp_path.write_text(environment.get_template(template).render(values), "utf-8")


def render_plot(plot: Callable[..., None], *arguments: Any, size: tuple[float, float] = (5, 3.8)) -> str:
    """Return a PNG data URL of a figure of `size` inches, drawn by `plot(figure, *arguments)`."""
    # Matplotlib is slow to import, and most pages have no plot.
    from matplotlib.figure import Figure

    figure = Figure(size, layout="constrained")
    plot(figure, *arguments)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return to_data_url(buffer.getvalue())


def to_data_url(png: bytes) -> str:
    """Return the image `png` as a base64 data URL."""
    return "data:image/png;base64," + base64.b64encode(png).decode()
