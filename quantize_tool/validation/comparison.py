"""Compare what onnxruntime computes with what PyTorch computes, in spite of low-bit noise.

Rounding noise flips a value that lies on a threshold, and later layers amplify the flip, so the
outputs of two correct runs can differ widely. The file is therefore run with each quantizer's input
exposed. PyTorch compares its own value there, then goes on from onnxruntime's. Both sides take the
same decisions, and each stretch between quantizers must match as tightly as a float model would.

Where the file passes levels, those are exposed, as bytes with their channels last. PyTorch's value
must then lie among the values that give the file's level, to the same tolerance.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.formats.layers import TAP_SUFFIX
from quantize_tool.formats.levels import INPUT_LEVELS, NAN_BYTE
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.rewrite import quantize_input
from quantize_tool.graph.walk import Walk
from quantize_tool.schemes.activations import FrozenInput, InputLayout
from quantize_tool.support.errors import ValidationError

#: A mask's "minus infinity" is often a huge finite number, and would hide every other gap.
_MASKED = 1e30
#: Values compared at a time, since a language model's logits can be as large as its weights.
_PART = 1 << 18


@dataclass(frozen=True)
class Difference:
    """The largest gap between two tensors, relative to the largest magnitude in PyTorch's."""

    where: str
    size: float


def expose_inputs(file: onnx.ModelProto, calls: Sequence[str]) -> dict[str, str]:
    """Add each quantizer's input to the graph's outputs; return the value names by call."""
    nodes = {node.name: node for node in file.graph.node}
    exposed, types = {}, {}
    for call in calls:
        node = nodes.get(f"{call}{TAP_SUFFIX}") or nodes.get(call)
        if node is None:
            raise ValidationError(f"The file lacks the input quantizer of layer {call}.")
        exposed[call] = node.input[0]
        takes_levels = node.op_type.startswith("LevelsTo")
        types[node.input[0]] = onnx.TensorProto.UINT8 if takes_levels else onnx.TensorProto.FLOAT
    present = {value.name for value in file.graph.output}
    for name in sorted(set(exposed.values()) - present):
        file.graph.output.append(onnx.helper.make_tensor_value_info(name, types[name], None))
    return exposed


def run_session(session: Any, feed: Feed) -> dict[str, Tensor]:
    results = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    names = [output.name for output in session.get_outputs()]
    return {name: torch.from_numpy(result) for name, result in zip(names, results, strict=True)}


def with_shape(where: str, expected: Tensor, found: Tensor) -> Tensor:
    # A squeeze() in the model drops a batch of one; the file keeps its rank.
    if expected.squeeze().shape != found.squeeze().shape:
        raise ValidationError(
            f"{where} has shape {list(found.shape)} in the file, "
            f"but {list(expected.shape)} in PyTorch."
        )
    return found.reshape(expected.shape)


def _nearest_with_levels(
    x: Tensor, found: Tensor, frozen: FrozenInput, layout: InputLayout
) -> tuple[Tensor, Tensor]:
    """The values nearest to `x` that give the bytes `found`, and what those bytes stand for."""
    assert frozen.scale is not None
    levels, byte = INPUT_LEVELS[frozen.kind], found.float()
    value = (byte + (levels[0] - frozen.zero_point)) * frozen.scale
    if frozen.thresholds is None:
        least, most = value - frozen.scale / 2, value + frozen.scale / 2
    else:
        lower, upper = (layout.along_channels(frozen.thresholds[row], x) for row in (0, -1))
        least, most = lower.where(byte == 1, upper), upper.where(byte == 1, lower)
    least = least.masked_fill(byte == 0, -torch.inf)
    most = most.masked_fill(byte == levels[-1] - levels[0], torch.inf)
    return x.clamp(least, most).masked_fill_(found == NAN_BYTE, torch.nan), value


def difference(where: str, expected: Tensor, found: Tensor) -> Difference:
    found = with_shape(where, expected, found)
    gap = peak = 0.0
    parts = (
        tensor.flatten().split(_PART) if tensor.numel() else () for tensor in (expected, found)
    )
    for expected, found in zip(*parts, strict=True):
        expected, found = expected.float(), found.float()
        if expected.isnan().any():
            raise ValidationError(f"{where} is NaN in PyTorch itself, so nothing can be compared.")
        gaps = torch.where(expected == found, 0, expected - found).abs_()
        gap = max(gap, float(gaps.nan_to_num_(torch.inf, torch.inf).max()))
        magnitudes = expected.abs()
        peak = max(peak, float(magnitudes.masked_fill_(magnitudes > _MASKED, 0).max()))
    return Difference(where, gap / max(peak, 1e-30))


@torch.no_grad()
def replay(
    model: QuantizedModel, feed: Feed, results: Mapping[str, Tensor], exposed: Mapping[str, str]
) -> list[Difference]:
    """The difference at each quantizer's input and at each output, in graph order."""
    walk = Walk(model, {name: tensor.clone() for name, tensor in feed.items()})
    differences = []
    for node in walk:
        if node.target is quantize_input:
            _, call, x = walk.value(node.args)
            found, quantizer = results[exposed[call]], model.quantization.input_quantizer(call)
            where, frozen = f"The input of layer {call}", quantizer.freeze()
            if frozen and found.dtype == torch.uint8:
                found = with_shape(where, x, found.movedim(-1, quantizer.layout.axis))
                found, walk.values[node] = _nearest_with_levels(x, found, frozen, quantizer.layout)
            else:
                walk.values[node] = quantizer(with_shape(where, x, found))
            differences.append(difference(where, x, found))
    return differences + output_differences(walk.outputs, results)


def output_differences(
    expected: Sequence[Tensor], results: Mapping[str, Tensor]
) -> list[Difference]:
    """The model's outputs come first in `results`, and exposed values after them."""
    pairs = zip(expected, results.items(), strict=False)
    return [difference(f"Output '{name}'", expected, found) for expected, (name, found) in pairs]
