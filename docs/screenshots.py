"""Make the screenshots in docs/images from the synthetic samples. It needs a display, such as xvfb-run's."""

import tempfile
import time
from pathlib import Path

import napari
import numpy as np
from PIL import Image, ImageDraw
from qtpy.QtWidgets import QApplication

import napari_deform as nd
from napari_deform.plugin.layer_sync.scans import to_layer_data
from napari_deform.plugin.widgets.cloud_panel import CloudPanel
from napari_deform.plugin.widgets.main_dock import DeformDock
from napari_deform.synthetic import pictures, volumes

IMAGE_DIRECTORY = Path(__file__).parent / "images"
IDLE_SECONDS = 1
ANIMATION_SIZE = (1024, 576)
FRAME_MS = 1800
IGNORED_JOB_KEYS = {"train folds"}  # no screenshot needs the fold models


def wait_until_idle(dock: DeformDock):
    """Return once the window has been idle for `IDLE_SECONDS`, so that its timers have fired too."""
    workspace = dock.workspace
    deadline = time.monotonic() + IDLE_SECONDS
    while time.monotonic() < deadline:
        QApplication.processEvents()
        time.sleep(0.01)
        job_keys = workspace.jobs.running.keys() - IGNORED_JOB_KEYS
        if job_keys or workspace.queue.is_busy or workspace.sync.is_pending:
            deadline = time.monotonic() + IDLE_SECONDS


def open_window(sample_name, widget_name) -> tuple[napari.Viewer, DeformDock]:
    """Return a new viewer with the sample `sample_name`, if any, and its dock at `widget_name`."""
    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    if sample_name:
        viewer.open_sample("napari-deform", sample_name)
    return viewer, viewer.window.add_plugin_dock_widget("napari-deform", widget_name)[1]


def capture_window(viewer):
    return Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)).convert("RGB")


def save_screenshot(viewer, dock, name, close=True):
    """Save the window of `viewer` as `name`.png once `dock` is idle, and close it if `close` is set."""
    wait_until_idle(dock)
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    capture_window(viewer).save(IMAGE_DIRECTORY / f"{name}.png", optimize=True)
    if close:
        viewer.close()


def capture_snake():
    """Save snake.png and trust.png, and return the model that was trained for it."""
    viewer, dock = open_window("pelvic-ct", "Train and fit")
    dock.train_panel.options.effort.value = 0.2
    dock.train_panel.train()
    wait_until_idle(dock)
    viewer.dims.set_current_step(0, 6)
    outline = pictures.make_rough_outline(pictures.make_pelvic_ct(6).outlines["bladder"], 0) / 1.2
    viewer.layers["outlines"].add_polygons([np.insert(outline, 0, 6, axis=1)])
    wait_until_idle(dock)
    dock.workspace.actions.fit()
    model = dock.workspace.model
    save_screenshot(viewer, dock, "snake", close=False)
    dock.show_tab("Trust")
    dock.view_panel.preset.setCurrentText("Soft tissue")
    dock.trust_panel.test_fit()
    save_screenshot(viewer, dock, "trust")
    return model


def capture_neck():
    """Save neck.png."""
    viewer, dock = open_window("neck", "Train and fit")
    dock.train_panel.options.effort.value = 0.2
    dock.train_panel.train()
    wait_until_idle(dock)
    viewer.dims.set_current_step(0, 7)
    dock.workspace.actions.fit()
    save_screenshot(viewer, dock, "neck")


def capture_mrep():
    """Save view.png and mrep.png."""
    viewer, dock = open_window("pelvic-ct-3d", "Train and fit")
    dock.fit_panel.mreps.fit()
    wait_until_idle(dock)
    viewer.layers.selection.active.visible = False
    dock.show_tab("View")
    dock.view_panel.preset.setCurrentText("Soft tissue")
    dock.view_panel.show_slices_across(2)
    viewer.dims.set_current_step(2, 80)
    save_screenshot(viewer, dock, "view", close=False)
    dock.view_panel.colouring.setCurrentText("Legality")
    dock.view_panel.show_3d()
    dock.show_tab("Edits")
    save_screenshot(viewer, dock, "mrep")


def draw_box(viewer, mask, index):
    """Draw a box around slice `index` of `mask` in `viewer`."""
    viewer.dims.set_current_step(0, index)
    pixels = np.argwhere(mask[index])
    (top, left), (bottom, right) = pixels.min(0) - 2, pixels.max(0) + 2
    corners = [[top, left], [top, right], [bottom, right], [bottom, left]]
    viewer.layers.selection.active.add_rectangles([np.insert(corners, 0, index, 1)])


