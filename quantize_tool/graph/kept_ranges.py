"""The measured ranges of a model's convolutions, kept while it is unchanged."""

import zlib

import torch

from quantize_tool.graph.model import QuantizedModel

#: By layer name, the least and the greatest value after BatchNorm, before residual and activation.
Ranges = dict[str, tuple[float, float]]


def keep_ranges(model: QuantizedModel, ranges: Ranges) -> None:
    model.quantization.output_ranges = ranges, _checksum(model) if ranges else 0


def kept_ranges(model: QuantizedModel) -> Ranges:
    """The kept ranges, or none once the model has changed, as in the user's own training loop."""
    ranges, checksum = model.quantization.output_ranges
    return ranges if ranges and checksum == _checksum(model) else {}


def _checksum(model: QuantizedModel) -> int:
    checksum = 0
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            checksum = zlib.crc32(tensor.to("cpu", torch.float32).numpy().tobytes(), checksum)
    return checksum
