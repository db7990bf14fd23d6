"""A matplotlib canvas that follows napari's theme, reports clicks and saves itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
from matplotlib.figure import Figure
from napari.utils.theme import get_theme

from napari_deform.geometry.scan import Array
from napari_deform.io.files import write_atomically
from napari_deform.plugin.widgets import controls

PICK_DISTANCE_PIXELS = 15


class Plot(FigureCanvasQTAgg):
    def __init__(self, viewer: Any, tooltip: str) -> None:
        super().__init__(Figure(figsize=(3, 2.3), layout="constrained"))
        self.viewer = viewer
        self.setMinimumHeight(210)
        self.setToolTip(tooltip)
        self.painter: Callable[[Figure], object] = lambda figure: None
        self.points: Array = np.empty((0, 2))
        self.on_pick: Callable[[int], object] = lambda index: None
        self.mpl_connect("button_press_event", self._on_click)
        viewer.events.theme.connect(self.redraw)
        self.redraw()

    def show_figure(self, painter: Callable[[Figure], object], points: Array | None = None) -> None:
        """Draw with `painter`. A click near one of `points` (count, 2) calls `on_pick` with its index."""
        self.painter = painter
        self.points = np.empty((0, 2)) if points is None else points
        self.redraw()

    def redraw(self, event: Any = None) -> None:
        theme = get_theme(self.viewer.theme)
        background = theme.background.as_hex()
        foreground = theme.text.as_hex()
        foreground_style: Any = dict.fromkeys(
            ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), foreground
        )
        with mpl.rc_context(foreground_style | {"axes.facecolor": background, "font.size": 8}):
            self.figure.clear()
            self.figure.set_facecolor(background)
            self.painter(self.figure)
            for axes in self.figure.axes:
                axes.tick_params(colors=foreground, labelsize=8)
        self.draw_idle()

    def save(self, path: Path | None = None) -> None:
        if path := path or controls.ask_to_save(self, "Save the plot", "plot.png", "Pictures (*.png *.svg)"):
            with write_atomically(path) as temp_path:
                self.figure.savefig(temp_path, dpi=200)

    def _on_click(self, event: Any) -> None:
        if len(self.points):
            distances = np.linalg.norm(
                self.figure.axes[0].transData.transform(self.points) - (event.x, event.y), axis=1
            )
            if distances.min() < PICK_DISTANCE_PIXELS:
                self.on_pick(int(distances.argmin()))