def capture_workflow():
    """Save complete.png and workflow.gif: three boxes, Complete, Train, and the repair of another scan."""
    viewer, dock = open_window(None, "Train and fit")
    actions = dock.workspace.actions
    frames = []

    def add_frame(caption):
        wait_until_idle(dock)
        frame = capture_window(viewer)
        position = (frame.width * 0.47, frame.height - 100)
        ImageDraw.Draw(frame).text(
            position, caption, "white", font_size=30, anchor="mm", stroke_width=3, stroke_fill=0
        )
        frames.append(frame.resize(ANIMATION_SIZE).quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=2))

    def open_scan(seed):
        scan, labels = volumes.make_pelvic_ct(seed)
        data, options, _ = to_layer_data(scan, contrast_limits=(-160, 240))
        viewer.add_image(data, **options)
        mask = labels.data == 1
        return mask, np.flatnonzero(mask.any((1, 2)))

    mask, present = open_scan(3)
    dock.workspace.selection.select(dock.workspace.structures.register(nd.Structure("bladder")))
    dock.toolbar.tools["box"].click()
    for count, index in enumerate(present[[2, len(present) // 2, -3]], 1):
        draw_box(viewer, mask, index)
        add_frame(f"Box {count} of 3")
    actions.complete()
    save_screenshot(viewer, dock, "complete", close=False)
    add_frame("Complete: the whole organ")
    actions.accept()
    wait_until_idle(dock)
    dock.train_panel.options.effort.value = 0.06
    dock.train_panel.train()
    add_frame("Accept, and Train")

    for layer in viewer.layers:
        layer.visible = False
    mask, present = open_scan(1)
    index = present[len(present) // 2]
    actions.fit()
    wait_until_idle(dock)
    viewer.dims.set_current_step(0, index)
    add_frame("Fit finds it in a new scan")
    actions.resume_tool()
    draw_box(viewer, mask, index)
    wait_until_idle(dock)
    actions.complete()
    wait_until_idle(dock)
    viewer.dims.set_current_step(0, index)
    add_frame("To repair it: one box, and Complete")
    first, *others = frames
    first.save(
        IMAGE_DIRECTORY / "workflow.gif", save_all=True, append_images=others, duration=FRAME_MS, loop=0
    )
    viewer.close()


def capture_cells():
    """Save cells.png."""
    viewer, dock = open_window("nuclei", "Train and fit")
    dock.train_panel.options.effort.value = 0.1
    dock.train_panel.train()
    wait_until_idle(dock)
    viewer.dims.set_current_step(0, 2)
    dock.workspace.actions.fit()
    dock.show_tab("Measure")
    save_screenshot(viewer, dock, "cells")


def capture_cloud():
    """Save cloud.png."""
    viewer, dock = open_window("echocardiogram", "Perturbation clouds")
    dock.train_panel.options.effort.value = 0.1
    dock.show_tab("Energies")
    _, panel = dock.get_current_tab()
    assert isinstance(panel, CloudPanel)
    panel.prepare()
    wait_until_idle(dock)
    viewer.scene.camera.zoom *= 1.4
    save_screenshot(viewer, dock, "cloud")


def capture_review(model):
    """Save review.png, with twelve cases that `model` has segmented."""
    viewer, dock = open_window(None, "Review a folder")
    dock.workspace.models.use(model)
    with tempfile.TemporaryDirectory() as temp_directory:
        image_directory = Path(temp_directory, "images")
        label_directory = Path(temp_directory, "labels")
        for case in map(pictures.make_pelvic_ct, range(5, 17)):
            nd.write_scan(image_directory / f"{case.image.name}.nii", case.image)
            nd.write_scan(label_directory / f"{case.image.name}.nii", case.labels)
        dock.review_panel.open(image_directory, label_directory)
        wait_until_idle(dock)
        dock.review_panel.segment_all()
        wait_until_idle(dock)
        dock.view_panel.preset.setCurrentText("Soft tissue")
        save_screenshot(viewer, dock, "review", close=False)
        assert dock.workspace.review is not None
        dock.workspace.review.saves.flush()  # before the directory is deleted
        viewer.close()


if __name__ == "__main__":
    bladder_model = capture_snake()
    capture_review(bladder_model)
    capture_neck()
    capture_mrep()
    capture_workflow()
    capture_cells()
    capture_cloud()
