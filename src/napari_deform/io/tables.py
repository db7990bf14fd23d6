"""CSV tables, in the dialects that programs and spreadsheets write."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_deform.core.errors import DeformError
from napari_deform.io.files import MAX_VERTICES, check_byte_count, wrap_read_errors, write_atomically

FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")  # a spreadsheet evaluates cells that start like this


@dataclass(frozen=True)
class Row:
    """One row of a table, with its cells by lower-case column name."""

    line_number: int
    cells: dict[str, str]
    has_decimal_comma: bool

    def get_text(self, column: str) -> str:
        """Return the cell in `column` without any formula escape, or "" if there is none."""
        cell = self.cells.get(column, "")
        return cell[1:] if cell.startswith("'") and FORMULA_PREFIX.match(cell, 1) else cell

    def get_number(self, column: str) -> float:
        """Return the cell in `column` as a finite number, or raise `DeformError`."""
        cell = self.cells.get(column, "")
        try:
            value = float(cell.replace(",", ".") if self.has_decimal_comma else cell)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise DeformError(f"line {self.line_number}: {column} should be a number, but is {cell!r}")
        return value


def read_table(path: Path, required_columns: Collection[str]) -> list[Row]:
    """Return the rows of `path` below the first line that has all `required_columns`, in any letter case."""
    text = _read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        has_decimal_comma = delimiter != ","
        for header_cells in reader:
            header = [cell.strip().lower() for cell in header_cells]
            if set(required_columns) <= set(header):
                if duplicates := [name for name in header if name and header.count(name) > 1]:
                    raise DeformError(f"the column {duplicates[0]} appears twice")
                return [
                    Row(reader.line_num, _name_cells(header, cells, reader.line_num), has_decimal_comma)
                    for cells in reader
                    if "".join(cells).strip()
                ]
    raise DeformError(f"no line names the columns {', '.join(required_columns)}")


def _read_text(path: Path) -> str:
    """Return the normalised text of the table at `path`, after checking the size limits."""
    check_byte_count(path.stat().st_size)
    try:
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig")).replace("\xa0", " ")
    except UnicodeDecodeError as error:
        raise DeformError("the text is not UTF-8; save it as 'CSV UTF-8'") from error
    row_count = text.count("\n") - 1
    if row_count > MAX_VERTICES:
        raise DeformError(f"it has {row_count:,} rows; the limit is {MAX_VERTICES:,}")
    return text


def _name_cells(header: list[str], cells: list[str], line_number: int) -> dict[str, str]:
    if "".join(cells[len(header) :]).strip():
        raise DeformError(f"line {line_number} has more cells than the header")
    return dict(zip(header, map(str.strip, cells), strict=False))


def read_points(path: Path, axis_columns: Collection[str]) -> list[Row]:
    """Return the rows of the napari Points table at `path`, which must have `axis_columns`."""
    rows = read_table(path, axis_columns)
    for row in rows:
        # This raises for a non-numeric index, so a spreadsheet's "Total" row is never read as a point.
        if row.get_text("index"):
            row.get_number("index")
    return rows


def read_groups(path: Path) -> dict[str, str]:
    """Return the lower-case group of each case, from the columns `case` and `group` of `path`."""
    with wrap_read_errors(path):
        groups: dict[str, str] = {}
        for row in read_table(path, ("case", "group")):
            case_name = row.get_text("case")
            group = row.get_text("group").lower()
            if group and groups.setdefault(case_name, group) != group:
                raise DeformError(f"line {row.line_number} puts {case_name} into a second group")
        if not groups:
            raise DeformError("it gives no case a group")
        return groups


def write_table(path: Path, rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write `rows` to `path`, with `columns` first, followed by any other columns of the rows."""
    header = list(dict.fromkeys([*columns, *(column for row in rows for column in row)]))
    write_rows(path, header, ([row.get(column, "") for column in header] for row in rows))


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and the cells of `rows` to `path`, one row at a time."""
    with write_atomically(path) as temp_path, temp_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, header))
        writer.writerows(map(_format_cell, row) for row in rows)


def _format_cell(value: object) -> object:
    # The apostrophe stops a spreadsheet from evaluating the cell.
    if isinstance(value, str) and FORMULA_PREFIX.match(value):
        return f"'{value}"
    return f"{value:.8g}" if isinstance(value, float) else value
