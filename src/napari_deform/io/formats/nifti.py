"""NIfTI-1 and -2, Analyze and MGH files."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array, Scan
from napari_deform.io.files import check_voxel_count, get_case_name, get_suffix
from napari_deform.io.formats.orientation import FileGrid

MM_PER_UNIT = {"meter": 1000, "micron": 0.001}


def read(path: Path) -> Scan:
    """Return the scan in the NIfTI, Analyze or MGH file at `path`."""
    image: Any = nib.load(path, mmap=False)
    check_voxel_count(image.shape)
    affine = _get_affine_in_mm(image)
    data = np.asanyarray(image.dataobj)
    shape = tuple(map(int, image.shape))
    name = get_case_name(path)
    if data.dtype.names:
        colours = np.stack([data[field] for field in data.dtype.names], -1)
        return FileGrid(shape, affine).to_multichannel_scan(colours, name, image.header, is_colour=True)
    # NIfTI stores channels on the fifth axis.
    if len(shape) == 5 and shape[4] > 1:
        grid = FileGrid(shape[:4] if shape[3] > 1 else shape[:3], affine)
        return grid.to_multichannel_scan(data, name, image.header, is_colour=False)
    return FileGrid(shape, affine).to_scan(data, name, image.header)


def _get_affine_in_mm(image: Any) -> Array:
    scale = MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1) if isinstance(image, nib.Nifti1Pair) else 1
    affine = np.diag([scale, scale, scale, 1]) @ image.affine
    # Some converters write an affine of unit directions, and store the voxel size only in `pixdim`.
    zooms = np.array((*image.header.get_zooms(), 1)[:3], float)
    if np.allclose(nib.affines.voxel_sizes(image.affine), 1) and (zooms > 0).all():
        return affine @ np.diag([*zooms, 1])
    return affine


def write(path: Path, scan: Scan) -> None:
    """Write `scan` to `path`, with its original header if the format is the same."""
    grid = FileGrid.from_scan(scan)
    header = scan.source and scan.source.header
    data = grid.to_file_order(scan.data)
    if scan.channels is not None:
        data = grid.to_multichannel_file_order(scan).reshape(*(*grid.shape, 1, 1)[:4], -1)
    image: Any
    if get_suffix(path) in (".mgz", ".mgh"):
        if scan.channels is not None:
            raise DeformError("MGH cannot hold channels or colours; use .nii.gz, .nrrd or .tif")
        if data.dtype.name not in ("uint8", "int16", "int32"):
            data = data.astype("f4" if data.dtype.kind == "f" else "i4")
        image = nib.MGHImage(data, grid.affine)
    elif isinstance(header, nib.Nifti1Header):
        image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
        # Without an affine, nibabel leaves both the qform and the sform unchanged.
        image = image_class(data, None, header, dtype=data.dtype)
        image.header["cal_min"] = 0
        image.header["cal_max"] = 0
    else:
        image = nib.Nifti1Image(data, grid.affine, dtype=data.dtype)
        image.header.set_xyzt_units("mm")
        # ITK needs the qform where gantry tilt shears the sform.
        image.set_qform(grid.affine, "aligned")
    nib.save(image, path)
