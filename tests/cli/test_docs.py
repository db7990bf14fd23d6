"""The manual's examples run as written, with fewer training steps."""

import doctest
import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from napari_deform.model import training
from napari_deform.snake.energies import ENERGIES

PROJECT_ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = PROJECT_ROOT / "docs"


def read_code_blocks(page_name, language):
    """Return the contents of the fenced `language` blocks of a page of the manual."""
    text = (DOCS_DIRECTORY / page_name).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


@pytest.fixture(autouse=True)
def example_environment(tmp_path, monkeypatch):
    """A working directory with a copy of the sample data, and training limited to 25 steps."""
    shutil.copytree(PROJECT_ROOT / "sample_data", tmp_path / "sample_data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "UNET_STEPS", 25)
    monkeypatch.setattr(training, "FOLD_STEPS", 25)
    monkeypatch.setattr(training, "BOUNDARY_STEPS", dict.fromkeys(training.BOUNDARY_STEPS, 25))


def test_command_line_examples_succeed(run_cli):
    for line in read_code_blocks("command-line.md", "sh")[0].splitlines():
        worker_options = ["--workers", 1] if " evaluate " in line else []
        exit_code, output = run_cli(*shlex.split(line)[1:], *worker_options)
        assert exit_code == 0, output
    assert Path("out/ellipsoid.stl").exists()


def test_api_examples_run(monkeypatch):
    # The examples register this energy; monkeypatch removes it after the test.
    monkeypatch.setitem(ENERGIES, "level", None)
    namespace = {"__name__": __name__}
    exec("\n".join(read_code_blocks("api.md", "python")), namespace)
    assert namespace["result"].fit.confidence > 0.7
    assert namespace["evaluation"].summary()[-1]["energy"] == "level"


def test_reference_matches_docstrings_and_doctests_pass():
    generator = runpy.run_path(str(DOCS_DIRECTORY / "reference.py"))
    committed_page = (DOCS_DIRECTORY / "reference.md").read_text("utf-8")
    assert generator["render_page"]() == committed_page, "run docs/reference.py"
    namespace = {}
    exec(read_code_blocks("reference.md", "python")[0], namespace)
    for name, api_object in generator["get_documented_objects"]().items():
        docstring = inspect.getdoc(api_object)
        examples = doctest.DocTestParser().get_doctest(docstring, dict(namespace), name, None, 0)
        failed_count, attempted_count = doctest.DocTestRunner().run(examples)
        assert attempted_count, name
        assert not failed_count, name
        if inspect.isroutine(api_object):
            for parameter in inspect.signature(api_object).parameters.keys() - {"self"}:
                assert re.search(rf"^(\*\*{parameter}$|{parameter} :)", docstring, re.M), (name, parameter)


def test_relative_link_targets_exist():
    for page_path in [*PROJECT_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page_path.read_text("utf-8")):
            assert (page_path.parent / target).exists(), f"{page_path.name}: {target}"
