"""The tools and the main buttons, in rows for each of the user's steps."""

from collections.abc import Callable, Mapping
from functools import partial

from napari.utils.theme import get_theme
from qtpy.QtCore import QSize, Signal
from qtpy.QtWidgets import QGridLayout, QHBoxLayout, QPushButton, QWidget

from napari_deform.plugin import commands
from napari_deform.plugin.widgets import controls
from napari_deform.plugin.widgets.icons import make_icon
from napari_deform.plugin.workspace import Workspace

ROWS = (
    ("1 Annotate", ("box", "click", "scribble", "draw")),
    ("", ("paint", "background", "complete")),
    ("2 Train", ("train", "fit", "undo", "redo")),
    ("3 Review", ("select", "pin", "delete", "clear")),
    ("", ("accept", "reject")),
)
TOOL_NAMES = ("box", "click", "scribble", "draw", "paint", "select", "pin")
ICON_ONLY_NAMES = ("undo", "redo")
ICON_SIZE = 18
DESCRIPTIONS = {
    "box": "Drag a box round the selected structure, and get its outline on this slice.",
    "click": "Click inside the structure to outline it, or to add a part to its outline.",
    "scribble": "Paint a few strokes inside the structure. Complete and Train make whole shapes of them.",
    "background": "While this is down, Click removes the part that it is on, and Scribble marks background.",
    "complete": "Make the whole structure from its marks on a few slices, or repair a result with them.",
    "train": "Learn the structures from the examples.",
    "fit": "Move the selected outlines, or the one drawn last, onto the boundary.\n"
    "With nothing drawn, find the structures.",
    "accept": "Approve the whole case exactly as it is, and add it to the examples.",
    "reject": "Leave the whole case out of training and of the export.",
    "undo": "Take back the last action on this case.",
    "redo": "Do it again.",
    "draw": "Draw an outline. One that is drawn over a fit takes its place exactly.",
    "pin": "While this is down, the fit passes through each point that you click.",
    "paint": "Paint into the selected structure; napari's eraser takes away.",
    "select": "While this is down, a click selects a piece, to delete, move or fit again.",
    "delete": "Remove the selected piece through all its slices. Later fits leave it out.",
    "clear": "Remove the selected structure from this case. Later fits leave it out.",
}


class Toolbar(QWidget):
    tool_changed = Signal()

    def __init__(
        self, workspace: Workspace, train: Callable[[], object], panel_tools: Mapping[str, QPushButton]
    ) -> None:
        """`panel_tools` are further tools, by name. Only one of all the tools is down at a time."""
        super().__init__()
        self.workspace = workspace
        actions: dict[str, Callable[[], object]] = {
            name: partial(self._toggle_tool, name) for name in TOOL_NAMES
        }
        actions |= {"train": train, "background": self._toggle_background}
        self.buttons: dict[str, QPushButton] = {}
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        layout.setColumnStretch(1, 1)
        for row_index, (step, names) in enumerate(ROWS):
            row = QHBoxLayout()
            for name in names:
                self.buttons[name] = _make_button(name, actions.get(name) or getattr(workspace.actions, name))
                row.addWidget(self.buttons[name], name not in ICON_ONLY_NAMES)
            heading = controls.make_heading(step)
            heading.setWordWrap(False)
            layout.addWidget(heading, row_index, 0)
            layout.addLayout(row, row_index, 1)
        self.tools = {name: self.buttons[name] for name in TOOL_NAMES} | dict(panel_tools)
        for name, tool in panel_tools.items():
            tool.clicked.connect(lambda _, name=name: self._toggle_tool(name))
        for tool in (*self.tools.values(), self.buttons["background"]):
            tool.setCheckable(True)
        workspace.viewer.events.theme.connect(self._set_icons)
        self._set_icons()

    def describe_tool(self) -> str:
        """Return the name and the use of the tool that is down, or "" if it is not one of the toolbar's."""
        name = self.workspace.actions.tool
        return f"{name.capitalize()}: {DESCRIPTIONS[name]}" if name in TOOL_NAMES else ""

    def _set_icons(self, event: object = None) -> None:
        colour = get_theme(self.workspace.viewer.theme).text.as_hex()
        for name, button in self.buttons.items():
            button.setIcon(make_icon(name, colour))

    def _toggle_background(self) -> None:
        self.workspace.actions.set_marks_background(self.buttons["background"].isChecked())

    def _toggle_tool(self, name: str) -> None:
        for other_name, tool in self.tools.items():
            tool.setChecked(other_name == name and tool.isChecked())
        self.workspace.actions.select_tool(name if self.tools[name].isChecked() else "")
        self.tool_changed.emit()


def _make_button(name: str, action: Callable[[], object]) -> QPushButton:
    title = name.capitalize()
    tooltip = f"{title}{commands.format_key(name)}\n{DESCRIPTIONS[name]}"
    button = controls.make_button("" if name in ICON_ONLY_NAMES else title, tooltip, action, name)
    button.setAccessibleName(title)
    button.setIconSize(QSize(ICON_SIZE, ICON_SIZE))
    return button
