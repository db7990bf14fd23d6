import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from napari_deform.snake.energies import ENERGIES, Edge

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_data"


def test_evaluate_writes_outputs_with_constant_custom_energy(run_cli, tmp_path, monkeypatch):
    # Subclassing registers the energy; monkeypatch removes it after the test.
    monkeypatch.setitem(ENERGIES, "flat", None)

    class ConstantEnergy(Edge):
        name = "flat"

        def local(self, image, contours):
            return np.zeros(contours.shape[:-1])

    dataset_directory = shutil.copytree(SAMPLE_DIRECTORY / "pelvic-ct", tmp_path / "in")
    inputs = dataset_directory / "images", dataset_directory / "labels"
    options = "--workers", 1, "--count", 50, "--effort", 0.01, "--label", "<b>bladder</b>=1"
    exit_code, output = run_cli("evaluate", *inputs, "-o", tmp_path, *options)
    summary_text = (tmp_path / "summary.csv").read_text()
    assert exit_code == 0
    assert "constant on 4 of 4 cases" in output
    assert "nan" not in summary_text
    samples = np.load(tmp_path / "samples.npz")
    rows = list(csv.DictReader(summary_text.splitlines()))
    assert samples["distance"].shape == samples["learned"].shape == (4, 50)
    assert float(rows[1]["false_positive_pct"]) == pytest.approx(100 * np.mean(samples["edge_2"] <= 0))
    html = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;bladder" in html
    assert html.count('src="data:image/png') == html.count("src=") == 7
