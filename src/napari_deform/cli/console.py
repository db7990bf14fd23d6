"""Progress bars, messages and logging."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from napari_deform.core.progress import Progress
from napari_deform.core.threads import limit_blas_threads
from napari_deform.workflows.diagnostics import Diagnostics

package_logger = logging.getLogger("napari_deform")


def configure_logging(verbose: bool) -> bool:
    """Log the package's steps to standard error if `verbose`, and return that for typer."""
    if verbose:
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", datefmt="%H:%M:%S")
    package_logger.setLevel(logging.INFO if verbose else logging.NOTSET)
    return verbose


def print_message(text: str) -> None:
    typer.echo(text)


def print_warning(text: str) -> None:
    typer.echo(text, err=True)


class FailureLog:
    """Prints the cases that fail, so that a command can continue and then exit with status 1."""

    def __init__(self) -> None:
        self.failure_count = 0
        self.diagnostics = Diagnostics(self.print_failures, print_warning)

    def print_failures(self, messages: Sequence[str]) -> None:
        """Print `messages`, one for each failed case, and count them."""
        self.failure_count += len(messages)
        for message in messages:
            print_warning(f"Failed: {message}")

    def exit(self) -> None:
        raise typer.Exit(self.failure_count > 0)


@contextmanager
def show_progress(title: str) -> Iterator[Progress]:
    """Yield a `Progress` that drives a bar named `title`, on a terminal and unless steps are logged."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    is_visible = console.is_terminal and not package_logger.isEnabledFor(logging.INFO)
    bar = rich.progress.Progress(console=console, transient=True, disable=not is_visible)
    package_logger.info(title)
    with bar, limit_blas_threads():
        task = bar.add_task(title, total=1)
        yield Progress(lambda fraction, preview: bar.update(task, completed=fraction))


def exit_with_report(rows: Sequence[Mapping[str, object]], output_directory: Path) -> None:
    """Print the `rows` that are not ok and a summary of `output_directory`; exit with 1 on a failure."""
    for row in rows:
        if row["status"] != "ok":
            structure = f" ({row['structure']})" if row["structure"] else ""
            print_warning(f"{row['case']}{structure} {row['status']}: {row['message']}")
    counts = Counter(row["status"] for row in rows)
    report_path = output_directory / "report.csv"
    print_message(f"{counts['ok']} ok, {counts['flagged']} flagged, {counts['failed']} failed: {report_path}")
    raise typer.Exit(counts["failed"] > 0)
