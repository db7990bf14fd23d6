import csv

import numpy as np
import pytest
from napari_builtins.io import csv_to_layer_data, napari_write_shapes

from napari_deform import DeformError, Drawing
from napari_deform.geometry import curves
from napari_deform.io.formats.shapes_csv import read_drawings, write_drawings
from napari_deform.io.tables import write_table

VALID_CSV = (
    "index,shape-type,vertex-index,axis-0,axis-1\n0,polygon,0,1.5,2\n0,polygon,1,9,2\n0,polygon,2,9,7.25\n"
)
VERTICES = [[1.5, 2], [9, 2], [9, 7.25]]


def test_shapes_csv_is_compatible_with_napari(tmp_path):
    box = np.array([[0, 0], [0, 20], [10, 20], [10, 0]])
    napari_write_shapes(str(tmp_path / "a.csv"), [box, box], {"shape_type": ["ellipse", "rectangle"]})
    drawings = read_drawings(tmp_path / "a.csv")
    areas = [abs(curves.compute_signed_area(drawing.vertices)) for drawing in drawings]
    assert areas == pytest.approx([50 * np.pi, 200], rel=0.01)
    write_drawings(tmp_path / "b.csv", [Drawing(np.array(VERTICES))])
    np.testing.assert_array_equal(csv_to_layer_data(str(tmp_path / "b.csv"))[0][0], VERTICES)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", "\t"),
        "My outlines\n\n" + VALID_CSV.upper() + ",,,,\n",
        "\n".join(VALID_CSV.splitlines()[index] for index in (0, 3, 1, 2)),
    ],
)
def test_reads_spreadsheet_dialects(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(read_drawings(tmp_path / "a.csv")[0].vertices, VERTICES)


def test_error_for_invalid_cell_includes_line_and_column(tmp_path):
    (tmp_path / "a.csv").write_text(VALID_CSV.replace("7.25", "nan"))
    with pytest.raises(DeformError, match=r"a\.csv: line 4: axis-1 should be a number"):
        read_drawings(tmp_path / "a.csv")


def test_write_table_escapes_formulas_but_not_negative_numbers(tmp_path):
    write_table(tmp_path / "a.csv", [{"case": "=1+1", "shift": -2.5}])
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))[1] == ["'=1+1", "-2.5"]
