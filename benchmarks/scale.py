"""Time and memory of large jobs on synthetic scans. Run it under xvfb-run."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import print_row, run_timed
from scipy import ndimage

import napari_deform as nd
from napari_deform.editing.review.store import Review
from napari_deform.synthetic import pictures, volumes

# A child's peak memory includes that of the process it was forked from, so a small launcher starts it.
LAUNCHER_SCRIPT = """import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss // 1024, "MB", "failed" if status else "")"""


def measure_command(description, *arguments):
    """Run `napari-deform` with `arguments`, and print `description` with the time and peak memory."""
    executable = Path(sys.executable).with_name("napari-deform")
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, executable, *map(str, arguments)]
    memory, seconds = run_timed(subprocess.check_output, command, text=True)
    print_row(description, f"{seconds:.2f} s", memory.strip())


def measure_many_2d_images(directory):
    """Time training on 200 images, and segmenting and reviewing 2,000. Write `2d.deform` in `directory`."""
    image_directory = directory / "images"
    label_directory = directory / "labels"
    model_path = directory / "2d.deform"
    for seed in range(200):
        case = pictures.make_pelvic_ct(seed)
        nd.write_scan(image_directory / f"{seed}.nii", case.image)
        nd.write_scan(label_directory / f"{seed}.nii", case.labels)
    measure_command("Train a snake on 200 cases", "train", image_directory, label_directory, "-o", model_path)

    batch_directory = directory / "many"
    batch_directory.mkdir()
    for index in range(2000):
        os.link(image_directory / f"{index % 200}.nii", batch_directory / f"{index}.nii")
    for worker_count in (1, 2):
        description = f"Segment 2,000 images, {worker_count} core(s)"
        options = "-o", directory / str(worker_count), "--workers", worker_count
        measure_command(description, "segment", model_path, batch_directory, *options)

    review, open_seconds = run_timed(Review, batch_directory, None, directory / "2")
    _, sort_seconds = run_timed(sorted, review.cases, key=review.results.get_rank)
    print_row("Open a review of 2,000 cases", f"{open_seconds + sort_seconds:.1f} s")
    review.saves.flush()


def measure_large_2d_images(model, case):
    """Time `model` on `case` padded to 4,096² pixels, and on `case` enlarged to that size."""
    start = pictures.make_rough_outline(case.outlines["bladder"], 0) / 1.2
    padded_pixels = np.pad(case.image.data, ((0, 3936), (0, 3904)), constant_values=-1000)
    padded_image = nd.Scan.from_array(padded_pixels, 1.2)
    square_pixels = np.pad(case.image.data, ((0, 32), (0, 0)), "edge")
    enlarged_image = nd.Scan.from_array(ndimage.zoom(square_pixels, 4096 / 192, order=1), 1.2 * 192 / 4096)
    # Warm up before timing.
    model.segment(case.image)
    for object_size, image, zoom in (("small", padded_image, 1), ("large", enlarged_image, 4096 / 192)):
        _, fit_seconds = run_timed(model.segment, image, start * zoom)
        print_row(f"Fit a {object_size} object in 4,096²", f"{fit_seconds:.3f} s")
        _, find_seconds = run_timed(model.segment, image)
        print_row(f"Find a {object_size} object in 4,096²", f"{find_seconds:.3f} s")


def measure_large_ct(directory):
    """Time a CT with soft tissue on all slices. Write `3d.deform` and `small.nii` in `directory`."""
    cases = [volumes.make_pelvic_ct(seed) for seed in range(4)]
    model_path = directory / "3d.deform"
    nd.train(*zip(*cases[:3], strict=True), structures={"bladder": [1]}, effort=0.2).save(model_path)
    image, labels = cases[3]
    padding = (700, 60), (200, 184), (100, 252)
    in_plane_padded = np.pad(image.data, ((0, 0), *padding[1:]), constant_values=-1000)
    huge_image = nd.Scan(np.pad(in_plane_padded, (padding[0], (0, 0), (0, 0)), "edge"), image.affine)
    nd.write_scan(directory / "huge.nii", huge_image)
    mask_path = directory / "huge mask.nii.gz"
    nd.write_scan(mask_path, nd.Scan(np.pad(labels.data, padding), labels.affine))
    nd.write_scan(directory / "small.nii", image)
    for name in ("small", "huge"):
        image_path = directory / f"{name}.nii"
        measure_command(f"Segment the {name} CT", "segment", model_path, image_path, "-o", directory / name)
    measure_command("Fit a mask in the huge CT", "fit", mask_path, "--label", 1, "-o", directory / "fitted")


