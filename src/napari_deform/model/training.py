"""Training a model from annotations: the U-Net, self-training, the boundary networks and calibration."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import NO_PROGRESS, Progress
from napari_deform.data.annotations import EMPTY_MASK, Annotation
from napari_deform.data.structures import Structure
from napari_deform.deformation.segmenter import Segmenter, TrainingShape
from napari_deform.geometry.scan import Plane, Scan
from napari_deform.model.model import Model, SuspectedLabelError
from napari_deform.model.settings import Settings
from napari_deform.model.training_data import (
    TrainingStacks,
    check_consistent_calibration,
    describe_repairs,
    group_by_structure,
    infer_patient_keys,
    resolve_label_mode,
    split_overlapping_structures,
)
from napari_deform.mrep.training import MRepTrainingSet, explain_mrep_unsuitability
from napari_deform.networks.boundary.likelihood import BoundaryModel, BoundaryNetwork
from napari_deform.networks.unet.calibration import Calibration, calibrate_network
from napari_deform.networks.unet.cross_validation import ValidationResults, cross_validate
from napari_deform.networks.unet.network import NetworkClass, SegmentationNetwork
from napari_deform.networks.unet.self_training import self_train
from napari_deform.snake.open_training import LineTrainingSet
from napari_deform.snake.training import SnakeTrainingSet, extract_training_shapes

logger = logging.getLogger(__name__)

UNET_STEPS = 1000
FOLD_STEPS = 170  # with fewer, a faint organ is not learned, and its uncertainty looks normal
FLOW_STEP_FACTOR = 1.9  # flows take longer to learn than masks
BOUNDARY_STEPS = {SnakeTrainingSet: 950, LineTrainingSet: 950, MRepTrainingSet: 600}
# Up to this effort, the cross-validation networks would be too undertrained to give an expected Dice.
MIN_CALIBRATION_EFFORT = 0.2
DETECTION_STEP_FRACTION = 0.55  # of `UNET_STEPS`, if the U-Net only initialises the quantile energy

TrainingSet = SnakeTrainingSet | LineTrainingSet | MRepTrainingSet


def train_new_model(
    annotations: Sequence[Annotation],
    settings: Settings,
    unlabelled: Sequence[Scan] = (),
    progress: Progress = NO_PROGRESS,
) -> Model:
    """Return a model trained on `annotations` with `settings`, and self-trained on the `unlabelled` scans."""
    lines = [annotation for annotation in annotations if annotation.lines]
    areas = [annotation for annotation in annotations if not annotation.lines]
    has_common_name = bool({line.name for line in lines} & {area.name for area in areas})
    if lines and not has_common_name and any(area.planes for area in areas if area.name != EMPTY_MASK):
        # A line's ribbon would cover the adjacent areas, so lines get their own U-Net.
        area_model = train_new_model(areas, settings, unlabelled, progress=progress.subrange(0, 0.5))
        line_model = train_new_model(lines, replace(settings, kind=None), progress=progress.subrange(0.5, 1))
        return replace(area_model.merge(line_model), notes=area_model.notes, suspects=area_model.suspects)
    groups = split_overlapping_structures(annotations)
    if len(groups) > 1:
        return _train_groups(groups, settings, unlabelled, progress)
    trainer = Trainer.from_annotations(annotations, settings, progress=progress.subrange(0, 0.05))
    return trainer.run(unlabelled=unlabelled, progress=progress.subrange(0.05, 1))


def _train_groups(
    groups: Sequence[Sequence[Annotation]], settings: Settings, unlabelled: Sequence[Scan], progress: Progress
) -> Model:
    """Return one model of all the structures, with separate networks for each of `groups`."""
    _check_kind_names(settings, {annotation.name for group in groups for annotation in group})
    model = Model(notes=("Some structures partly overlap, so they have separate networks.",))
    for index, group in enumerate(groups):
        names = {annotation.name for annotation in group}
        kinds = settings.kind
        if isinstance(kinds, Mapping):
            kinds = {name: kind for name, kind in kinds.items() if name in names}
        subtask = progress.subrange(index / len(groups), (index + 1) / len(groups))
        trained = train_new_model(group, replace(settings, kind=kinds), unlabelled, subtask)
        model = replace(
            model.merge(trained),
            notes=model.notes + trained.notes,
            suspects=model.suspects + trained.suspects,
        )
    return model


def _check_kind_names(settings: Settings, names: Collection[str]) -> None:
    if isinstance(settings.kind, Mapping) and (unknown_names := set(settings.kind) - set(names)):
        raise DeformError(
            f"a kind was chosen for {', '.join(sorted(unknown_names))}, which the labels do not hold"
        )


@dataclass(frozen=True, eq=False)
class Trainer:
    """Prepared training data: a training set of shapes for each structure, and the U-Net's stacks."""

    settings: Settings
    training_sets: Sequence[TrainingSet]
    stacks: TrainingStacks
    notes: tuple[str, ...]

    @classmethod
    def from_annotations(
        cls, annotations: Sequence[Annotation], settings: Settings, progress: Progress = NO_PROGRESS
    ) -> Trainer:
        """Return a trainer for `annotations`. Shape kinds that `settings` leaves open are chosen here."""
        check_consistent_calibration(annotations)
        annotations, notes = resolve_label_mode(annotations, settings.values)
        notes += describe_repairs(annotations)
        annotations_by_structure = group_by_structure(annotations)
        _check_kind_names(settings, [structure.name for structure in annotations_by_structure])

        training_sets = []
        names_by_note = defaultdict(list)
        structure_count = len(annotations_by_structure)
        for index, (structure, structure_annotations) in enumerate(annotations_by_structure.items()):
            kind = settings.kind_of(structure.name)
            subtask = progress.subrange(index / structure_count, (index + 1) / structure_count)
            training_set, note = _build_training_set(structure, structure_annotations, kind, subtask)
            training_sets.append(training_set)
            names_by_note[note].append(structure.name)
        notes += [f"{', '.join(names)}: {note}." for note, names in names_by_note.items() if note]
        class_annotations = [training_set.annotations for training_set in training_sets]
        stacks = TrainingStacks.from_annotations(class_annotations, annotations)
        return cls(settings, training_sets, stacks, tuple(notes))

    def find_exclusions(
        self, held_out: Collection[TrainingShape]
    ) -> tuple[set[Scan], set[tuple[Scan, Plane]]]:
        """Return the arguments of `exclude` that remove `held_out`, which are shapes of one structure.

        They are the scans with no other shape of that structure, and the shapes' planes in other scans.
        """
        structure_shapes = next(
            training_set.training_shapes
            for training_set in self.training_sets
            if set(held_out) <= set(training_set.training_shapes)
        )
        retained_scans = {sample.scan for sample in set(structure_shapes) - set(held_out)}
        scans = {sample.scan for sample in held_out} - retained_scans
        planes = {(sample.scan, sample.shape.plane) for sample in held_out if sample.scan not in scans}
        return scans, planes

    def exclude(self, scans: Collection[Scan], planes: Collection[tuple[Scan, Plane]]) -> Trainer:
        """Return a trainer without the annotations of `scans`, nor those on `planes` of other scans."""

        def is_retained(sample: TrainingShape) -> bool:
            return sample.scan not in scans and (sample.scan, sample.shape.plane) not in planes

        training_sets = [
            training_set.select_shapes([is_retained(sample) for sample in training_set.training_shapes])
            for training_set in self.training_sets
        ]
        empty_names = [
            training_set.structure.name for training_set in training_sets if not training_set.training_shapes
        ]
        if empty_names:
            raise DeformError(f"too few cases have {', '.join(empty_names)} to leave some out")
        return replace(self, training_sets=training_sets, stacks=self.stacks.exclude(scans, planes))

    def run(
        self, calibrate: bool = True, unlabelled: Sequence[Scan] = (), progress: Progress = NO_PROGRESS
    ) -> Model:
        """Return the trained model, self-trained on the `unlabelled` scans if there are any.

        If `calibrate` is false, cross-validation is skipped, which is faster but gives no expected Dice.
        """
        settings = self.settings
        is_learned = settings.energy == "learned"
        has_lines = any(isinstance(training_set, LineTrainingSet) for training_set in self.training_sets)
        if has_lines and not is_learned:
            raise DeformError(f"open lines need the learned energy, not {settings.energy!r}")
        if settings.energy not in ("learned", "quantile"):
            return Model(self._train_classic_snakes(progress), self.notes)

        stacks = self.stacks
        network, unet_notes = self._train_unet(unlabelled, progress.subrange(0, 0.55))
        training_sets = [
            replace(training_set, has_instances=True)
            if isinstance(training_set, SnakeTrainingSet) and class_index in network.instance_classes
            else training_set
            for class_index, training_set in enumerate(self.training_sets, 1)
        ]
        boundary_models = {}
        if is_learned:
            boundary_models = self._train_boundary_networks(
                training_sets, network, progress.subrange(0.55, 0.75)
            )
        held_out_results = None
        if calibrate and is_learned and not has_lines and settings.effort > MIN_CALIBRATION_EFFORT:
            held_out_results = self._cross_validate(network, progress.subrange(0.75, 0.96))
        logger.info("Calibrating the U-Net on %d stacks", len(stacks.labelled_stacks))
        calibration = calibrate_network(
            network, stacks.labelled_stacks, held_out_results, progress=progress.subrange(0.96, 1)
        )
        network = replace(network, statistics=calibration.statistics)
        segmenters = []
        for class_index, training_set in enumerate(training_sets, 1):
            network_class = NetworkClass(network, class_index)
            segmenters.append(training_set.build_segmenter(network_class, boundary_models.get(training_set)))
        suspects = self._list_suspected_label_errors(calibration)
        return Model(tuple(segmenters), self.notes + unet_notes, suspects)

    def _train_classic_snakes(self, progress: Progress) -> tuple[Segmenter, ...]:
        settings = self.settings
        options = (settings.energy, settings.scale, settings.stiffness, settings.spline)
        segmenters = []
        for training_set in self.training_sets:
            assert isinstance(training_set, SnakeTrainingSet)
            segmenters.append(training_set.train_classic(self.stacks.axis, *options, progress=progress))
        return tuple(segmenters)

    def _cross_validate(self, network: SegmentationNetwork, progress: Progress) -> ValidationResults | None:
        logger.info("Cross-validating the U-Net")
        schedule = self.settings.make_schedule(FOLD_STEPS)
        patient_ids = infer_patient_keys([scan for scan, _ in self.stacks.scan_frames])
        return cross_validate(network, self.stacks.labelled_stacks, patient_ids, schedule, progress=progress)

    def _train_unet(
        self, unlabelled: Sequence[Scan], progress: Progress
    ) -> tuple[SegmentationNetwork, tuple[str, ...]]:
        """Return the U-Net, self-trained on any `unlabelled` scans, and notes for the user."""
        labelled_stacks = self.stacks.labelled_stacks
        network = SegmentationNetwork.from_stacks(
            labelled_stacks, self.stacks.axis, self.stacks.parent_classes
        )
        step_fraction = 1 if self.settings.energy == "learned" else DETECTION_STEP_FRACTION
        schedule = self.settings.make_schedule(UNET_STEPS * step_fraction)
        if network.plan.flow_classes:
            schedule = schedule.scale_steps(FLOW_STEP_FACTOR)
        logger.info("Training the U-Net for %d steps on %d stacks", schedule.steps, len(labelled_stacks))
        network = network.retrain(labelled_stacks, schedule, progress.subrange(0, 0.65 if unlabelled else 1))
        if not unlabelled:
            return network, ()
        unlabelled_stacks = self.stacks.make_unlabelled_stacks(unlabelled, network.plan.channel_count)
        logger.info("Self-training the U-Net on %d unlabelled stacks", len(unlabelled_stacks))
        network, used_count = self_train(
            network, labelled_stacks, unlabelled_stacks, schedule, progress=progress.subrange(0.65, 1)
        )
        note = (
            f"It also learned from {used_count} of {len(unlabelled)} unlabelled scans, of which it was sure."
        )
        return network, (note,)

    def _train_boundary_networks(
        self, all_sets: Sequence[TrainingSet], unet: SegmentationNetwork, progress: Progress
    ) -> dict[TrainingSet, BoundaryModel]:
        """Train one network per shape kind. They divide the steps, so more structures take no longer."""
        boundary_models: dict[TrainingSet, BoundaryModel] = {}
        completed = 0.0
        for set_type, default_steps in BOUNDARY_STEPS.items():
            training_sets = [training_set for training_set in all_sets if isinstance(training_set, set_type)]
            if not training_sets:
                continue
            fraction = len(training_sets) / len(all_sets)
            schedule = self.settings.make_schedule(default_steps * fraction)
            logger.info(
                "Training a boundary network for %d steps on %d structures",
                schedule.steps,
                len(training_sets),
            )
            samples = [training_set.make_boundary_samples(unet.plan) for training_set in training_sets]
            subtask = progress.subrange(completed, completed + fraction)
            network = BoundaryNetwork.train(samples, schedule, progress=subtask)
            completed += fraction
            for structure_index, training_set in enumerate(training_sets):
                boundary_models[training_set] = BoundaryModel(network, structure_index)
        return boundary_models

    def _list_suspected_label_errors(self, calibration: Calibration) -> tuple[SuspectedLabelError, ...]:
        """Return the suspected label errors with their case and structure names, lowest Dice first."""
        scan_frames = self.stacks.scan_frames
        ranked_errors = sorted(calibration.suspected_errors.items(), key=lambda item: item[1])
        errors = []
        for (stack_index, structure_index), dice in ranked_errors:
            scan, frame = scan_frames[stack_index]
            case_name = scan.name or f"image {stack_index}"
            structure_name = self.training_sets[structure_index].structure.name
            errors.append(SuspectedLabelError(case_name, frame, structure_name, float(dice)))
        return tuple(errors)


