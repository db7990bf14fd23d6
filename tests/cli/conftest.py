import sys

import pytest

from napari_deform import cli


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command line, and returns its exit code and its stdout followed by stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["napari-deform", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return int(exit_info.value.code), "".join(capsys.readouterr())

    return run
