"""Small axial, coronal and sagittal views of a volume, linked to napari's sliders."""

from collections.abc import Callable, Sequence

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QImage, QMouseEvent, QPainter, QPaintEvent
from qtpy.QtWidgets import QSizePolicy, QWidget
from scipy import ndimage

from napari_deform.data.structures import Structure
from napari_deform.geometry.scan import Array

VIEWS = ("Axial", "Coronal", "Sagittal")  # across each axis of a volume in its canonical order
LETTERS = ("SI", "AP", "RL")  # at the low and the high end of each axis
EDGE_ALIGNMENTS = (
    Qt.AlignmentFlag.AlignTop,
    Qt.AlignmentFlag.AlignBottom,
    Qt.AlignmentFlag.AlignLeft,
    Qt.AlignmentFlag.AlignRight,
)


class SliceView(QWidget):
    def __init__(self, axis: int, on_move: Callable[[Array], None]) -> None:
        """`on_move` gets the indices that the user has clicked or dragged to."""
        super().__init__()
        self.axis = axis
        self.plane_axes = [other for other in range(3) if other != axis]
        self._on_move = on_move
        self._image = QImage()
        self._point = np.zeros(3)
        self._size_mm = np.ones(2)
        self._has_letters = False
        self.setMinimumHeight(120)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setToolTip(f"{VIEWS[axis]}. Click or drag to move all the views there.")

    def show_slice(
        self,
        intensities: Array,
        labels: Array,
        structures: Sequence[Structure],
        point: Array,
        spacing: Array,
        has_letters: bool,
    ) -> None:
        """Show `intensities` (rows, columns; 0 to 1) with the outlines of `structures` in `labels`.

        The crosshair is at `point` (3,), and `spacing` (3,) is in mm. `has_letters` adds anatomical
        directions.
        """
        pixels = np.repeat((255 * np.nan_to_num(intensities).clip(0, 1)).astype(np.uint8)[..., None], 3, -1)
        edges = np.where(labels > ndimage.minimum_filter(labels, 3), labels, 0)
        for structure in structures:
            pixels[edges == structure.value] = np.multiply(structure.display_colour[:3], 255)
        height, width = intensities.shape
        self._image = QImage(pixels.tobytes(), width, height, 3 * width, QImage.Format.Format_RGB888).copy()
        self._point = point
        self._size_mm = intensities.shape * spacing[self.plane_axes]
        self._has_letters = has_letters
        self.update()

    def _get_image_rect(self) -> QRectF:
        height, width = self._size_mm * min(self.height() / self._size_mm[0], self.width() / self._size_mm[1])
        return QRectF((self.width() - width) / 2, (self.height() - height) / 2, width, height)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        painter = QPainter(self)
        rect = self._get_image_rect()
        painter.fillRect(self.rect(), QColor("black"))
        if self._image.isNull():
            return
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.drawImage(rect, self._image)
        row, column = (self._point[self.plane_axes] + 0.5) / (self._image.height(), self._image.width())
        x = rect.left() + column * rect.width()
        y = rect.top() + row * rect.height()
        painter.setPen(QColor(255, 255, 255, 90))
        painter.drawLine(QPointF(x, rect.top()), QPointF(x, rect.bottom()))
        painter.drawLine(QPointF(rect.left(), y), QPointF(rect.right(), y))
        painter.setPen(QColor("white"))
        centrings = [Qt.AlignmentFlag.AlignHCenter] * 2 + [Qt.AlignmentFlag.AlignVCenter] * 2
        letters = "".join(LETTERS[axis] for axis in self.plane_axes) if self._has_letters else ""
        for letter, edge, centring in zip(letters, EDGE_ALIGNMENTS, centrings, strict=False):
            painter.drawText(self.rect().adjusted(2, 0, -2, 0), edge | centring, letter)

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        if event and not self._image.isNull():
            rect = self._get_image_rect()
            point = self._point.copy()
            sizes = np.array([self._image.height(), self._image.width()])
            fractions = (
                (event.pos().y() - rect.top()) / rect.height(),
                (event.pos().x() - rect.left()) / rect.width(),
            )
            point[self.plane_axes] = (np.array(fractions) * sizes - 0.5).round().clip(0, sizes - 1)
            self._on_move(point)

    mouseMoveEvent = mousePressEvent
