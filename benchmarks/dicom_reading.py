"""Time and memory to read a DICOM series of 300 slices, against SimpleITK."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from common import print_row, run_timed

import napari_deform as nd


def write_series(directory):
    """Write 300 slices of 512 × 512 noise in `directory`, with the header of a real scanner."""
    rng = np.random.default_rng(0)
    dataset = pydicom.examples.ct
    for index in range(300):
        dataset.ImagePositionPatient = [0, 0, index]
        dataset.InstanceNumber = index
        dataset.set_pixel_data(rng.integers(4096, size=(512, 512), dtype=np.int16), "MONOCHROME2", 16)
        dataset.save_as(directory / f"{index}.dcm")


def read_with_simpleitk(directory):
    """Return the pixels of the series in `directory`."""
    file_names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file_names))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        series_directory = Path(temp_directory)
        write_series(series_directory)
        for name, read in (("SimpleITK", read_with_simpleitk), ("napari-deform", nd.read_scan)):
            min_seconds = min(run_timed(read, series_directory)[1] for _ in range(5))
            print_row(name, f"{min_seconds:.2f} s")
        tracemalloc.start()
        data = nd.read_scan(series_directory).data
        peak_bytes = tracemalloc.get_traced_memory()[1]
        print_row("Peak memory", f"{peak_bytes / data.nbytes:.2f} times the array's")
