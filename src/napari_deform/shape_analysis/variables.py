"""The table of cases, with each one's group or other variable, covariates and patient, as a linear model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from napari_deform.core.errors import DeformError
from napari_deform.geometry.scan import Array
from napari_deform.io.files import LABEL_SUFFIXES, get_case_name, get_suffix, wrap_read_errors
from napari_deform.io.tables import read_table
from napari_deform.shape_analysis.permutations import LinearModel

GROUP_COLUMN = "group"
PATIENT_COLUMN = "patient"
PATIENT_COLUMNS = (PATIENT_COLUMN, "subject", "patient_id", "subject_id", "participant_id")
MISSING_VALUES = ("", "na", "n/a", "nan", "#n/a")


@dataclass(frozen=True)
class Contrast:
    """A linear model of a subset of a population's shapes."""

    model: LinearModel
    pooling: Array  # (observations, shapes): the weight of each shape in each observation
    levels: tuple[str, ...]  # the group names, or empty for a numeric variable
    repeats_note: str  # report text on how several shapes of one patient were treated
    omitted_indices: tuple[int, ...]  # of the shapes that lack a value
    unpaired_indices: tuple[int, ...]  # of the shapes whose patient has no scans to compare them with

    @property
    def patient_count(self) -> int:
        return int(self.model.patient_indices.max()) + 1


@dataclass(frozen=True)
class CaseTable:
    """Cells by case name and then by column name. All names are in lower case."""

    rows: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @classmethod
    def from_mapping(cls, values: Mapping[str, object]) -> CaseTable:
        """Return the table of `values`, which maps each case to its group or to its values by column."""
        rows = {}
        for case, value in values.items():
            cells = value if isinstance(value, Mapping) else {GROUP_COLUMN: value}
            rows[_normalize_case_name(case)] = {
                column.lower(): "" if cell is None else str(cell) for column, cell in cells.items()
            }
        return cls(rows)

    @classmethod
    def read(cls, path: Path) -> CaseTable:
        """Return the table in the CSV file at `path`, which must have a column "case"."""
        rows: dict[str, dict[str, str]] = {}
        with wrap_read_errors(path):
            for row in read_table(path, ["case"]):
                cells = {column: row.get_text(column) for column in row.cells if column not in ("", "case")}
                if row.has_decimal_comma:
                    cells = {column: _convert_decimal_comma(cell) for column, cell in cells.items()}
                case = row.get_text("case")
                if rows.setdefault(_normalize_case_name(case), cells) != cells:
                    raise DeformError(f"line {row.line_number} gives {case} other values than before")
        return cls(rows)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    def find_row(self, *names: str) -> Mapping[str, str]:
        """Return the row of the first of the case `names` that is in the table, or else an empty row."""
        keys = map(_normalize_case_name, names)
        return next((self.rows[key] for key in keys if key in self.rows), {})

    def resolve_variable(self, variable: str | None) -> str:
        """Return the column for `variable`. The default is "group", or else the only non-patient column."""
        candidates = [column for column in self.columns if column not in PATIENT_COLUMNS]
        if variable is None and GROUP_COLUMN not in candidates and len(candidates) != 1:
            raise DeformError(
                f"the table has no column {GROUP_COLUMN}; name the variable, out of {', '.join(candidates)}"
            )
        if not variable:
            variable = GROUP_COLUMN if GROUP_COLUMN in candidates else candidates[0]
        return self.validate_column(variable)

    def validate_column(self, column: str) -> str:
        """Return `column` in lower case, or raise `DeformError` if the table lacks it."""
        if column.lower() not in self.columns:
            raise DeformError(f"the table has no column {column}; it has {', '.join(self.columns)}")
        return column.lower()


def build_contrast(
    rows: Sequence[Mapping[str, str]], scan_names: Sequence[str], variable: str, covariates: Sequence[str]
) -> Contrast:
    """Return the linear model of the column `variable`, adjusted for the columns `covariates`.

    `rows` and `scan_names` have an entry for each shape. A shape that lacks a value is omitted. If its row
    names no patient, its scan counts as the patient. A design that mixes comparisons within and between
    patients raises `DeformError`.
    """
    columns = (variable, *covariates)
    indices = [
        index
        for index, row in enumerate(rows)
        if all(row.get(column, "").lower() not in MISSING_VALUES for column in columns)
    ]
    if not indices:
        raise DeformError(f"the table gives no case of the labels a value for {', '.join(columns)}")
    patient_ids = [_get_patient_id(rows[index], scan_names[index]) for index in indices]
    variable_cells = [rows[index][variable] for index in indices]
    tested, levels = _encode_column(variable, variable_cells)
    covariate_columns = [
        _encode_column(column, [rows[index][column] for index in indices])[0] for column in covariates
    ]
    nuisance = np.hstack([np.ones((len(indices), 1)), *covariate_columns])
    _check_group_sizes(levels, variable_cells, patient_ids)

    patient_indices = np.unique(patient_ids, return_inverse=True)[1]
    patient_indicators = np.eye(patient_indices.max() + 1)[patient_indices]
    averaging = (patient_indicators / patient_indicators.sum(0)).T
    within_patient_squares = np.square(tested - patient_indicators @ (averaging @ tested)).sum()
    total_squares = np.square(tested - tested.mean(0)).sum()
    # A mean of numbers is still a value of the variable, but a mean of different groups is no group.
    max_within_fraction = 1e-12 if levels else 0.5
    if within_patient_squares > max_within_fraction * total_squares:
        model, pooling = _build_within_patient_model(variable, levels, tested, nuisance, patient_indices)
        repeats_note = "Each patient's shapes were compared with each other, and count as one."
    else:
        model = LinearModel(averaging @ tested, averaging @ nuisance, np.arange(len(averaging)))
        pooling = averaging
        has_repeats = len(averaging) < len(indices)
        repeats_note = "Each patient's shapes were averaged, and count as one." if has_repeats else ""
    is_compared = np.isin(patient_indices, patient_indices[pooling.any(0)])
    unpaired_indices = tuple(np.array(indices)[~is_compared].tolist())
    omitted_indices = tuple(sorted(set(range(len(rows))) - set(indices)))
    selection = np.eye(len(rows))[indices]
    return Contrast(model, pooling @ selection, levels, repeats_note, omitted_indices, unpaired_indices)


