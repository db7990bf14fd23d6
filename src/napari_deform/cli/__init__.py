"""The command line. Each command imports what it needs as it runs, so that `--help` is quick."""

import atexit
import gc
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from napari_deform.cli.console import (
    FailureLog,
    configure_logging,
    exit_with_report,
    print_message,
    print_warning,
    show_progress,
)
from napari_deform.core.errors import DeformError
from napari_deform.core.read_options import ReadOptions

GC_THRESHOLD = 50_000  # allocations between collections

app = typer.Typer(
    help="Train snakes and m-reps on a few outlines, and segment the rest.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Images = Annotated[Path, typer.Argument(help="A scan, a folder of them, or a CSV with the column image.")]
Labels = Annotated[Path, typer.Argument(help="Labels with their images' names. It may be IMAGES again.")]
Out = Annotated[Path, typer.Option("--out", "-o", help="The folder for the results.")]
LabelOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--label",
        help="Use only this label value or name. 1+2 merges values, heart=1+2 names them. Repeatable.",
    ),
]
KindOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--kind",
        help="snake or mrep; liver=snake chooses for one structure. By default, as the labels suggest.",
    ),
]
Values = Annotated[
    str | None,
    typer.Option(help="Whether label values are structures or instances. By default, as the labels suggest."),
]
Background = Annotated[
    int | None,
    typer.Option(min=0, help="The label value of the background. Pixels that are 0 are then unlabelled."),
]
Format = Annotated[
    str | None, typer.Option(help="Also write named structures: rtstruct, seg, slicer, geojson or imagej.")
]
Axes = Annotated[
    str | None,
    typer.Option(
        help="The axes of TIFF files, such as TYX or ZCYX. ZYX or TYX also stacks folders of slices."
    ),
]
WorkerCount = Annotated[int, typer.Option(min=0, help="Local processes to use; 0 for one on each core.")]
Scheduler = Annotated[
    str | None, typer.Option(help="Run on the Dask cluster whose scheduler has this address.")
]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
Effort = Annotated[float, typer.Option(min=0.01, help="Multiplies the length of the networks' training.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or mps, to train on. By default a GPU if there is one.")
]
Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose", "-v", callback=configure_logging, help="Log each step, in place of a progress bar."
    ),
]


def main() -> None:
    # The libraries make a million objects. Scanning them during the imports and at exit would take 2 s.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    try:
        app()
    except DeformError as error:
        print_warning(f"Error: {error}")
        sys.exit(1)


@app.command()
def demo(
    out: Out = Path("deform-demo"),
    window: Annotated[bool, typer.Option(help="Open napari, where there is a display.")] = True,
    verbose: Verbose = False,
) -> None:
    """Open napari on a sample that is ready to train. With no display, train and segment it here."""
    from napari_deform.cli import demonstration

    if window and demonstration.has_display():
        demonstration.run_in_napari()
    else:
        demonstration.run_in_terminal(out)


@app.command()
def annotate(
    images: Images,
    prompts: Annotated[
        Path, typer.Argument(help="Outlines, boxes, points or masks, with their images' names.")
    ],
    out: Out,
    background: Background = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            "--kind", help="snake or mrep; liver=mrep chooses for one structure. By default snakes."
        ),
    ] = None,
    format: Format = None,
    axes: Axes = None,
    workers: WorkerCount = 0,
    scheduler: Scheduler = None,
    verbose: Verbose = False,
) -> None:
    """Make whole structures from a few marks on each scan. It needs no model."""
    from napari_deform.model.settings import Settings
    from napari_deform.workflows.annotate import annotate_directory
    from napari_deform.workflows.executors import Workers

    with show_progress("Annotating") as progress:
        rows = annotate_directory(
            images,
            prompts,
            out,
            settings=Settings(kind=_parse_kinds(kind)),
            background=background,
            format=format,
            read_options=ReadOptions.from_axes(axes),
            workers=Workers(workers, scheduler),
            diagnostics=FailureLog().diagnostics,
            progress=progress,
        )
    exit_with_report(rows, out)


