"""The actions behind the keys and the menu Layers > Segment. Each opens the main dock if it is closed."""

from functools import partial
from typing import Any

import napari

from napari_deform.plugin.workspace import get_workspace

KEYS = {
    "fit": "G",
    "complete": "W",
    "accept": "K",
    "reject": "N",
    "next": "J",
    "previous": "H",
    "go_to_uncertain": "U",
    "go_to_least_certain": "Q",
    "train": "Shift-T",
    "next_structure": "Shift-N",
}
# Each of these presses its button. napari's layers have taken most of the plain letters.
TOOL_KEYS = {
    "box": "Shift-B",
    "click": "Shift-C",
    "scribble": "Shift-S",
    "background": "Shift-X",
    "draw": "Shift-D",
    "paint": "Shift-M",
    "pin": "Shift-I",
    "select": "Shift-E",
}
HISTORY_KEYS = {"undo": "Control-Z", "redo": "Control-Shift-Z"}


def bind_keys(viewer: Any) -> None:
    """Bind the keys on `viewer`, since key bindings in a plugin's manifest have no effect."""
    for name, key in (KEYS | TOOL_KEYS).items():
        viewer.bind_key(key, partial(run, name=name), overwrite=True)


def format_key(name: str) -> str:
    """Return the key of the action `name` in brackets after a space, or "" if it has none."""
    key = (KEYS | TOOL_KEYS | HISTORY_KEYS).get(name)
    return f" ({key.replace('Control', 'Ctrl').replace('-', '+')})" if key else ""


def run(viewer: Any, name: str) -> None:
    """Run the action `name` in the dock of `viewer`."""
    workspace = get_workspace(viewer)
    if name in ("next", "previous"):
        workspace.session.step(1 if name == "next" else -1)
        return
    if (dock := workspace.dock) is None or dock.parent() is None:
        dock = viewer.window.add_plugin_dock_widget("napari-deform", "Train and fit")[1]
    if name in TOOL_KEYS:
        dock.toolbar.buttons[name].click()
    elif name == "next_structure":
        dock.structures.select_next()
    else:
        getattr(dock.train_panel if name == "train" else workspace.actions, name)()


def train(viewer: napari.Viewer) -> None:
    run(viewer, "train")


def fit(viewer: napari.Viewer) -> None:
    run(viewer, "fit")


def accept(viewer: napari.Viewer) -> None:
    run(viewer, "accept")


def reject(viewer: napari.Viewer) -> None:
    run(viewer, "reject")


def complete(viewer: napari.Viewer) -> None:
    run(viewer, "complete")
