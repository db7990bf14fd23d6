import numpy as np

import napari_deform as nd
from napari_deform.data.instances import has_instance_labels
from napari_deform.data.labels import split_labels
from napari_deform.model.fine_tuning import fine_tune_model
from napari_deform.model.settings import Settings
from napari_deform.networks.unet.network import SegmentationNetwork


def test_label_values_of_the_model_remain_structures(neck_model, cell_cases, monkeypatch):
    values = [structure.value for structure in neck_model.structures]
    annotations = []
    for image, labels in cell_cases:
        scan = nd.Scan.from_array(image[..., 0])
        annotations += split_labels(scan, scan.with_data(labels * np.isin(labels, values)))
    assert has_instance_labels(annotations)
    monkeypatch.setattr(SegmentationNetwork, "fine_tune", lambda network, *_, **__: network)
    tuned_model = fine_tune_model(neck_model, annotations, Settings(energy="gaussian"))
    assert tuned_model.structures == neck_model.structures
