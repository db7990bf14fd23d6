"""Resuming a batch, and running it in worker processes or on a Dask cluster."""

import csv
import os
import pkgutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from distributed import Client, LocalCluster

import napari_deform as nd
from napari_deform import DeformError
from napari_deform.workflows.datasets import Dataset
from napari_deform.workflows.diagnostics import Diagnostics
from napari_deform.workflows.evaluate import prepare_evaluation, run_evaluation
from napari_deform.workflows.executors import Workers
from napari_deform.workflows.train import train_on_dataset

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_data"


class Cluster(NamedTuple):
    address: str
    worker_processes: list[subprocess.Popen]
    scheduler_process: subprocess.Popen


class VersionOnlyHere:
    """A stand-in for `importlib.metadata.version`, which a worker unpickles as the real function."""

    def __call__(self, package_name):
        return "1"

    def __reduce__(self):
        return pkgutil.resolve_name, ("importlib.metadata:version",)


def find_unused_address():
    """Return a loopback address on whose port nothing is listening."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real Dask scheduler and two worker processes, on loopback."""
    address = find_unused_address()
    dask_command = [sys.executable, "-m", "dask"]
    dashboard_options = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker_options = ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny"]
    # The scheduler must not need the package.
    script = "import sys; sys.modules['napari_deform'] = None; from dask.__main__ import main; main()"
    scheduler_command = [sys.executable, "-c", script, "scheduler", "--host", address, *dashboard_options]
    worker_command = [*dask_command, "worker", address, *worker_options, *dashboard_options]
    processes = [
        subprocess.Popen(command, cwd=tmp_path_factory.mktemp("dask"), stderr=subprocess.DEVNULL)
        for command in (scheduler_command, worker_command, worker_command)
    ]
    try:
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield Cluster(address, processes[1:], processes[0])
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def batch_directory(tmp_path, bladder_cases, bladder_model):
    """A directory with `model.deform`, and cases a to d in `images`."""
    bladder_model.save(tmp_path / "model.deform")
    for name, case in zip("abcd", bladder_cases[5:], strict=False):
        nd.write_scan(tmp_path / "images" / f"{name}.nii", case.image)
    return tmp_path


def read_contour_files(output_directory):
    """Return the text of each contour file, by file name."""
    return {path.name: path.read_text() for path in (output_directory / "contours").iterdir()}


def test_resume_reuses_only_up_to_date_results(run_cli, batch_directory, bladder_cases, heart_model):
    model_path = batch_directory / "model.deform"
    image_directory = batch_directory / "images"
    output_directory = batch_directory / "out"

    def segment_and_read_durations():
        """Return the seconds that each case took, which a reused result carries over."""
        exit_code, _ = run_cli("segment", model_path, image_directory, "-o", output_directory)
        assert exit_code == 0
        rows = csv.DictReader((output_directory / "report.csv").read_text().splitlines())
        return {row["case"]: row["seconds"] for row in rows}

    first_durations = segment_and_read_durations()
    (output_directory / "masks" / "a.nii").unlink()
    nd.write_scan(image_directory / "b.nii", bladder_cases[9].image)
    second_durations = segment_and_read_durations()
    is_reused = [first_durations[name] == second_durations[name] for name in "abcd"]
    assert is_reused == [False, False, True, True]
    nd.Model(heart_model.segmenters[:1]).save(model_path)
    assert not set(segment_and_read_durations().values()) & set(second_durations.values())


def test_crashed_worker_process_fails_only_its_item():
    expressions = ["1 + 1", "__import__('os')._exit(1)", "1 / 0", "2 + 2"]
    results = dict(Workers(2).map_unordered(eval, expressions, is_slow=True))
    assert (results[0], results[3]) == (2, 4)
    assert "died" in str(results[1])
    assert isinstance(results[2], ZeroDivisionError)


def test_short_ordered_job_starts_no_process():
    assert Workers(2).map_ordered(eval, ["__import__('os').getpid()"] * 4) == [os.getpid()] * 4


def test_segment_results_are_independent_of_executor(run_cli, batch_directory, cluster, monkeypatch):
    monkeypatch.setattr("napari_deform.workflows.executors.MIN_POOL_SECONDS", 0)
    monkeypatch.chdir(batch_directory)
    for output_name, options in (
        ("one", ("--workers", 1)),
        ("two", ("--workers", 2)),
        ("dask", ("--scheduler", cluster.address)),
    ):
        exit_code, _ = run_cli("segment", "model.deform", "images", "-o", output_name, *options)
        assert exit_code == 0
    expected = read_contour_files(batch_directory / "one")
    assert read_contour_files(batch_directory / "two") == expected
    assert read_contour_files(batch_directory / "dask") == expected


