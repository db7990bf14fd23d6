from itertools import count, islice

import numpy as np
import pytest
import torch

import napari_deform as nd
from napari_deform.geometry.masks import compute_dice
from napari_deform.networks.devices import PREFETCH_STEPS, iter_joined_batches, select_device
from napari_deform.networks.unet import runtime, training
from napari_deform.networks.unet.runtime import InferenceUNet


@pytest.fixture
def unusable_gpu(monkeypatch):
    """Make PyTorch list a GPU whose kernels fail, as it does for a card that its build does not support."""
    create_ones = torch.ones

    def create_ones_on_cpu_only(*arguments, device=None, **options):
        if device is not None and torch.device(device).type != "cpu":
            raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")
        return create_ones(*arguments, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", create_ones_on_cpu_only)


def test_unusable_gpu_falls_back_to_the_cpu_with_a_warning(unusable_gpu, caplog):
    assert select_device(None).type == "cpu"
    assert "no kernel image is available); using the CPU" in caplog.text


def test_unusable_gpu_that_was_requested_is_an_error(unusable_gpu):
    with pytest.raises(nd.DeformError, match=r"cannot use the device cuda.*no kernel image"):
        select_device("cuda")


def test_environment_variable_selects_device(unusable_gpu, monkeypatch, caplog):
    monkeypatch.setenv("NAPARI_DEFORM_DEVICE", "cpu")
    assert select_device(None).type == "cpu"
    assert not caplog.text
    monkeypatch.setenv("NAPARI_DEFORM_DEVICE", "gpu")
    with pytest.raises(nd.DeformError, match="no device 'gpu'"):
        select_device(None)


def test_joined_batches_keep_the_order_of_their_micro_batches():
    micro_batches = [
        ((np.full(2, index), np.full((2, 3), -index)) for index in count(start)) for start in (0, 100)
    ]
    batches = iter_joined_batches(micro_batches, torch.device("cpu"))
    for index, (first, second) in enumerate(islice(batches, 2 * PREFETCH_STEPS + 1)):
        assert first.tolist() == [index, index, 100 + index, 100 + index]
        assert second[:, 2].tolist() == (-first).tolist()


def test_training_on_joined_batches_as_on_a_gpu(bladder_cases, monkeypatch):
    monkeypatch.setattr(training, "arrange_batches", lambda *arguments: [iter_joined_batches(*arguments)])
    model = nd.train(
        [case.image for case in bladder_cases[:4]], [case.labels for case in bladder_cases[:4]], effort=0.05
    )
    assert compute_dice(model.segment(bladder_cases[6].image).mask, bladder_cases[6].labels.data) > 0.9


def test_unet_that_fails_on_the_gpu_gives_the_result_of_the_cpu(bladder_model, monkeypatch, caplog):
    network = bladder_model.segmenters[0].mask_class.network
    images = np.random.default_rng(0).random((2, 32, 32, network.plan.input_count), np.float32)
    expected = InferenceUNet(network.plan, network.weights, "cpu").predict_probabilities(images, 1)
    # This device runs every layer, checking that its tensors are there, and fails only on the copy back.
    monkeypatch.setattr(runtime, "select_device", lambda _: torch.device("meta"))
    unet = InferenceUNet(network.plan, network.weights, None)
    np.testing.assert_array_equal(unet.predict_probabilities(images, 1), expected)
    assert "failed on the GPU (Cannot copy out of meta tensor" in caplog.text
