"""Build reference.md from the docstrings. Run it after changing one; a test checks that they agree."""

import inspect
from operator import attrgetter
from pathlib import Path

from numpydoc.docscrape import NumpyDocString

import napari_deform as nd

DOCUMENTED_METHODS = "Model.segment", "Model.save", "Scan.from_array"
INTRODUCTION = """# API reference

This page is built from the docstrings by `docs/reference.py`. [The Python API](api.md) is a gentler
start. The examples run from the project's directory, after these lines:

```python
import numpy as np

import napari_deform as nd

model = nd.train("sample_data/pelvic-ct/images", "sample_data/pelvic-ct/labels", structures={"bladder": [1]})
scan = nd.read_scan("sample_data/pelvic-ct/images/synthetic-pelvis-00.nii.gz")
shape = nd.fit_mrep("sample_data/warped-ellipsoids/synthetic-ellipsoid-00.nii.gz").mrep
```
"""


def get_documented_objects():
    """Return the public objects by name: functions first, then each class followed by its methods."""
    names = sorted([*nd.__all__, *DOCUMENTED_METHODS], key=lambda name: (name[0].isupper(), name))
    return {name: attrgetter(name)(nd) for name in names}


def render_signature(name, function):
    """Return a call signature for `name`: the parameters of `function`, without `self` and annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def render_table(heading, entries):
    """Return the numpydoc `entries` of the section `heading` as a Markdown table."""
    lines = [f"| {heading} | Type | Meaning |", "|---|---|---|"]
    for entry in entries:
        name_cell = f"`{entry.name}`" if entry.name else ""
        lines.append(f"| {name_cell} | {entry.type} | {' '.join(entry.desc)} |")
    return "\n".join(lines)


def render_section(name, api_object):
    """Return the Markdown section for `api_object`, under the heading `name`."""
    docstring = NumpyDocString(inspect.getdoc(api_object))
    blocks = [f"## {name}"]
    if inspect.isroutine(api_object):
        blocks.append(render_signature(name, api_object))
    blocks.append("\n".join(docstring["Summary"]))
    blocks.append("\n".join(docstring["Extended Summary"]))
    for heading in ("Parameters", "Attributes", "Returns"):
        if docstring[heading]:
            blocks.append(render_table(heading, docstring[heading]))
    blocks.append("\n".join(["```pycon", *docstring["Examples"], "```"]))
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_page():
    """Return the text of reference.md."""
    sections = [render_section(name, api_object) for name, api_object in get_documented_objects().items()]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render_page(), "utf-8")