def _build_within_patient_model(
    variable: str, levels: Sequence[str], tested: Array, nuisance: Array, patient_indices: Array
) -> tuple[LinearModel, Array]:
    """Return a model of the mean of the patients' own effects, and the weights (effects, shapes) of those.

    A patient's effect is a slope, or a difference from the first group. Patients differ in their effects, so
    their shapes are not independent observations of one common effect.
    """
    patient_count = patient_indices.max() + 1
    patient_weights = []
    for patient_index in range(patient_count):
        is_patient = patient_indices == patient_index
        centred = tested[is_patient] - tested[is_patient].mean(0)
        if np.linalg.matrix_rank(centred, 1e-9 * np.abs(tested).max()) == tested.shape[1]:
            weights = np.zeros(tested.T.shape)
            weights[:, is_patient] = np.linalg.pinv(centred)
            patient_weights.append(weights)
    complete_count = len(patient_weights)
    if complete_count < max(2, patient_count / 2):
        requirement = f"all of {', '.join(levels)}" if levels else "two different values"
        raise DeformError(
            f"{variable} changes within patients, but only {complete_count} of {patient_count} have "
            f"{requirement}. Compare the scans within patients, or different patients, one at a time: "
            f"leave {variable} empty for the other cases"
        )
    pooling = np.vstack(patient_weights)
    # A covariate that is constant within each patient cancels. Rounding must not leave it as a regressor.
    covariate_changes = pooling @ nuisance
    is_changing = np.abs(covariate_changes).max(0) > 1e-9 * (np.abs(pooling) @ np.abs(nuisance)).max(0)
    effect_columns = np.tile(np.eye(tested.shape[1]), (complete_count, 1))
    effect_patients = np.repeat(np.arange(complete_count), tested.shape[1])
    return LinearModel(effect_columns, covariate_changes[:, is_changing], effect_patients), pooling


def _get_patient_id(row: Mapping[str, str], scan_name: str) -> str:
    """Return the patient in `row`. If that is missing, return an id that only `scan_name` has."""
    cells = (row.get(column, "").lower() for column in PATIENT_COLUMNS)
    return next((f"patient {cell}" for cell in cells if cell not in MISSING_VALUES), f"scan {scan_name}")


def _check_group_sizes(levels: Sequence[str], cells: Sequence[str], patient_ids: Sequence[str]) -> None:
    for level in levels:
        group_ids = {
            patient_id for patient_id, cell in zip(patient_ids, cells, strict=True) if cell.lower() == level
        }
        if len(group_ids) < 2:
            raise DeformError(f"each group needs at least 2 patients, and {level} has 1")


def _encode_column(name: str, cells: Sequence[str]) -> tuple[Array, tuple[str, ...]]:
    """Return the design matrix columns for `cells`, and the group names.

    Numbers give one column and no names. Groups give an indicator column for each group after the first.
    """
    is_numeric = [_is_number(cell) for cell in cells]
    if name != GROUP_COLUMN and all(is_numeric):
        return np.array(cells, float)[:, None], ()
    if name != GROUP_COLUMN and np.mean(is_numeric) > 0.5:
        raise DeformError(f"the column {name} holds numbers, but also {cells[is_numeric.index(False)]!r}")
    levels, level_indices = np.unique([cell.lower() for cell in cells], return_inverse=True)
    if len(levels) < 2:
        raise DeformError(f"all the cases have {cells[0]} as their {name}")
    return np.eye(len(levels))[level_indices, 1:], tuple(levels.tolist())


def _convert_decimal_comma(cell: str) -> str:
    """Return `cell` with a decimal point if that makes it a number, or else unchanged."""
    converted = cell.replace(",", ".")
    return converted if _is_number(converted) else cell


def _is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _normalize_case_name(case: str) -> str:
    """Return `case` in lower case and without a label file suffix, as a table may give file names."""
    path = Path(case.strip().lower())
    if get_suffix(path) in LABEL_SUFFIXES:
        path = path.parent / get_case_name(path)
    return path.as_posix()