@app.command()
def train(
    images: Images,
    labels: Labels,
    out: Annotated[Path, typer.Option("--out", "-o", help="The model file to write, ending in .deform.")],
    base_path: Annotated[Path | None, typer.Option("--from", help="A model to fine-tune.")] = None,
    unlabelled: Annotated[Path | None, typer.Option(help="More scans to learn from, with no labels.")] = None,
    kind: KindOptions = None,
    values: Values = None,
    label: LabelOptions = None,
    background: Background = None,
    axes: Axes = None,
    skip: Annotated[list[str] | None, typer.Option(help="Leave out this case. Repeatable.")] = None,
    energy: Annotated[
        str,
        typer.Option(help="learned, edge, gaussian, covariance, sectored or (3D) quantile."),
    ] = "learned",
    scale: Annotated[float, typer.Option(help="The final blur of a classic energy, in pixels.")] = 2,
    effort: Effort = 1,
    seed: Seed = 0,
    device: Device = None,
    workers: WorkerCount = 0,
    scheduler: Scheduler = None,
    verbose: Verbose = False,
) -> None:
    """Train a model on labelled scans."""
    from napari_deform.api import load
    from napari_deform.io.files import check_writable
    from napari_deform.model.settings import Settings
    from napari_deform.workflows.datasets import Dataset
    from napari_deform.workflows.executors import Workers
    from napari_deform.workflows.train import train_on_dataset

    if out.suffix.lower() != ".deform":
        raise DeformError(f"{out}: a model's file name must end in .deform")
    check_writable(out)
    settings = Settings(
        kind=_parse_kinds(kind),
        values=values,
        energy=energy,
        scale=scale,
        effort=effort,
        seed=seed,
        device=device,
    )
    log = FailureLog()
    with show_progress("Training") as progress:
        model, case_count = train_on_dataset(
            Dataset(
                images, labels, _parse_label_map(label), skip or [], ReadOptions.from_axes(axes), background
            ),
            settings,
            base=load(base_path) if base_path else None,
            unlabelled=unlabelled or (),
            workers=Workers(workers, scheduler),
            diagnostics=log.diagnostics,
            progress=progress,
        )
    model.save(out)
    for segmenter in model.segmenters:
        for shape in segmenter.training_shapes:
            if shape.dice is not None:
                print_message(f"{shape.name} ({segmenter.structure.name}): {shape.format_summary()}")
    for note in (*model.notes, *model.describe_quality()):
        print_message(note)
    print_message(
        f"Trained {', '.join(structure.name for structure in model.structures)} on {case_count} cases: {out}"
    )
    log.exit()


@app.command()
def segment(
    model: Annotated[Path, typer.Argument(help="A .deform file.")],
    images: Images,
    out: Out,
    starts: Annotated[
        Path | None, typer.Option(help="Outlines, clicks, masks or m-reps, with their images' names.")
    ] = None,
    corrections: Annotated[
        Path | None, typer.Option(help="Outlines, boxes, painted slices or points, with their images' names.")
    ] = None,
    format: Format = None,
    axes: Axes = None,
    workers: WorkerCount = 0,
    scheduler: Scheduler = None,
    verbose: Verbose = False,
) -> None:
    """Segment scans with a trained model."""
    from napari_deform.workflows.executors import Workers
    from napari_deform.workflows.segment import segment_directory

    with show_progress("Segmenting") as progress:
        rows = segment_directory(
            model,
            images,
            out,
            starts=starts,
            corrections=corrections,
            format=format,
            read_options=ReadOptions.from_axes(axes),
            workers=Workers(workers, scheduler),
            diagnostics=FailureLog().diagnostics,
            progress=progress,
        )
    exit_with_report(rows, out)


@app.command()
def fit(
    labels: Annotated[Path, typer.Argument(help="A 3D mask, or a folder of them.")],
    out: Out,
    label: LabelOptions = None,
    landmarks: Annotated[
        Path | None, typer.Option(help="Points CSV or Slicer markups, with their masks' names.")
    ] = None,
    legality: Annotated[bool, typer.Option(help="Turn off only to see what goes wrong without it.")] = True,
    axes: Axes = None,
    workers: WorkerCount = 0,
    scheduler: Scheduler = None,
    verbose: Verbose = False,
) -> None:
    """Fit m-reps to masks."""
    from napari_deform.workflows.executors import Workers
    from napari_deform.workflows.fit import fit_directory

    with show_progress("Fitting") as progress:
        rows = fit_directory(
            labels,
            out,
            structures=_parse_label_map(label),
            landmarks=landmarks,
            legal=legality,
            read_options=ReadOptions.from_axes(axes),
            workers=Workers(workers, scheduler),
            diagnostics=FailureLog().diagnostics,
            progress=progress,
        )
    exit_with_report(rows, out)


