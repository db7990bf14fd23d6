"""A batch never overwrites the user's files, and its report always matches its output files."""

import csv
import json
import os
import re
from contextlib import suppress

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.core.progress import NO_PROGRESS, CancelledError, Progress
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.formats.shapes_csv import write_drawings
from napari_deform.io.outputs.directory import OutputDirectory, hash_files
from napari_deform.workflows.batch import run_batch
from napari_deform.workflows.convert import convert_file
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.segment import make_segment_job


class SimulatedKill(BaseException):
    """Stands in for the death of the process, so `except Exception` does not catch it."""


def write_disc_case(directory, name, radius):
    """Write an image of a disc, and a start outline for the untrained snake."""
    pixels = 200 * (np.hypot(*(np.indices((64, 64)) - 32)) < radius)
    nd.write_scan(directory / "images" / f"{name}.png", nd.Scan.from_array(pixels.astype(np.uint8)))
    vertices = 32 + radius * np.array([[-1, 0], [0, 1], [1, 0], [0, -1.0]])
    write_drawings(directory / "starts" / f"{name}.csv", [nd.Drawing(vertices)])


def segment_cases(directory, output_directory, *names, progress=NO_PROGRESS):
    """Segment the cases in `names`, or all cases if it is empty, and return the report rows."""
    all_cases, _ = find_cases(directory / "images", directory / "starts")
    cases = [case for case in all_cases if not names or case.name in names]
    return run_batch(make_segment_job(nd.Model(), "edge"), cases, output_directory, Workers(), progress)


def read_verified_statuses(output_directory):
    """Assert that each report row matches its case's files, and return the status of each case."""
    report_path = output_directory / "report.csv"
    text = report_path.read_text("utf-8") if report_path.exists() else ""
    rows = {row["case"]: row for row in csv.DictReader(text.splitlines())}
    for case_name, row in rows.items():
        mask_path = output_directory / "masks" / f"{case_name}.png"
        if row["status"] == "failed":
            assert not mask_path.exists()
            assert not (output_directory / "contours" / f"{case_name}.csv").exists()
        else:
            assert float(row["area_px2"]) == np.count_nonzero(nd.read_scan(mask_path).data)
    return {case_name: row["status"] for case_name, row in rows.items()}


@pytest.mark.parametrize("relative_path", ["masks/a.png", "contours/a.csv", "report.csv"])
def test_refuses_to_overwrite_user_file(relative_path, tmp_path):
    write_disc_case(tmp_path, "a", 15)
    user_path = tmp_path / relative_path
    user_path.parent.mkdir(exist_ok=True)
    user_path.write_text("mine")
    with pytest.raises(nd.DeformError, match="will not be replaced"):
        segment_cases(tmp_path, tmp_path)
    assert user_path.read_text() == "mine"


def test_refuses_to_overwrite_edited_result(tmp_path):
    write_disc_case(tmp_path, "a", 15)
    segment_cases(tmp_path, tmp_path / "out")
    (tmp_path / "out" / "masks" / "a.png").write_text("edited")
    with pytest.raises(nd.DeformError, match="edited since"):
        segment_cases(tmp_path, tmp_path / "out")


def test_report_accumulates_runs_and_failure_removes_old_outputs(tmp_path):
    for name in "ab":
        write_disc_case(tmp_path, name, 15)
        segment_cases(tmp_path, tmp_path / "out", name)
    assert read_verified_statuses(tmp_path / "out") == {"a": "ok", "b": "ok"}
    (tmp_path / "images" / "a.png").write_text("damaged")
    segment_cases(tmp_path, tmp_path / "out", "a")
    assert read_verified_statuses(tmp_path / "out") == {"a": "failed", "b": "ok"}


def test_refuses_to_overwrite_result_of_other_scan_with_same_name(tmp_path):
    write_disc_case(tmp_path / "p1", "image", 15)
    write_disc_case(tmp_path / "p2", "image", 20)
    segment_cases(tmp_path / "p1", tmp_path / "out")
    with pytest.raises(nd.DeformError, match=r"already holds the result of .*p1"):
        segment_cases(tmp_path / "p2", tmp_path / "out")


def test_ignores_outputs_inside_input_directory_and_tolerates_empty_manifest(tmp_path):
    write_disc_case(tmp_path, "a", 15)
    output_directory = tmp_path / "images" / "out"
    for _ in range(2):
        assert [row["status"] for row in segment_cases(tmp_path, output_directory)] == ["ok"]
        (output_directory / ".finished" / "a.json").write_text("")


def test_updates_output_directory_written_by_release_0_1_0(tmp_path):
    write_disc_case(tmp_path, "a", 15)
    output_directory = tmp_path / "out"
    rows = segment_cases(tmp_path, output_directory)
    relative_paths = ["masks/a.png", "thumbnails/a.png", "contours/a.csv"]
    legacy_manifest = {
        "made_from": [],
        "files": relative_paths,
        "results": hash_files([output_directory / path for path in relative_paths]),
        "rows": rows,
    }
    (output_directory / ".finished" / "a.json").write_text(json.dumps(legacy_manifest))
    (output_directory / ".finished" / ".report.json").unlink()
    # That release wrote no case documents.
    (output_directory / "documents" / "a.json").unlink()
    write_disc_case(tmp_path, "a", 20)
    segment_cases(tmp_path, output_directory)
    assert read_verified_statuses(output_directory) == {"a": "ok"}


