"""A colour bar with a title, and with words or numbers under it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtGui import QImage, QPixmap
from qtpy.QtWidgets import QHBoxLayout, QLabel, QVBoxLayout, QWidget

from napari_deform.plugin.widgets import controls

COLOUR_COUNT = 64
LABEL_ALIGNMENTS = (Qt.AlignmentFlag.AlignLeft, Qt.AlignmentFlag.AlignHCenter, Qt.AlignmentFlag.AlignRight)


class ColourKey(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.title = controls.make_note()
        self.bar = QLabel()
        self.bar.setScaledContents(True)
        self.bar.setFixedHeight(10)
        self.labels = [controls.make_note() for _ in LABEL_ALIGNMENTS]
        label_row = QHBoxLayout()
        for label, alignment in zip(self.labels, LABEL_ALIGNMENTS, strict=True):
            label.setAlignment(alignment)
            label_row.addWidget(label, 1)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(1)
        layout.addWidget(self.title)
        layout.addWidget(self.bar)
        layout.addLayout(label_row)

    def show_colours(self, title: str, colormap: Any, labels: Sequence[str]) -> None:
        """Show `title` and napari's `colormap`, with three `labels` for its left, middle and right."""
        pixels = (255 * colormap.map(np.linspace(0, 1, COLOUR_COUNT))).astype(np.uint8).tobytes()
        self.bar.setPixmap(QPixmap.fromImage(QImage(pixels, COLOUR_COUNT, 1, QImage.Format.Format_RGBA8888)))
        self.title.setText(title)
        for label, text in zip(self.labels, labels, strict=True):
            label.setText(text)
        self.show()
