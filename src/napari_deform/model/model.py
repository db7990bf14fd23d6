"""The `Model` class: trained segmenters for one or more structures."""

from dataclasses import dataclass, replace
from pathlib import Path

from napari_deform.core.errors import DeformError, prefix_errors
from napari_deform.core.threads import limit_blas_threads
from napari_deform.data.starts import Start
from napari_deform.data.structures import DEFAULT_NAME, Structure, assign_label_values
from napari_deform.deformation.segmenter import Segmenter
from napari_deform.model.inference import segment_scan
from napari_deform.model.inputs import (
    File,
    Image,
    Label,
    Prompts,
    as_corrections,
    load_prompts,
    load_scan,
    load_start,
    open_scan,
)
from napari_deform.model.result import Segmentation
from napari_deform.model.serialization.model_file import write_model
from napari_deform.mrep.shape import MRep
from napari_deform.networks.unet.cross_validation import MIN_CASES
from napari_deform.snake.classic import ClassicSnake

UNTRAINED_SEGMENTERS = (ClassicSnake(structure=Structure(DEFAULT_NAME)),)


@dataclass(frozen=True)
class SuspectedLabelError:
    """A training label that clearly disagrees with its prediction in cross-validation."""

    case: str
    frame: int | None
    structure: str
    dice: float

    def __str__(self) -> str:
        frame_suffix = "" if self.frame is None else f" frame {self.frame}"
        return f"{self.case}{frame_suffix} ({self.structure}, Dice {self.dice:.2f})"


@dataclass(frozen=True)
class Model:
    """A trained model of one or more structures.

    `train` and `load` return one, and ``Model()`` is the untrained edge snake.

    Attributes
    ----------
    structures : tuple of Structure
        The structures that it segments. ``model[name]`` is the model of one of them.
    expected_dice : dict
        The expected mean Dice on new cases, for each structure trained on five cases or more.
    notes : tuple of str
        The choices that training made. They are not saved.
    suspects : tuple
        The suspected label errors, each with its `case`, `structure` and `dice`. They are not saved.

    Examples
    --------
    >>> model["bladder"].structures[0].value
    1
    """

    segmenters: tuple[Segmenter, ...] = UNTRAINED_SEGMENTERS
    notes: tuple[str, ...] = ()  # training's choices and warnings
    # Lowest Dice first. They are not saved, because they contain case names.
    suspects: tuple[SuspectedLabelError, ...] = ()

    @property
    def structures(self) -> tuple[Structure, ...]:
        return tuple(dict.fromkeys(segmenter.structure for segmenter in self.segmenters))

    @property
    def is_trained(self) -> bool:
        return self.segmenters is not UNTRAINED_SEGMENTERS

    @property
    def expected_dice(self) -> dict[str, float]:
        """The expected mean Dice on new cases, for each structure trained on five cases or more."""
        dice_by_name = {
            segmenter.structure.name: segmenter.mask_class.statistics.mean_dice
            for segmenter in self.segmenters
            if segmenter.mask_class
        }
        return {name: dice for name, dice in dice_by_name.items() if dice is not None}

    @property
    def stage(self) -> str:
        """The training stage: "first", "second" or "updated", or "" for a finished model."""
        return max(segmenter.stage for segmenter in self.segmenters)

    def with_stage(self, stage: str) -> Model:
        """Return a copy whose segmenters all have `stage`."""
        segmenters = tuple(replace(segmenter, stage=stage) for segmenter in self.segmenters)
        return replace(self, segmenters=segmenters)

    def describe_quality(self) -> list[str]:
        """Return sentences for the user on the expected Dice and the suspected label errors."""
        if self.stage:
            return [f"This is the {self.stage} model, from before training had finished."]
        sentences = []
        if self.expected_dice:
            dice_list = ", ".join(f"{dice:.2f} for {name}" for name, dice in self.expected_dice.items())
            sentences.append(f"On new cases, expect a Dice of about {dice_list}.")
        uncalibrated_names = [
            segmenter.structure.name
            for segmenter in self.segmenters
            if segmenter.mask_class and segmenter.mask_class.statistics.mean_dice is None
        ]
        if uncalibrated_names:
            name_list = ", ".join(uncalibrated_names)
            sentences.append(
                f"There is no expected Dice for {name_list}: train fully, on {MIN_CASES} cases or more."
            )
        if self.suspects:
            sentences.append(f"These labels look wrong: {', '.join(map(str, self.suspects))}.")
        return sentences

    def __getitem__(self, name: str) -> Model:
        """Return the model of the structure `name`."""
        segmenters = tuple(segmenter for segmenter in self.segmenters if segmenter.structure.name == name)
        if not segmenters:
            name_list = ", ".join(structure.name for structure in self.structures)
            raise DeformError(f"there is no structure {name!r}; the model has {name_list}")
        return Model(segmenters)

    def merge(self, other: Model) -> Model:
        """Return a model with the structures of both. Those of `other` replace any of the same name."""
        existing_values = {
            structure.name: structure.value for structure in self.structures if self.is_trained
        }
        new_values = {structure.name: structure.value for structure in other.structures}
        # Existing structures come first, and keep their label values.
        label_values = assign_label_values(existing_values | new_values | existing_values)
        retained_names = existing_values.keys() - new_values.keys()
        segmenters = [
            segmenter for segmenter in self.segmenters if segmenter.structure.name in retained_names
        ]
        segmenters += other.segmenters
        names = list(label_values)
        segmenters.sort(key=lambda segmenter: names.index(segmenter.structure.name))
        relabelled = []
        for segmenter in segmenters:
            structure = replace(segmenter.structure, value=label_values[segmenter.structure.name])
            relabelled.append(replace(segmenter, structure=structure))
        return replace(other, segmenters=tuple(relabelled))

    def segment(
        self,
        image: Image,
        start: Label | MRep | Start | None = None,
        corrections: Prompts | None = None,
    ) -> Segmentation:
        """Fit the model's structures to an image.

        Parameters
        ----------
        image : path, Scan or ndarray
            An array is (rows, columns) or (slices, rows, columns). A large, lazy image of instances is read
            only near a `start`.
        start : optional
            A mask, an `MRep`, a file or a `Start`. Or in pixel indices: a point (axes,), a polygon (corners,
            axes), or polygons by structure name. By default, the model detects its structures.
        corrections : optional
            Outlines, painted slices, a file of those or of points, or a list of `Pin`, `Redrawn` and `Mark`.
            They are kept exactly, and a structure that is wrong or missing is made anew from them.

        Returns
        -------
        Segmentation

        Examples
        --------
        >>> model.segment(scan, [[45, 75], [45, 115], [88, 115], [88, 75]]).mask.shape
        (160, 192)
        """
        scan = load_scan(image) if start is None else open_scan(image)
        with prefix_errors(scan.name), limit_blas_threads():
            prompts = load_start(start, scan) + as_corrections(load_prompts(corrections, scan), scan)
            return segment_scan(self.segmenters, scan, prompts)

    def save(self, path: File) -> None:
        """Write the model to a file, atomically. The file contains no pixels and no case names.

        Parameters
        ----------
        path : path
            By convention it ends in `.deform`.

        Examples
        --------
        >>> model.save("models/bladder.deform")
        """
        write_model(Path(path), self.segmenters)
