"""The names of label values: in nnU-Net's or the Decathlon's `dataset.json`, or labelme's text file."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from napari_deform.io.files import check_byte_count, wrap_read_errors

LABEL_VALUE_PATTERN = re.compile(r"(\d+)(\.0*)?")


class LabelDeclaration(NamedTuple):
    name: str
    values: list[int]  # several values are a region, which is nnU-Net's term for a union of structures


def read_label_declarations(label_path: Path) -> list[LabelDeclaration]:
    """Return the names that are declared for the values of the label image at `label_path`."""
    labelme_path = label_path.with_name("label_names.txt")
    if labelme_path.is_file():
        return _read_labelme_names(labelme_path)
    json_path = label_path.absolute().parent.parent / "dataset.json"
    return _read_dataset_json(json_path) if json_path.is_file() else []


def _read_labelme_names(path: Path) -> list[LabelDeclaration]:
    """Return the value of each name in `path`, which is its line index. The first line is the background."""
    with wrap_read_errors(path):
        check_byte_count(path.stat().st_size)
        lines = path.read_text("utf-8-sig").splitlines()
    return [
        LabelDeclaration(line.strip(), [value]) for value, line in enumerate(lines) if value and line.strip()
    ]


def _read_dataset_json(path: Path) -> list[LabelDeclaration]:
    with wrap_read_errors(path):
        check_byte_count(path.stat().st_size)
        description = json.loads(path.read_bytes())
    labels = description.get("labels") if isinstance(description, dict) else None
    if not isinstance(labels, dict):
        return []
    declarations = []
    for key, entry in labels.items():
        # The Decathlon maps values to names, and nnU-Net maps names to values.
        name, value_entry = (entry, key) if LABEL_VALUE_PATTERN.fullmatch(key) else (key, entry)
        items = value_entry if isinstance(value_entry, list) else [value_entry]
        matches = [LABEL_VALUE_PATTERN.fullmatch(str(item)) for item in items]
        if values := [int(match[1]) for match in matches if match and int(match[1])]:
            declarations.append(LabelDeclaration(str(name), values))
    return declarations
