"""Seconds for each feature that takes a directory, at a usual size and at ten times that.

It goes through the command line, the API and the dock, on synthetic volumes that no setting was chosen on.
Run it under xvfb-run.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_row, run_timed

import napari_deform as nd
from napari_deform.synthetic import volumes

CASE_COUNTS = (6, 60)
SCAN_COUNT = 6  # a larger directory repeats these
TRAINING_EFFORT = 0.1


def write_dataset(directory, case_count):
    """Write `case_count` images, labels and marks into `directory`. The marks are three labelled slices."""
    for index in range(case_count):
        paths = [directory / name / f"{index}.nii" for name in ("images", "labels", "marks")]
        if index >= SCAN_COUNT:
            for path in paths:
                os.link(path.with_name(f"{index % SCAN_COUNT}.nii"), path)
            continue
        image, labels = volumes.make_pelvic_ct(100 + index)
        bladder = (labels.data == 1).astype(np.uint8)
        slice_indices = np.percentile(np.flatnonzero(bladder.any((1, 2))), [15, 50, 85]).astype(int)
        marks = np.zeros_like(bladder)
        marks[slice_indices] = bladder[slice_indices]
        for path, scan in zip(
            paths, (image, labels.with_data(bladder), labels.with_data(marks)), strict=True
        ):
            nd.write_scan(path, scan)


def measure_command_line(directory):
    """Yield each feature's name and seconds. It writes `model.deform` into `directory`."""
    executable = Path(sys.executable).with_name("napari-deform")
    commands = {
        "Train": f"train images labels --effort {TRAINING_EFFORT} -o model.deform",
        "Segment": "segment model.deform images -o results",
        "Score": "score results labels -o scores",
        "Complete": "annotate images marks -o completed",
        "Fit m-reps": "fit labels -o mreps",
        "Shape study": "shapes labels -o study",
    }
    for name, command in commands.items():
        arguments = [executable, *command.split()]
        yield name, run_timed(subprocess.run, arguments, cwd=directory, check=True, capture_output=True)[1]


def measure_api(directory):
    """Yield each feature's name and seconds. Functions of one case are called in a loop."""
    image_paths, label_paths, mark_paths = (
        sorted((directory / name).iterdir()) for name in ("images", "labels", "marks")
    )
    model, seconds = run_timed(nd.train, image_paths, label_paths, effort=TRAINING_EFFORT)
    yield "Train", seconds
    yield "Segment", run_timed(list, map(model.segment, image_paths))[1]
    yield "Score", run_timed(nd.score, directory / "results", directory / "labels")[1]
    yield "Complete", run_timed(list, map(nd.annotate, image_paths, mark_paths, strict=True))[1]
    yield "Fit m-reps", run_timed(list, map(nd.fit_mrep, label_paths))[1]
    yield "Shape study", run_timed(nd.shape_study, directory / "labels")[1]


def measure_dock(directory):
    """Yield each feature's name, and the seconds until the window is idle again."""
    import napari
    from interaction import has_pending_work, process_events

    viewer = napari.Viewer()
    _, dock = viewer.window.add_plugin_dock_widget("napari-deform", "Train and fit")
    workspace = dock.workspace
    review_panel = dock.review_panel
    dock.train_panel.options.effort.value = TRAINING_EFFORT

    def study_shapes():
        dock.show_tab("Statistics")
        dock.get_current_tab()[1].analyze_directory(directory / "labels")

    actions = {
        "Open": lambda: review_panel.open(directory / "images", directory / "labels"),
        "Train": dock.train_panel.train,
        "Segment": review_panel.segment_all,
        "Score": review_panel.score,
        "Suggest a case": review_panel.suggest,
        "Export": lambda: review_panel.export(directory / "export"),
        "Shape study": study_shapes,
    }
    for name, action in actions.items():
        start_time = time.perf_counter()
        action()
        process_events(0.05)
        while workspace.jobs.running or has_pending_work(workspace):
            process_events(0.05)
        yield name, time.perf_counter() - start_time
    viewer.close()


def main():
    print_row("Interface", "Feature", "Cases", "Seconds")
    interfaces = {"Command line": measure_command_line, "API": measure_api, "Dock": measure_dock}
    for case_count in CASE_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            write_dataset(Path(directory), case_count)
            for interface, measure in interfaces.items():
                for name, seconds in measure(Path(directory)):
                    print_row(interface, name, case_count, f"{seconds:.1f}")


if __name__ == "__main__":
    main()