@pytest.mark.parametrize("seed", range(4))
def test_report_matches_files_after_random_cancels_and_kills(seed, tmp_path, intercept_replace):
    rng = np.random.default_rng(seed)
    output_directory = tmp_path / "out"
    remaining_replace_count = np.inf

    def kill_when_due(target):
        nonlocal remaining_replace_count
        remaining_replace_count -= 1
        # Every later call fails too, because a killed process cannot run its cleanup code.
        if remaining_replace_count < 0:
            raise SimulatedKill

    intercept_replace(kill_when_due)
    for name in "abc":
        write_disc_case(tmp_path, name, 12)
    for action in rng.choice(["run", "cancel", "kill", "kill"], 10):
        for name in rng.choice(list("abc"), 3):
            write_disc_case(tmp_path, name, rng.integers(10, 26))
        names = rng.choice(list("abc"), 2)
        remaining_replace_count = rng.integers(rng.choice([8, 40])) if action == "kill" else np.inf
        progress = Progress()
        if action == "cancel":
            # The cancellation takes effect after the first case.
            progress.cancel_event.set()
        with pytest.raises(CancelledError) if action == "cancel" else suppress(SimulatedKill):
            segment_cases(tmp_path, output_directory, *names, progress=progress)
        remaining_replace_count = np.inf
        read_verified_statuses(output_directory)
    segment_cases(tmp_path, output_directory)
    assert list(read_verified_statuses(output_directory)) == ["a", "b", "c"]


def test_convert_preserves_grey_levels_of_mask_like_image(tmp_path):
    distances = np.hypot(*(np.indices((200, 200)) - 100))
    pixels = (255 / (1 + np.exp(distances - 40))).astype(np.uint8)
    nd.write_scan(tmp_path / "a.png", nd.Scan.from_array(pixels))
    convert_file(tmp_path / "a.png", tmp_path / "b.tif", None, None)
    np.testing.assert_array_equal(nd.read_scan(tmp_path / "b.tif").data, pixels)


def test_staging_directory_of_a_killed_run_is_removed_but_not_an_active_one(tmp_path):
    stale_directory = tmp_path / ".finished" / "drafts-killed"
    stale_directory.mkdir(parents=True)
    (stale_directory / "a.png").touch()
    with OutputDirectory(tmp_path).create_staging_directory() as active_directory:
        with OutputDirectory(tmp_path).create_staging_directory():
            assert not stale_directory.exists()
        assert active_directory.exists()
    assert not list(tmp_path.glob(".finished/drafts-*"))


def test_train_checks_its_output_path_before_reading_cases(run_cli, tmp_path):
    (tmp_path / "file").touch()
    exit_code, output = run_cli("train", tmp_path, tmp_path, "-o", tmp_path / "file" / "a" / "model.deform")
    assert exit_code == 1
    assert "cannot be written" in " ".join(output.split())


@pytest.mark.parametrize("file_name", ["report.csv", "a.csv"])
def test_file_that_is_open_elsewhere_does_not_abort_the_batch(
    file_name, tmp_path, open_file_names, monkeypatch
):
    monkeypatch.setattr("napari_deform.workflows.batch.MIN_PUBLISH_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("napari_deform.workflows.batch.MAX_REPORT_TIME_FRACTION", float("inf"))
    write_disc_case(tmp_path, "a", 12)
    segment_cases(tmp_path, tmp_path / "out")
    for name in "abc":
        write_disc_case(tmp_path, name, 15)
    open_file_names.add(file_name)
    with pytest.raises(nd.DeformError, match=f"{file_name}: cannot be replaced"):
        segment_cases(tmp_path, tmp_path / "out")
    assert (tmp_path / "out" / "masks" / "c.png").exists()
    open_file_names.clear()
    segment_cases(tmp_path, tmp_path / "out")
    assert read_verified_statuses(tmp_path / "out") == dict.fromkeys("abc", "ok")


def test_results_pass_through_no_owner_only_directory(tmp_path, monkeypatch):
    """On Windows, a file keeps the permissions of the directory that it was created in."""
    write_disc_case(tmp_path, "a", 12)
    original_mkdir = os.mkdir
    modes = set()

    def record_mode(path, mode=0o777):
        modes.add(mode)
        original_mkdir(path, mode)

    monkeypatch.setattr(os, "mkdir", record_mode)
    segment_cases(tmp_path, tmp_path / "out")
    assert modes == {0o777}


@pytest.mark.parametrize(("output_name", "existing_name"), [("b.tif", "b.tif"), ("b.mhd", "b.zraw")])
def test_convert_replaces_another_file_only_on_request(output_name, existing_name, run_cli, tmp_path):
    write_disc_case(tmp_path, "a", 12)
    (tmp_path / existing_name).write_text("mine")
    arguments = "convert", tmp_path / "images" / "a.png", "-o", tmp_path / output_name
    exit_code, output = run_cli(*arguments)
    assert (exit_code, (tmp_path / existing_name).read_text()) == (1, "mine")
    assert f"{existing_name}: this file exists" in output
    assert run_cli(*arguments, "--overwrite")[0] == 0
    assert run_cli(*arguments)[0] == 0  # the content would not change


def test_overview_links_to_thumbnails_instead_of_embedding_them(tmp_path):
    write_disc_case(tmp_path, "a #1", 12)
    segment_cases(tmp_path, tmp_path / "out")
    (link,) = re.findall('<img src="(.*?)"', (tmp_path / "out" / "overview.html").read_text())
    assert link == "thumbnails/a%20%231.png"
    assert (tmp_path / "out" / "thumbnails" / "a #1.png").exists()
