"""A population of shapes, and their dependence on the variables in a table of cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.data.annotations import Annotation
from napari_deform.model.measurements import label_columns_with_units
from napari_deform.shape_analysis.permutations import SIGNIFICANCE_LEVEL, Finding
from napari_deform.shape_analysis.population import MAX_MODES, Population
from napari_deform.shape_analysis.variables import CaseTable, Contrast, build_contrast

SIZE_MEASURE = "size"

Row = dict[str, object]


def check_table(
    annotations: Sequence[Annotation],
    table: CaseTable | None,
    variable: str | None,
    covariates: Sequence[str],
) -> None:
    """Raise `DeformError` if `table` cannot compare `annotations` by `variable` with `covariates`.

    The comparison would raise the same errors, but only after all the shapes are fitted.
    """
    if table is None:
        if variable or covariates:
            raise DeformError("a variable or a covariate needs a table of the cases")
        return
    scan_names = list(dict.fromkeys(annotation.scan.name for annotation in annotations))
    rows = [table.find_row(name) for name in scan_names]
    variable_column = table.resolve_variable(variable)
    covariate_columns = list(map(table.validate_column, covariates))
    build_contrast(rows, scan_names, variable_column, covariate_columns)


@dataclass(frozen=True)
class Comparison:
    """The results of the permutation tests for one variable."""

    variable: str
    covariates: tuple[str, ...]
    contrast: Contrast
    p_value: float  # of the null hypothesis that no measure depends on the variable at any point
    findings: dict[str, Finding]  # by measure
    size: Finding  # for the radius of the ball or disc of the same size

    @property
    def direction(self) -> str:
        """The meaning of a positive effect, as report text."""
        baseline, *other_levels = self.contrast.levels or ("",)
        if other_levels:
            return f"{' or '.join(other_levels)} less {baseline}"
        return f"for each unit of {self.variable}"


@dataclass(frozen=True)
class ShapeStudy:
    """Corresponding shapes of one structure, with their statistics.

    Attributes
    ----------
    structure : str
        Its name.
    population : Population
        Its `members` are the shapes, and `scores` (shapes, modes) their scores in standard deviations. Its
        `space` gives the legal shape at any scores.
    comparison : Comparison or None
        If there was a table: the overall `p_value`, and `findings` for displacement, thickness and bending.
        Each finding has `p_values`, `effects` in mm and `effect_sizes` at the points of the mean shape.

    Examples
    --------
    >>> study = nd.shape_study("sample_data/pelvic-ct/labels", structures={"bladder": [1]})
    >>> [row["case"] for row in study.cases()][:2]
    ['synthetic-pelvis-00', 'synthetic-pelvis-01']
    """

    structure: str
    population: Population
    table: CaseTable = field(default_factory=CaseTable)
    comparison: Comparison | None = None

    @classmethod
    def from_population(
        cls,
        structure: str,
        population: Population,
        table: CaseTable | None = None,
        variable: str | None = None,
        covariates: Sequence[str] = (),
        seed: int = 0,
    ) -> ShapeStudy:
        """Return the study of `population`, the shapes of `structure`.

        With a `table`, the shapes are tested against its column `variable`, adjusted for the columns
        `covariates`. `seed` determines the sign flips.
        """
        if table is None:
            return cls(structure, population)
        study = cls(structure, population, table)
        variable = table.resolve_variable(variable)
        covariates = tuple(map(table.validate_column, covariates))
        scan_names = [member.scan.name for member in population.members]
        contrast = build_contrast(study.rows, scan_names, variable, covariates)
        measures = {name: contrast.pooling @ values for name, values in population.differences.items()}
        p_value, findings = contrast.model.run_permutation_test(list(measures.values()), seed)
        radii = contrast.pooling @ population.radii[:, None]
        _, (size_finding,) = contrast.model.run_permutation_test([radii], seed)
        findings_by_measure = dict(zip(measures, findings, strict=True))
        comparison = Comparison(variable, covariates, contrast, p_value, findings_by_measure, size_finding)
        return cls(structure, population, table, comparison)

    @property
    def rows(self) -> list[Mapping[str, str]]:
        """The table's row for each shape. It is empty if the table lacks the shape's case."""
        return [self.table.find_row(member.name, member.scan.name) for member in self.population.members]

    @property
    def unit(self) -> str:
        return self.population.members[0].scan.unit

    def get_notes(self) -> list[str]:
        """Return the report's caveats: mirrored, outlying, omitted and repeated shapes."""
        members = self.population.members
        notes = []
        if mirrored_count := sum(member.mirrored for member in members):
            notes.append(f"{mirrored_count} of the shapes are of the other side, and were mirrored.")
        for member, warning in zip(members, self.population.warnings, strict=True):
            if warning:
                notes.append(f"{member.name}: {warning}.")
        if self.comparison:
            contrast = self.comparison.contrast
            for indices, reason in (
                (contrast.omitted_indices, "the table lacks their values"),
                (contrast.unpaired_indices, "their patients lack the other scans"),
            ):
                if indices:
                    names = ", ".join(members[index].name for index in indices)
                    notes.append(f"Not compared, as {reason}: {names}.")
            if contrast.repeats_note:
                notes.append(contrast.repeats_note)
        return notes

    def cases(self) -> list[Row]:
        """Return a row for each shape: its table columns, its measurements, and its scores on the modes."""
        population = self.population
        rows = []
        for index, (member, table_row) in enumerate(zip(population.members, self.rows, strict=True)):
            row: Row = {"case": member.name, **table_row}
            row["outlier"] = population.warnings[index]
            row["mirrored"] = member.mirrored
            if member.dice is not None:
                row["dice"] = member.dice
            distance = float(population.distances[index])
            measurements = member.shape.measurements() | {"distance_from_mean_mm": distance}
            row.update(label_columns_with_units(measurements, member.scan))
            for mode, score in enumerate(population.scores[index, :MAX_MODES].tolist(), 1):
                row[f"mode_{mode}"] = score
            rows.append(row)
        return rows

    def get_test_rows(self) -> list[Row]:
        """Return a row for the overall test, then one for each measure, with the effect at its peak."""
        comparison = self.comparison
        if not comparison:
            return []
        common_columns: Row = {
            "variable": comparison.variable,
            "effect_is": comparison.direction,
            "covariates": " ".join(comparison.covariates),
            "observations": comparison.contrast.patient_count,
        }
        rows: list[Row] = [{"measure": "overall", "p": comparison.p_value}]
        for measure, finding in (comparison.findings | {SIZE_MEASURE: comparison.size}).items():
            row: Row = {"measure": measure, "p": finding.p_value}
            if measure != SIZE_MEASURE:
                row["differs_pct"] = 100 * float(np.mean(finding.p_values < SIGNIFICANCE_LEVEL))
            row[f"effect_{self.unit}"] = float(finding.effects[finding.peak_index])
            row["effect_size"] = float(finding.effect_sizes[finding.peak_index])
            rows.append(row)
        return [row | common_columns for row in rows]
