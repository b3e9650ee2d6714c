"""A Hugging Face model's own image processor, and a description of what it does.

Each processor reads the same config fields in its own way. So it is shown test images, and the
description that the ONNX file publishes is measured from what it returns.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from quantize_tool.inputs.datasets.image_files import MODES, preprocessed
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.vision_libraries import timm_preprocessing
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.errors import first_line
from quantize_tool.support.options import Option

_Apply = Callable[[Image.Image], Tensor]
_LEVELS = 256
#: In grey levels. Resampling filters differ by less, and a misplaced crop by more.
_TOLERANCE = 3
#: Stands in where a processor sets no bound on the longer side.
_LONGEST_TO_SHORTEST = 4


def image_preprocessing(
    name: str, config: Any, processor: Any, *, trust: bool, notify: Notify
) -> tuple[ImagePreprocessing, Any]:
    """The description, and the processor: the given one, else that of `name`, else None."""
    side = getattr(config, "image_size", None)
    sides = [side] if isinstance(side, int) else side
    size = (sides[0], sides[-1]) if sides else None
    plain = ImagePreprocessing(size, channels=getattr(config, "num_channels", 3))
    try:
        if processor is None:
            processors = import_library("transformers").AutoImageProcessor
            processor = processors.from_pretrained(name, trust_remote_code=trust)
        if hasattr(processor, "data_config"):
            return timm_preprocessing(processor.data_config), None
        plain = replace(
            plain,
            interpolation=_filter_name(getattr(processor, "resample", None)),
            masks_count_from_one=bool(getattr(processor, "do_reduce_labels", False)),
        )
        measured = _measured(partial(_processed, processor), plain)
        return _with_own_proportions(measured, processor), processor
    except Exception as error:  # Pixel values from an .npz file need no processor.
        notify(
            f"{name or 'The model'} has no usable image processor ({first_line(error)[:160]}), so "
            f"images are only scaled to 0..1. {Option('resize')}, {Option('mean')} and "
            f"{Option('std')} set the rest."
        )
        return plain, None


def box_decoder(module: Any, processor: Any) -> Callable[[Any, tuple[int, int]], Any] | None:
    """A detector's own way from its outputs, and the size of its input, to boxes of any score."""
    is_detector = type(module).__name__.endswith("ForObjectDetection") and _decodes_boxes(processor)
    if not (is_detector and module.config.return_dict):
        return None
    return lambda outputs, size: processor.post_process_object_detection(
        outputs, threshold=0.0, target_sizes=[size] * len(outputs.logits)
    )


def _decodes_boxes(processor: Any) -> bool:
    return hasattr(processor, "post_process_object_detection")


def _with_own_proportions(measured: ImagePreprocessing, processor: Any) -> ImagePreprocessing:
    """A detector's images are not stretched to one size, which would change what it finds."""
    if not (_decodes_boxes(processor) and measured.library and measured.library.size_varies):
        return measured
    size = processor.size
    shorter = size.get("shortest_edge") or size.get("max_height")
    longer = size.get("longest_edge") or size.get("max_width") or _LONGEST_TO_SHORTEST * shorter
    within = replace(measured, size=(shorter, longer), crop_ratio=None, fit="within")
    return within.done_by(measured.library.apply)


def _processed(processor: Any, image: Image.Image) -> Tensor:
    (pixels,) = processor(images=image, return_tensors="pt")["pixel_values"]
    if pixels.dim() != 3:
        raise ValueError("it does not turn one image into one image")
    return torch.as_tensor(pixels).float()


def _filter_name(resample: Any) -> str:
    value = getattr(resample, "value", resample)
    name = Image.Resampling(value).name if isinstance(value, int) else str(value).upper()
    return name.lower() if name in Image.Resampling.__members__ else "bilinear"


def _measured(apply: _Apply, plain: ImagePreprocessing) -> ImagePreprocessing:
    mode = MODES[plain.channels or 3]
    black, white, red = (
        apply(Image.new("RGB", (side, side), colour).convert(mode))
        for side, colour in ((_LEVELS, "black"), (2 * _LEVELS, "white"), (_LEVELS, "red"))
    )
    std = 1 / (_centre(white) - _centre(black))
    mean = -_centre(black) * std
    redness = _centre(red) * std + mean
    colours = replace(plain, mean=_rounded(mean), std=_rounded(std), bgr=bool(redness[-1] > 0.9))
    if black.shape != white.shape:  # It leaves images at their size.
        return colours
    height, width = black.shape[1:]
    square = replace(colours, size=(height, width))
    # Twice as wide as high, with a brightness that tells each pixel's row, or else its column.
    rows, columns = np.indices((_LEVELS, 2 * _LEVELS))
    ramps = [Image.fromarray(each.astype(np.uint8)).convert(mode) for each in (rows, columns // 2)]
    down, across = ((apply(ramp)[0] * std[0] + mean[0]) * 255 for ramp in ramps)
    if down.shape != (height, width):
        return replace(square, crop_ratio=1.0).done_by(apply, size_varies=True)
    ratio = min(height / _scaled_side(down[:, width // 2]), 1.0)
    ratio = 1.0 if ratio > 1 - 1.5 / height else ratio

    def error(described: ImagePreprocessing) -> float:
        ours = ((preprocessed(ramp, described)[0] * std[0] + mean[0]) * 255 for ramp in ramps)
        return max(float((a - b).abs().mean()) for a, b in zip(ours, (down, across), strict=True))

    candidates = (
        square,
        replace(square, crop_ratio=ratio),
        replace(square, crop_ratio=ratio, fit="stretch"),
    )
    best = min(candidates, key=error)
    is_exact = error(best) < _TOLERANCE
    return (best if is_exact else square).done_by(apply, is_exact=is_exact)


def _centre(pixels: Tensor) -> Tensor:
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") + 0.0 for value in values.round(decimals=9).tolist())


def _scaled_side(ramp: Tensor) -> int:
    """How many pixels the whole ramp took before it was cropped."""
    slope = np.polyfit(np.arange(len(ramp) - 2), ramp[1:-1].numpy(), 1)[0]
    return round(_LEVELS / float(slope)) if slope > 0.2 * _LEVELS / len(ramp) else len(ramp)
