"""Train the U-Net's pretrained weights on generated shapes.

It is seeded, and takes five to ten minutes on two cores.
"""

import numpy as np

import napari_deform as nd
from napari_deform.networks.schedule import Schedule
from napari_deform.networks.unet.component_statistics import learn_postprocessing
from napari_deform.networks.unet.plan import plan_network
from napari_deform.networks.unet.stacks import LabelledStack, Stack
from napari_deform.networks.unet.training import PRETRAINED_WEIGHTS_PATH, train_weights
from napari_deform.synthetic.blobs import CLASSES, make_blob_image

IMAGE_COUNT = 600
STEP_COUNT = 12_000


def make_labelled_stack(seed):
    """Return the blob image for `seed` as a one-slice stack in which every class is annotated."""
    image, labels = make_blob_image(seed)
    stack = Stack.from_scan(nd.Scan.from_array(image, 1), 0, 1)
    return LabelledStack(stack, labels[None], np.ones((1, len(CLASSES)), bool))


def main():
    stacks = [make_labelled_stack(seed) for seed in range(IMAGE_COUNT)]
    # Train at the images' own resolution, with any rotation and with mirroring.
    overrides = {"pixel_size": 1.0, "max_rotation": np.pi, "mirror_classes": (0, *CLASSES)}
    postprocessing = learn_postprocessing(stacks[:8], [0] * len(CLASSES))
    plan = plan_network(stacks[:8], 0, postprocessing).model_copy(update=overrides | {"flow_classes": ()})
    weights = train_weights(
        stacks, plan, postprocessing, Schedule(STEP_COUNT, device="cpu", use_pretrained=False)
    )
    transferable_weights = {
        name: array.astype(np.float16)
        for name, array in weights.items()
        if name.endswith(("weight", "bias")) and not name.startswith("head")
    }
    np.savez(PRETRAINED_WEIGHTS_PATH, **transferable_weights)


if __name__ == "__main__":
    main()