@app.command()
def shapes(
    labels: Annotated[
        Path, typer.Argument(help="A folder of masks, meshes or outlines, or an output folder.")
    ],
    out: Out,
    groups: Annotated[
        Path | None, typer.Option(help="A CSV of case and group. It may have patient, and other variables.")
    ] = None,
    variable: Annotated[str | None, typer.Option(help="The column to test, if it is not group.")] = None,
    covariate: Annotated[list[str] | None, typer.Option(help="A column to allow for. Repeatable.")] = None,
    size: Annotated[bool, typer.Option(help="Whether size counts as shape.")] = True,
    sides: Annotated[
        str, typer.Option(help="labelled; pooled, to join a left and a right label; or apart, to split one.")
    ] = "labelled",
    label: LabelOptions = None,
    axes: Axes = None,
    seed: Seed = 0,
    workers: WorkerCount = 0,
    scheduler: Scheduler = None,
    verbose: Verbose = False,
) -> None:
    """Study the shapes of labels: their modes, their outliers, and how groups differ."""
    from napari_deform.shape_analysis.shape_files import (
        PAGE_NAME,
        check_shape_study_writable,
        write_shape_study,
    )
    from napari_deform.workflows import shape_study
    from napari_deform.workflows.executors import Workers

    options = shape_study.ShapeStudyOptions(
        groups,
        variable,
        covariate or [],
        size,
        sides,
        _parse_label_map(label),
        seed,
        ReadOptions.from_axes(axes),
    )
    check_shape_study_writable(out)
    log = FailureLog()
    with show_progress("Reading") as progress:
        annotations = shape_study.load_shape_labels(labels, options, log.diagnostics, progress)
    with show_progress("Fitting") as progress:
        structures = shape_study.fit_shapes(annotations, options, Workers(workers, scheduler), progress)
    for name, directory in _get_structure_directories(out, structures).items():
        with show_progress("Analysing") as progress:
            study = shape_study.analyze_shapes(name, structures[name], options)
            write_shape_study(study, directory, progress)
        for note in study.get_notes():
            print_warning(note)
        overall = f", overall p = {study.comparison.p_value:.4f}" if study.comparison else ""
        print_message(f"{name}: {len(structures[name])} shapes{overall}: {directory / PAGE_NAME}")
    log.exit()


@app.command()
def score(
    results: Annotated[Path, typer.Argument(help="An output folder of segment or fit, or any masks.")],
    labels: Annotated[Path, typer.Argument(help="Reference labels with the results' names.")],
    out: Out,
    label: LabelOptions = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="For surface Dice, in mm or else pixels. By default 2.")
    ] = None,
    values: Values = None,
    axes: Axes = None,
    workers: WorkerCount = 0,
    scheduler: Scheduler = None,
    verbose: Verbose = False,
) -> None:
    """Compare results with reference labels."""
    from napari_deform.evaluation.score_files import summarize_scores, write_scores
    from napari_deform.workflows.executors import Workers
    from napari_deform.workflows.score import ScoringOptions, score_directory

    with show_progress("Scoring") as progress:
        options = ScoringOptions(_parse_label_map(label), tolerance, values, ReadOptions.from_axes(axes))
        scores = score_directory(results, labels, options, Workers(workers, scheduler), progress)
    for case_name, note in dict.fromkeys((row["case"], row["note"]) for row in scores.rows if "note" in row):
        print_warning(f"{case_name}: {note}")
    for path in scores.unlabelled:
        print_warning(f"Not scored, as it has no labels: {path}")
    log = FailureLog()
    log.print_failures(scores.failures)
    if scores.rows:
        write_scores(scores.rows, out)
        for row in summarize_scores(scores.rows):
            print_message(
                f"{row['structure']}: Dice {row['dice']:.3f} in {row['cases']} cases, {row['missed']} missed"
            )
        print_message(f"Wrote {out / 'scores.html'}")
    log.exit()