def test_train_and_evaluate_on_cluster_match_local_results(cluster, tmp_path, monkeypatch):
    # The thread count changes the rounding, so use one thread, as the cluster's workers do.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("napari_deform.evaluation.energy_evaluation.FOLD_COUNT", 4)
    dataset = Dataset(SAMPLE_DIRECTORY / "pelvic-ct", SAMPLE_DIRECTORY / "pelvic-ct")
    settings = nd.Settings(effort=0.002)
    results = []
    for name, workers in (("local", Workers()), ("remote", Workers(scheduler=cluster.address))):
        model, _ = train_on_dataset(dataset, settings, workers=workers, diagnostics=Diagnostics())
        model.save(tmp_path / f"{name}.deform")
        (evaluation,) = prepare_evaluation(dataset, nd.Design(20), settings, None, Diagnostics()).values()
        run_evaluation(evaluation, workers)
        results.append({key: energies.tolist() for key, energies in evaluation.excess_energies.items()})
    assert (tmp_path / "local.deform").read_bytes() == (tmp_path / "remote.deform").read_bytes()
    assert len(results[0]) == 13 * 4
    assert results[0] == results[1]


def test_worker_without_the_package_is_named(cluster, monkeypatch):
    monkeypatch.setattr("napari_deform.workflows.cluster.PACKAGE_NAME", "absent-package")
    monkeypatch.setattr("napari_deform.workflows.cluster.version", VersionOnlyHere())
    with pytest.raises(DeformError, match=r"the worker tcp://\S+ needs absent-package 1"):
        Workers(scheduler=cluster.address).map_ordered(abs, [1])


def test_cluster_without_workers_is_reported(monkeypatch, caplog):
    monkeypatch.setattr("napari_deform.workflows.cluster.WORKER_TIMEOUT_SECONDS", 0.2)
    options = {"host": "127.0.0.1", "protocol": "tcp", "processes": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **options) as empty, pytest.raises(DeformError, match="has no workers"):
        Workers(scheduler=empty.scheduler_address).map_ordered(abs, [1])
    assert "waiting" in caplog.text


def test_all_items_complete_after_cluster_worker_is_killed(cluster):
    results = {}
    for index, result in Workers(scheduler=cluster.address).map_unordered(time.sleep, [0.2] * 8):
        results[index] = result
        cluster.worker_processes[0].kill()
    assert results == dict.fromkeys(range(8))


def test_lost_scheduler_raises_deform_error(cluster):
    """This kills the scheduler, so it must be the last test that uses `cluster`."""
    results = Workers(scheduler=cluster.address).map_unordered(time.sleep, [0.2] * 8)
    next(results)
    cluster.scheduler_process.kill()
    with pytest.raises(DeformError, match="scheduler was lost"):
        list(results)


def test_segment_reports_unreachable_scheduler(run_cli, batch_directory, monkeypatch):
    monkeypatch.setattr("napari_deform.workflows.cluster.CONNECT_TIMEOUT_SECONDS", 0.5)
    inputs = batch_directory / "model.deform", batch_directory / "images"
    options = "-o", batch_directory / "out", "--scheduler", find_unused_address()
    exit_code, output = run_cli("segment", *inputs, *options)
    assert exit_code == 1
    assert "no Dask scheduler answers" in output


def test_importing_cli_does_not_import_heavy_libraries():
    script = "import sys, napari_deform.cli; print({'numpy', 'napari', 'scipy'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert output.strip() == "set()"


def test_verbose_logs_each_case_and_traceback_of_failure(run_cli, batch_directory, caplog):
    (batch_directory / "images" / "b.nii").write_bytes(b"damaged")
    arguments = "segment", batch_directory / "model.deform", batch_directory / "images", "--workers", 1
    run_cli(*arguments, "-o", batch_directory / "verbose", "--verbose")
    assert "a: finished" in caplog.messages
    assert [record.getMessage() for record in caplog.records if record.exc_info] == ["b failed"]

    caplog.clear()
    run_cli(*arguments, "-o", batch_directory / "quiet")
    assert not caplog.records


def test_workers_exit_when_parent_is_killed():
    script = (
        "import os, time\n"
        "from napari_deform.workflows.executors import Workers\n"
        "def print_pid_and_block(item):\n"
        "    print(os.getpid(), flush=True)\n"
        "    time.sleep(600)\n"
        "Workers(2).map_ordered(print_pid_and_block, [0, 1], is_slow=True)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        worker_pids = {int(parent.stdout.readline()) for _ in range(2)}
        parent.kill()
        parent.wait()
        # The workers inherit the pipe, so it reaches its end only when they have exited.
        assert parent.communicate(timeout=60)[0] == b""
    assert len(worker_pids) == 2