def measure_many_volumes(directory):
    """Time segmenting 200 volumes, with the files that `measure_large_ct` wrote in `directory`."""
    batch_directory = directory / "volumes"
    batch_directory.mkdir()
    for index in range(200):
        os.link(directory / "small.nii", batch_directory / f"{index}.nii")
    for worker_count in (1, 2):
        description = f"Segment 200 volumes, {worker_count} core(s)"
        options = "-o", directory / f"v{worker_count}", "--workers", worker_count
        measure_command(description, "segment", directory / "3d.deform", batch_directory, *options)


def make_disc_grid(seed, row_count, column_count, has_distinct_intensities):
    """Return the image and labels of a grid of discs. Distinct intensities make each disc identifiable."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((28 * row_count, 28 * column_count))
    disc_indices = rows // 28 * column_count + columns // 28
    radii = rng.uniform(7, 10, row_count * column_count)
    mask = np.hypot(rows % 28 - 14, columns % 28 - 14) < radii[disc_indices]
    intensities = 60 + 8 * disc_indices if has_distinct_intensities else 60
    return rng.normal(mask * intensities, 5), mask * (1 + disc_indices)


def measure_many_objects():
    """Time a model of 20 structures, and a model of one structure on 500 instances."""
    structure_cases = [make_disc_grid(seed, 4, 5, has_distinct_intensities=True) for seed in range(5)]
    model, seconds = run_timed(nd.train, *zip(*structure_cases, strict=True), values="structures", effort=0.2)
    print_row("Train 20 structures at effort 0.2", f"{seconds:.1f} s")
    image, _ = make_disc_grid(9, 4, 5, has_distinct_intensities=True)
    _, seconds = run_timed(model.segment, image)
    print_row("Segment 20 structures", f"{seconds:.2f} s")

    instance_cases = [make_disc_grid(seed, 4, 5, has_distinct_intensities=False) for seed in range(3)]
    model = nd.train(*zip(*instance_cases, strict=True), values="instances", effort=0.1)
    image, _ = make_disc_grid(9, 20, 25, has_distinct_intensities=False)
    result, seconds = run_timed(model.segment, image)
    print_row(f"Segment {len(result.parts)} instances", f"{seconds:.1f} s")


def measure_large_shapes_layer(model, case):
    """Time opening the dock, and snapping an outline of `case` with `model` in a layer of 200 shapes."""
    import napari
    from interaction import measure_latency, wait_until_idle

    viewer = napari.Viewer()
    (_, dock), seconds = run_timed(viewer.window.add_plugin_dock_widget, "napari-deform", "Train and fit")
    print_row("Open the dock", f"{seconds:.2f} s")
    dock.workspace.models.use(model)
    viewer.add_image(np.broadcast_to(case.image.data, (201, 160, 192)))
    outline = case.outlines["bladder"] / 1.2
    polygons = [np.insert(outline, 0, frame, axis=1) for frame in range(200)]
    layer = viewer.add_shapes(polygons, shape_type="polygon")
    viewer.dims.set_current_step(0, 200)
    dock.fit_panel.snapping.setChecked(True)
    new_polygons = [np.insert(pictures.make_rough_outline(outline, 0), 0, 200, axis=1)]
    # As in interactive use, selecting the tool makes the document adopt the 200 shapes before any drawing.
    layer.mode = "add_polygon"
    latencies = []
    for _ in range(3):
        wait_until_idle(dock.workspace)
        latencies.append(measure_latency(dock.workspace, layer.add_polygons, new_polygons)[0])
    print_row("Snap in a layer of 200 shapes", f"{min(latencies) / 1000:.3f} s")
    viewer.close()


def main():
    measure_command("--help", "--help")
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        measure_many_2d_images(directory)
        model = nd.load(directory / "2d.deform")
        case = pictures.make_pelvic_ct(199)
        measure_large_2d_images(model, case)
        measure_large_ct(directory)
        measure_many_volumes(directory)
        measure_many_objects()
        measure_large_shapes_layer(model, case)


if __name__ == "__main__":
    main()