def _build_training_set(
    structure: Structure, annotations: list[Annotation], kind: str | None, progress: Progress
) -> tuple[TrainingSet, str]:
    """Return a training set of `kind`, or of the kind that suits `annotations`, and a note for the user."""
    if any(annotation.lines for annotation in annotations):
        return LineTrainingSet.from_annotations(structure, annotations), "an open line"
    rejection_reason = ""
    if not kind:
        rejection_reason = explain_mrep_unsuitability(annotations, progress=progress.subrange(0, 0.2))
    if kind != "snake" and not rejection_reason:
        # Contours fit a branching organ more closely, so subfigures are used only if an m-rep was requested.
        mrep_set = MRepTrainingSet.from_annotations(
            structure, annotations, subfigures=bool(kind), progress=progress.subrange(0.2, 1)
        )
        rejection_reason = mrep_set.poor_fit_message
        if not rejection_reason:
            return mrep_set, f"an m-rep, which holds the labels to Dice {mrep_set.mean_dice:.3f}"
        if kind == "mrep":
            return mrep_set, f"an m-rep as chosen, but {rejection_reason}; contours would suit it better"
    snake_set = SnakeTrainingSet(structure, annotations, extract_training_shapes(annotations))
    if not any(annotation.scan.dims == 3 for annotation in annotations):
        return snake_set, ""
    note = "contours on each slice"
    if rejection_reason:
        note += f", as {rejection_reason}"
    return snake_set, note
