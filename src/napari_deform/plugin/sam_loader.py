"""Getting SAM ready for the Box and Click tools. Nothing is downloaded without the user's consent."""

from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QMessageBox

from napari_deform.networks.sam import REPOSITORY, Sam, SamUnavailableError, download_weights, find_weights
from napari_deform.plugin.jobs import Job
from napari_deform.plugin.widgets import controls

if TYPE_CHECKING:
    from napari_deform.plugin.workspace import Workspace

DOWNLOAD = "Download"
CHOOSE = "Choose a folder…"
SKIP = "Use edges only"
QUESTION = (
    f"Boxes and clicks are best with Segment Anything ({REPOSITORY}, 156 MB, Apache-2.0).\n\n"
    "Download its weights from Hugging Face? Your images never leave this computer."
)


class SamLoader:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._sam: Sam | None = None

    def get_sam(self) -> Sam | None:
        """Return the model, or None if there are no weights. Any thread may call it."""
        return self._sam

    def prepare(self) -> None:
        """Start loading the weights. If there are none, ask the user whether to download them."""
        workspace = self._workspace
        if self._sam is not None:
            return
        try:
            directory = find_weights()
        except SamUnavailableError as error:
            workspace.jobs.set_status(f"{error}. Until then, boxes follow edges alone.", is_warning=True)
            return
        choice = "" if directory else self.ask_for_consent()
        if choice == DOWNLOAD:
            # In the queue of edits, so that a box drawn meanwhile waits for it.
            workspace.queue.submit_job(Job(download_weights, self._load, "Downloading SAM"))
        elif choice == CHOOSE and (
            chosen := controls.ask_for_directory(workspace.dock, "The weights of SAM")
        ):
            directory = find_weights(chosen)
        if directory:
            self._load(directory)

    def ask_for_consent(self) -> str:
        """Return the text of the button that the user presses."""
        box = QMessageBox(QMessageBox.Icon.Question, "napari-deform", QUESTION, parent=self._workspace.dock)
        box.addButton(DOWNLOAD, QMessageBox.ButtonRole.AcceptRole)
        box.addButton(CHOOSE, QMessageBox.ButtonRole.ActionRole)
        box.addButton(SKIP, QMessageBox.ButtonRole.RejectRole)
        box.exec()
        button = box.clickedButton()
        return button.text() if button else SKIP

    def _load(self, directory: Path) -> None:
        sam = self._sam = Sam(directory)
        self._workspace.jobs.start("sam", Job(lambda _: sam.load(), title="Loading SAM", can_cancel=False))
