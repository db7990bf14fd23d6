"""The buttons' icons, as SVG strokes on a grid of 24 × 24."""

from qtpy.QtGui import QIcon, QPixmap

PATHS = {
    "box": "M3 8V4h4M17 4h4v4M21 16v4h-4M7 20H3v-4M7 12a5 4 0 1 0 10 0a5 4 0 1 0-10 0",
    "click": "M4 12a8 8 0 1 0 16 0a8 8 0 1 0-16 0M11 12a1 1 0 1 0 2 0a1 1 0 1 0-2 0",
    "scribble": "M3 15c4-9 8-12 7-7s-5 11-1 9s7-10 8-7s-3 9 4 5",
    "background": "M4 12a8 8 0 1 0 16 0a8 8 0 1 0-16 0M8 12h8",
    "draw": "M12 3l9 7l-4 11H7L3 10z",
    "paint": "M20 3l-9 10l2 2l8-11zM10 15c-4-1-3 4-7 5c5 2 9 0 8-4",
    "complete": "M12 3l9 5l-9 5l-9-5zM3 12l9 5l9-5M3 16l9 5l9-5",
    "train": "M2 9l10-5l10 5l-10 5zM6 11v6c4 3 8 3 12 0v-6M22 9v6",
    "fit": "M5 4v8a7 7 0 0 0 14 0V4h-4v8a3 3 0 0 1-6 0V4zM5 8h4M15 8h4",
    "undo": "M9 4L4 9l5 5M4 9h10a5.5 5.5 0 0 1 0 11h-3",
    "redo": "M15 4l5 5l-5 5M20 9H10a5.5 5.5 0 0 0 0 11h3",
    "pin": "M8 3h8M10 3v6l-4 5h12l-4-5V3M12 14v8",
    "select": "M6 3v16l4-4l3 6l3-1.5l-3-5.5h6z",
    "delete": "M4 7h16M9 7V4h6v3M6 7l1 14h10l1-14M10 11v6M14 11v6",
    "clear": "M4 12a8 8 0 1 0 16 0a8 8 0 1 0-16 0M6.5 17.5l11-11",
    "accept": "M4 13l5 6L20 6",
    "reject": "M5 5l14 14M19 5L5 19",
}
SVG_TEMPLATE = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="48" height="48" viewBox="0 0 24 24"><path d="{path}" '
    'fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"/></svg>'
)


def make_icon(name: str, colour: str) -> QIcon:
    """Return the icon `name` of `PATHS`, in the hexadecimal `colour`."""
    pixmap = QPixmap()
    pixmap.loadFromData(SVG_TEMPLATE.format(path=PATHS[name], colour=colour).encode(), "SVG")
    return QIcon(pixmap)
