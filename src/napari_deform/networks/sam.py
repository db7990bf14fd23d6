"""Segment Anything (SAM 2.1 tiny), which outlines an object from a box or from clicks."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from skimage.transform import resize

from napari_deform.core.errors import DeformError
from napari_deform.core.progress import Progress, map_in_threads
from napari_deform.geometry.scan import Array

logger = logging.getLogger(__name__)

REPOSITORY = "facebook/sam2.1-hiera-tiny"
FILE_NAMES = ("config.json", "model.safetensors")
DIRECTORY_VARIABLE = "NAPARI_DEFORM_SAM"
# The model was trained at 1024 pixels. The mean of two small sizes is as accurate on crops, and much faster.
INPUT_SIZES = (384, 256)
IMAGE_SIZE = max(INPUT_SIZES)
OUTPUT_SIZE = 128
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)

_load_lock = Lock()


class SamUnavailableError(DeformError):
    """The library or the weights of SAM are missing."""


def check_installed() -> None:
    """Raise `SamUnavailableError` unless the extra `sam` is installed."""
    if find_spec("transformers") is None:
        raise SamUnavailableError("SAM is not installed; run: pip install 'napari-deform[sam]'")


def find_weights(directory: Path | None = None) -> Path | None:
    """Return the directory of the weights, or None if they have not been downloaded. It uses no network.

    That is `directory`, or the one that `DIRECTORY_VARIABLE` names, or else one in Hugging Face's cache.
    """
    check_installed()
    from huggingface_hub import try_to_load_from_cache

    if named_directory := directory or os.environ.get(DIRECTORY_VARIABLE):
        for name in FILE_NAMES:
            if not Path(named_directory, name).is_file():
                raise DeformError(
                    f"{named_directory}: there is no {name}, so this is no copy of {REPOSITORY}"
                )
        return Path(named_directory)
    paths = [try_to_load_from_cache(REPOSITORY, name) for name in FILE_NAMES]
    return Path(str(paths[0])).parent if all(isinstance(path, str) for path in paths) else None


def download_weights(progress: Progress | None = None) -> Path:
    """Download the weights into Hugging Face's cache, and return their directory.

    With no `progress`, a bar is shown in the terminal.
    """
    check_installed()
    import httpx2
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class ReportingBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)

        def update(self, byte_count: float = 1) -> None:
            self.n += byte_count
            if progress and self.total:
                progress.report(min(self.n / self.total, 1))

    bar_class = ReportingBar if progress else None
    try:
        paths = [hf_hub_download(REPOSITORY, name, tqdm_class=bar_class) for name in FILE_NAMES]
    except (OSError, httpx2.HTTPError) as error:
        raise SamUnavailableError(f"the weights of SAM ({REPOSITORY}) could not be downloaded") from error
    return Path(paths[0]).parent


def get_sam() -> Sam | None:
    """Return the model, downloading its weights if necessary, or None if it is unavailable."""
    try:
        return Sam(find_weights() or download_weights())
    except SamUnavailableError as error:
        logger.warning("%s", error)
        return None


@dataclass(frozen=True)
class Sam:
    """The model whose weights are in `directory`. They load on first use, once for each process."""

    directory: Path

    def load(self) -> None:
        """Load the weights now, which takes several seconds."""
        with _load_lock, _hide_triton():
            for size in INPUT_SIZES:
                _load_model(self.directory, size)

    def predict(
        self, image: Array, box: Array | None, points: Array, is_inside: Sequence[bool]
    ) -> tuple[Array, Array]:
        """Return the logits (4, `OUTPUT_SIZE`, `OUTPUT_SIZE`) of candidate masks, and their predicted IoU.

        The first candidate is the model's single answer, and the others are its three alternatives.

        Parameters
        ----------
        image : (`IMAGE_SIZE`, `IMAGE_SIZE`, 3) ndarray
            From 0 to 1. Its embedding is cached, so further prompts on it are fast.
        box : (2, 2) ndarray or None
            The lowest and highest row and column, as fractions of the image's size.
        points : (count, 2) ndarray
            Rows and columns as such fractions, with an item of `is_inside` for each.
        """
        self.load()
        image_bytes = np.round(255 * image).astype(np.uint8).tobytes()

        def predict_at_size(size: int) -> tuple[Array, Array]:
            embeddings = _embed_image(self.directory, size, image_bytes)
            return _decode_masks(_load_model(self.directory, size), size, embeddings, box, points, is_inside)

        logits, scores = zip(*map_in_threads(predict_at_size, INPUT_SIZES), strict=True)
        return np.mean(logits, 0), np.mean(scores, 0)


@contextmanager
def _hide_triton() -> Iterator[None]:
    """Make Triton, which transformers imports if it can, look absent inside the context. SAM does not use it.

    Its copy of LLVM crashes a process in which Mesa's OpenGL drivers have loaded theirs.
    """
    if "triton" in sys.modules:
        yield
        return
    sys.modules["triton"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["triton"]


@cache
def _load_model(directory: Path, size: int) -> Any:
    from transformers import Sam2Config, Sam2Model
    from transformers.utils import logging as library_logging

    library_logging.set_verbosity_error()  # it warns that the checkpoint also has the layers for video
    library_logging.disable_progress_bar()
    try:
        config: Any = Sam2Config.from_pretrained(directory)
        config.image_size = size
        config.prompt_encoder_config.image_size = size
        config.vision_config.backbone_feature_sizes = [[size // stride] * 2 for stride in (4, 8, 16)]
        return Sam2Model.from_pretrained(directory, config=config, use_kernels=False).eval()
    except Exception as error:  # its libraries each have their own exceptions
        raise DeformError(f"{directory}: the weights of SAM are damaged, or are not {REPOSITORY}") from error


@lru_cache(maxsize=8 * len(INPUT_SIZES))
def _embed_image(directory: Path, size: int, image_bytes: bytes) -> Any:
    import torch

    from napari_deform.networks.devices import limit_threads

    image = np.frombuffer(image_bytes, np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE, 3)
    normalized = (resize(image, (size, size)).astype(np.float32) - IMAGENET_MEAN) / IMAGENET_STD
    with torch.inference_mode(), limit_threads(1):
        pixels = torch.from_numpy(normalized).permute(2, 0, 1)[None]
        return _load_model(directory, size).get_image_embeddings(pixels)


def _decode_masks(
    model: Any, size: int, embeddings: Any, box: Array | None, points: Array, is_inside: Sequence[bool]
) -> tuple[Array, Array]:
    import torch

    from napari_deform.networks.devices import limit_threads

    # The model takes (x, y), in pixels from the centre of the first.
    prompts = {}
    if box is not None:
        prompts["input_boxes"] = torch.tensor(size * box[:, ::-1] - 0.5).float().reshape(1, 1, 4)
    if len(points):
        prompts["input_points"] = torch.tensor(size * points[:, ::-1] - 0.5).float()[None, None]
        prompts["input_labels"] = torch.tensor(is_inside).long()[None, None]
    with torch.inference_mode(), limit_threads(1):
        outputs = [
            model(image_embeddings=embeddings, multimask_output=is_multiple, **prompts)
            for is_multiple in (False, True)
        ]
        logits = torch.cat([output.pred_masks[0] for output in outputs], 1)
        logits = torch.nn.functional.interpolate(logits, OUTPUT_SIZE, mode="bilinear")
        scores = torch.cat([output.iou_scores[0, 0] for output in outputs])
    return logits[0].numpy(), scores.numpy()
