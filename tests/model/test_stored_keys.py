"""Renaming an attribute must not change a key in a model file, or silently load a default value."""

import json
import zipfile
from pathlib import Path

import pytest

import napari_deform as nd

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def drop_new_keys(content):
    """Return `content` without the keys that format version 4 added."""
    return {
        key: value
        for key, value in content.items()
        if key not in ("brightness", "has_seen_ends", "flow_classes")
    }


@pytest.mark.parametrize("file_name", ["snakes.deform", "mreps.deform"])
def test_resaved_model_has_same_keys_and_values(file_name, tmp_path):
    stored_path = STORED_DIRECTORY / "3" / file_name
    nd.load(stored_path).save(tmp_path / file_name)
    with zipfile.ZipFile(stored_path) as expected, zipfile.ZipFile(tmp_path / file_name) as actual:
        assert sorted(actual.namelist()) == sorted(expected.namelist())
        expected_content = json.loads(expected.read("model.json"))
        actual_content = json.loads(actual.read("model.json"), object_hook=drop_new_keys)
        assert actual_content == expected_content | {"version": 4}


def test_resaved_model_of_current_version_is_unchanged(tmp_path):
    stored_path = STORED_DIRECTORY / "5-flows" / "cells.deform"
    nd.load(stored_path).save(tmp_path / "cells.deform")
    with zipfile.ZipFile(stored_path) as expected, zipfile.ZipFile(tmp_path / "cells.deform") as actual:
        assert json.loads(actual.read("model.json")) == json.loads(expected.read("model.json"))
