"""Write the synthetic samples in this directory: `python sample_data/make.py`."""

from pathlib import Path

from napari_deform import Drawing, write_scan
from napari_deform.io.formats.shapes_csv import write_drawings
from napari_deform.synthetic import pictures, volumes

SAMPLE_DIRECTORY = Path(__file__).parent

for seed in range(4):
    pelvis = pictures.make_pelvic_ct(seed)
    heart = pictures.make_echocardiogram(seed)
    for dataset_name, phantom, suffix in (
        ("pelvic-ct", pelvis, ".nii.gz"),
        ("echocardiogram", heart, ".png"),
    ):
        file_name = phantom.image.name + suffix
        write_scan(SAMPLE_DIRECTORY / dataset_name / "images" / file_name, phantom.image)
        write_scan(SAMPLE_DIRECTORY / dataset_name / "labels" / file_name, phantom.labels)
    start = pelvis.image.to_index(pictures.make_rough_outline(pelvis.outlines["bladder"], seed))
    write_drawings(SAMPLE_DIRECTORY / "pelvic-ct" / "starts" / f"{pelvis.image.name}.csv", [Drawing(start)])

for seed in range(2):
    mask = volumes.WarpedEllipsoid.from_seed(seed).make_mask()
    write_scan(SAMPLE_DIRECTORY / "warped-ellipsoids" / f"synthetic-ellipsoid-{seed:02}.nii.gz", mask)
