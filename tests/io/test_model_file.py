import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_deform as nd


@pytest.fixture(scope="module")
def model_path(bladder_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "bladder.deform"
    bladder_model.save(path)
    return path


def write_modified_copy(path, member_name, modify):
    """Copy the archive at `path` with `modify` applied to one member's bytes, and return the new path."""
    copy_path = path.with_name("changed.deform")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy_path, "w") as target:
        assert member_name in source.namelist()
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, modify(content) if name == member_name else content)
    return copy_path


def test_loaded_model_gives_identical_fit(model_path, bladder_model, bladder_cases):
    case = bladder_cases[5]
    fits = [model.segment(case.image, case.labels).fit for model in (bladder_model, nd.load(model_path))]
    np.testing.assert_array_equal(fits[0].contour, fits[1].contour)


def test_rejects_newer_format_version(model_path):
    modified_path = write_modified_copy(
        model_path, "model.json", lambda content: content.replace(b'"version": 4', b'"version": 99')
    )
    with pytest.raises(nd.DeformError, match="version 99; update"):
        nd.load(modified_path)


def test_rejects_pickled_arrays(model_path):
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}]), allow_pickle=True)
    modified_path = write_modified_copy(model_path, "boundaries/0/window.npy", lambda _: buffer.getvalue())
    with pytest.raises(nd.DeformError, match="damaged"):
        nd.load(modified_path)


@given(
    st.sampled_from(
        ["model.json", "boundaries/0/window.npy", "0/prior/modes.npy", "scenes/0/head.weight.npy"]
    ),
    st.integers(0, 140),
    st.binary(max_size=4),
)
def test_corrupted_model_loads_or_raises_deform_error(model_path, member_name, offset, replacement):
    modified_path = write_modified_copy(
        model_path, member_name, lambda content: content[:offset] + replacement + content[offset + 2 :]
    )
    try:
        model = nd.load(modified_path)
    except nd.DeformError as error:
        assert "changed.deform" in str(error)
    else:
        assert model.segmenters[0].prior.mean.shape == (64, 2)