@app.command()
def evaluate(
    images: Images,
    labels: Labels,
    out: Out,
    kind: KindOptions = None,
    values: Values = None,
    label: LabelOptions = None,
    background: Background = None,
    axes: Axes = None,
    groups: Annotated[
        Path | None, typer.Option(help="A CSV of case and group. A group is left out together.")
    ] = None,
    count: Annotated[int, typer.Option(help="Perturbations of each case.")] = 1000,
    rotation: Annotated[
        float, typer.Option(help="Also rotate, with this standard deviation in degrees.")
    ] = 0,
    bump: Annotated[float, typer.Option(help="Also add a bump, with this standard deviation in radii.")] = 0,
    tolerance: Annotated[
        float, typer.Option(help="Shapes within this many radii are never false positives.")
    ] = 0,
    effort: Effort = 1,
    seed: Seed = 0,
    device: Device = None,
    workers: WorkerCount = 0,
    scheduler: Scheduler = None,
    verbose: Verbose = False,
) -> None:
    """Judge every energy by perturbing the true shapes, leaving each case out of training."""
    from napari_deform.evaluation.energy_evaluation import Design
    from napari_deform.evaluation.energy_files import check_evaluation_writable, write_evaluation
    from napari_deform.io.files import check_not_input
    from napari_deform.model.settings import Settings
    from napari_deform.workflows.datasets import Dataset
    from napari_deform.workflows.evaluate import prepare_evaluation, run_evaluation
    from napari_deform.workflows.executors import Workers

    design = Design(count, rotation, bump, tolerance)
    settings = Settings(kind=_parse_kinds(kind), values=values, effort=effort, seed=seed, device=device)
    check_not_input(
        filter(None, (images, labels, groups)), (out / name for name in ("summary.csv", "cases.csv"))
    )
    log = FailureLog()
    with show_progress("Preparing") as progress:
        dataset = Dataset(
            images, labels, _parse_label_map(label), (), ReadOptions.from_axes(axes), background
        )
        evaluations = prepare_evaluation(dataset, design, settings, groups, log.diagnostics, progress)
    for name, directory in _get_structure_directories(out, evaluations).items():
        check_evaluation_writable(directory)
        with show_progress("Evaluating") as progress:
            evaluation = run_evaluation(evaluations[name], Workers(workers, scheduler), progress)
        write_evaluation(evaluation, name, directory)
        for config, row in zip(evaluation.energy_configs, evaluation.summary(), strict=True):
            trend = f"correlation {row['correlation']:5.2f}" if "correlation" in row else ""
            print_message(
                f"{config!s:14}{row['false_positive_pct']:6.1f}% false positives  {trend}  {row['note']}"
            )
        print_message(f"The best energy for {name} is {evaluation.best()}: {directory / 'report.html'}")
    log.exit()


@app.command()
def convert(
    file: Annotated[
        Path, typer.Argument(help="A scan, DICOM folder, mask, outlines, structure set or m-rep.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write. Its suffix names the format.")],
    like: Annotated[
        Path | None, typer.Option(help="The image that FILE labels. The result is on its grid.")
    ] = None,
    label: LabelOptions = None,
    axes: Axes = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    verbose: Verbose = False,
) -> None:
    """Convert scans, masks, contours and structure sets."""
    from napari_deform.workflows.convert import convert_file

    convert_file(
        file, out, like, _parse_label_map(label), options=ReadOptions.from_axes(axes), overwrite=overwrite
    )
    print_message(f"Wrote {out}")


def _get_structure_directories(output_directory: Path, names: Collection[str]) -> dict[str, Path]:
    """Return `output_directory` for a single structure, or else a subdirectory for each."""
    from napari_deform.io.files import make_file_names

    if len(names) == 1:
        return dict.fromkeys(names, output_directory)
    file_names = make_file_names(names)
    return {name: output_directory / file_names[name] for name in names}


def _parse_kinds(options: list[str] | None) -> str | dict[str, str] | None:
    """Return the `--kind` options as one kind for all structures, or as a kind for each name."""
    kinds = {name: kind for name, _, kind in (text.rpartition("=") for text in options or [])}
    if "" in kinds and len(kinds) > 1:
        raise DeformError("--kind: give one kind for all structures, or kinds by name, but not both")
    return kinds.get("", kinds or None)


def _parse_label_map(options: list[str] | None) -> dict[str, list[int]] | None:
    """Return the label values of each name in the `--label` options. A name alone has no values."""
    label_map = {}
    for text in options or []:
        name, _, values_text = text.rpartition("=")
        tokens = values_text.replace(",", "+").split("+")
        is_numeric = all(token.strip().isdecimal() for token in tokens)
        if name and not is_numeric:
            raise DeformError(f"--label {text}: expected a value such as 1, 1+2 or heart=1+2")
        label_map[name or values_text] = [int(token) for token in tokens] if is_numeric else []
    return label_map or None
