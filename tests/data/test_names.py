"""Which words of a structure's name reach a model."""

from dataclasses import replace

import numpy as np
import pytest

import napari_deform as nd
from napari_deform.data.annotations import Annotation
from napari_deform.data.names import anonymize_names


def anonymize(names, case_names="abcdef", patient_ids=("",) * 6):
    """Return the names that training uses. Each item of `names` is one case's, separated by spaces."""
    blank_scan = nd.Scan.from_array(np.zeros((2, 2)))
    annotations = []
    for case_text, case_name, patient_id in zip(names, case_names, patient_ids, strict=False):
        scan = replace(blank_scan, name=case_name, patient_id=patient_id)
        annotations += [Annotation(scan, name) for name in case_text.split()]
    return [annotation.name for annotation in anonymize_names(annotations)]


@pytest.mark.parametrize(
    "names",
    [
        ["Bladder", "Bladder", "Bladder_wall"],
        ["Bladder Bladder_wall", "Bladder"],
        ["Kidney_L", "Kidney_R", "Kidney_L"],
        ["PTV_high PTV_low", "PTV_high PTV_low", "liver", "liver"],
    ],
)
def test_anatomical_names_are_unchanged(names):
    assert anonymize(names) == " ".join(names).split()


def test_name_of_a_structure_that_case_names_repeat_is_unchanged():
    names = ["tumour_core", "tumour_core", "liver", "liver"]
    assert anonymize(names, ["tumour_1", "tumour_2", "normal_1", "normal_2"]) == names


def test_rare_variant_of_a_plain_name_is_refused():
    with pytest.raises(nd.DeformError, match="c: Bladder_neck may be the Bladder of other cases"):
        anonymize(["Bladder", "Bladder", "Bladder_neck"])
    assert anonymize(["apex", "apex", "Abara_apex"], ["a", "b", "Abara"]) == ["apex"] * 3


def test_patient_with_two_scans_is_not_named():
    assert anonymize(["Abara_Ada_apex", "Abara_Ada_apex", "Brandt_apex"]) == ["apex"] * 3
    names = ["Abara_apex", "Abara_apex", "Brandt_apex", "Brandt_apex"]
    assert anonymize(names, patient_ids="1122") == ["apex"] * 4
    assert anonymize(names, ["Abara_1", "Abara_2", "Brandt_1", "Brandt_2"]) == ["apex"] * 4
