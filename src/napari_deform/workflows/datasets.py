"""Labelled and unlabelled cases, from directories, tables or lists."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from napari_deform.completion.scribbles import resolve_scribbles
from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.core.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from napari_deform.data.background import (
    add_background,
    check_background_is_zero,
    is_background,
    name_background,
)
from napari_deform.data.labels import LabelMap, split_training_labels
from napari_deform.data.names import unify_letter_case
from napari_deform.geometry.scan import Scan
from napari_deform.io.datasets.cases import Case
from napari_deform.io.datasets.discovery import find_cases
from napari_deform.io.datasets.labelled import LoadedDataset, read_dataset
from napari_deform.io.datasets.unlabelled import read_unlabelled
from napari_deform.model.inputs import File, Image, Label, load_labels, load_scan
from napari_deform.workflows.diagnostics import Diagnostics


@dataclass(frozen=True)
class Dataset:
    """Images and their labels, both as paths or both as lists.

    Attributes
    ----------
    structures : dict, optional
        Picks, merges and names label values.
    skipped_cases : sequence of str
        Names of cases to leave out.
    background : int, optional
        The label value of the background. If it is not 0, pixels that are 0 are unlabelled.
    """

    images: File | Iterable[Image]
    labels: File | Iterable[Label]
    structures: LabelMap | None = None
    skipped_cases: Sequence[str] = ()
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    background: int | None = None

    def load(
        self, diagnostics: Diagnostics, progress: Progress = NO_PROGRESS, *, used_paths: Collection[Path] = ()
    ) -> LoadedDataset:
        """Read the examples, with whole shapes in place of any scribbles.

        `diagnostics` hears of failures, and of unpaired files that are not in `used_paths`.
        """
        examples = self._read(diagnostics, progress.subrange(0, 0.3), used_paths)
        if self.background and not any(map(is_background, examples.annotations)):
            raise DeformError(f"no label has the background value {self.background}")
        are_exact = self.background == 0
        examples.annotations = resolve_scribbles(examples.annotations, are_exact, progress.subrange(0.3, 1))
        return examples

    def _read(
        self, diagnostics: Diagnostics, progress: Progress, used_paths: Collection[Path]
    ) -> LoadedDataset:
        images = self.images
        labels = self.labels
        if isinstance(images, str | PathLike) and isinstance(labels, str | PathLike):
            examples = read_dataset(
                Path(images),
                Path(labels),
                self.structures,
                self.skipped_cases,
                progress,
                self.read_options,
                self.background,
            )
            for path in examples.unpaired_paths:
                if path.resolve() not in used_paths:
                    diagnostics.on_unused(f"Not used, as it has no partner: {path}")
            if examples.renamed:
                changes = ", ".join(f"{old} to {new}" for old, new in examples.renamed.items())
                diagnostics.on_unused(f"Renamed, as a rare word may identify a patient: {changes}")
            diagnostics.on_failures(examples.failures)
            return examples
        if isinstance(images, str | PathLike | Scan) or isinstance(labels, str | PathLike | Scan):
            raise DeformError("give images and labels both as paths, or both as lists")
        return self._load_lists(list(images), list(labels))

    def _load_lists(self, images: Sequence[Image], labels: Sequence[Label]) -> LoadedDataset:
        if len(images) != len(labels):
            raise DeformError(f"there are {len(images)} images but {len(labels)} labels")
        examples = LoadedDataset()
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            with prefix_errors(getattr(image, "name", "") or f"image {index}"):
                scan = replace(load_scan(image))  # a separate case, even if one scan is passed twice
                label_map = add_background(self.structures, self.background)
                annotations = split_training_labels(scan, load_labels(label, scan), label_map)
                examples.annotations += name_background(annotations, self.background)
            if isinstance(image, str | PathLike):
                examples.image_paths.add(Path(image).resolve())
        if not self.structures:
            check_background_is_zero(examples.annotations)
            examples.annotations = unify_letter_case(examples.annotations)
        return examples


def find_unlabelled(source: File | Iterable[Image], options: ReadOptions) -> list[Case | Image]:
    """Return the cases in `source` if it is a directory or table, or else its items."""
    return (
        [*find_cases(Path(source), options=options)[0]]
        if isinstance(source, str | PathLike)
        else list(source)
    )


def load_unlabelled(
    items: Sequence[Case | Image],
    labelled_paths: Collection[Path],
    diagnostics: Diagnostics,
    progress: Progress = NO_PROGRESS,
) -> list[Scan]:
    """Return the scans of `items`, without the cases whose resolved image is in `labelled_paths`.

    `diagnostics` hears of those that cannot be read.
    """
    cases = [item for item in items if isinstance(item, Case) and item.resolve_image() not in labelled_paths]
    scans = read_unlabelled(cases, lambda failure: diagnostics.on_unused(f"Not used: {failure}"), progress)
    return scans + [load_scan(item) for item in items if not isinstance(item, Case)]
