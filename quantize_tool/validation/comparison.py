"""Compare what onnxruntime computes with what PyTorch computes, in spite of low-bit noise.

Rounding noise flips a value that lies on a threshold, and later layers amplify the flip, so the
outputs of two correct runs can differ widely. The file is therefore run with each quantizer's input
exposed. PyTorch compares its own value there, then goes on from onnxruntime's. Both sides take the
same decisions, and each stretch between quantizers must match as tightly as a float model would.

Where the file passes levels, those are exposed, as bytes with their channels last. PyTorch's value
must then lie among the values that give the file's level, to the same tolerance. A rounding inside
a node cannot be exposed, so a few of the values after it may be off by its step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import arguments, op_name
from quantize_tool.capture.signature import Feed
from quantize_tool.formats.layers import DEQUANTIZE, TAP_SUFFIX
from quantize_tool.formats.levels import BYTE_KINDS, INPUT_LEVELS, NAN_BYTE, Floats
from quantize_tool.graph.byte_roundings import SUM_SUFFIX
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.quantizer_nodes import quantize_input, whole_sum
from quantize_tool.graph.walk import Walk
from quantize_tool.schemes.activations import FrozenInput, InputLayout
from quantize_tool.support.errors import ValidationError

#: A mask's "minus infinity" is often a huge finite number, and would hide every other gap.
_MASKED = 1e30
#: Values compared at a time, since a language model's logits can be as large as its weights.
_PART = 1 << 18
#: Of the values after a hidden rounding, those that may have flipped; and at least this many.
_FLIPPED_SHARE, _FEWEST_FLIPPED = 0.01, 4
#: The steepest slope of an activation, which is that of hardswish.
_STEEPEST = 1.5


@dataclass(frozen=True)
class Difference:
    """The largest gap between two tensors, relative to the largest magnitude in PyTorch's."""

    where: str
    size: float


@dataclass(frozen=True)
class Exposed:
    """What a run of the file shows of the model's quantizers."""

    #: By quantizer, the name of its input or of its levels in the results.
    values: Mapping[str, str]
    #: The quantizers whose levels do not have their channels last.
    channels_first: frozenset[str] = frozenset()
    #: By layer, what counting its bias in whole steps adds to it in the file.
    bias_shifts: Mapping[str, Floats] = field(default_factory=dict)


def expose_inputs(file: onnx.ModelProto, calls: Sequence[str]) -> Exposed:
    """Add each quantizer's input to the graph's outputs."""
    nodes = {node.name: node for node in file.graph.node}
    exposed, types, channels_first = {}, {}, set()
    for call in calls:
        node = nodes.get(f"{call}{TAP_SUFFIX}") or nodes.get(call)
        if node is None and call.endswith(SUM_SUFFIX):
            continue
        if node is None:
            raise ValidationError(f"The file lacks the input quantizer of layer {call}.")
        exposed[call] = node.input[0]
        reads_bytes = node.op_type in (DEQUANTIZE, "DequantizeLinear")
        if reads_bytes and not any(a.name == "axis" and a.i == -1 for a in node.attribute):
            channels_first.add(call)
        takes_levels = reads_bytes or node.op_type.startswith(("LevelsTo", "BytesTo"))
        types[node.input[0]] = onnx.TensorProto.UINT8 if takes_levels else onnx.TensorProto.FLOAT
    present = {value.name for value in file.graph.output}
    for name in sorted(set(exposed.values()) - present):
        file.graph.output.append(onnx.helper.make_tensor_value_info(name, types[name], None))
    return Exposed(exposed, frozenset(channels_first))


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
    nearest = x.clamp(least, most)
    if frozen.kind not in BYTE_KINDS:
        nearest.masked_fill_(found == NAN_BYTE, torch.nan)
    return nearest, value


def _without_flips(expected: Tensor, found: Tensor, slack: float) -> Tensor:
    """`found`, less the gaps that a hidden rounding explains, if those are as rare as flips are."""
    gaps = (expected - found).abs()
    flipped = (gaps > 0.1 * slack) & (gaps <= slack)
    is_rare = int(flipped.sum()) <= max(_FLIPPED_SHARE * gaps.numel(), _FEWEST_FLIPPED)
    return expected.where(gaps <= slack, found) if is_rare else found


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


def _attention_noise(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> float:
    """How far the last bit of a float32 score can move the result. DETR's first scores are huge."""
    if not (query.numel() and key.numel()):
        return 0
    largest = query.norm(dim=-1).max() * key.norm(dim=-1).max() * (scale or key.shape[-1] ** -0.5)
    return float(torch.finfo(torch.float32).eps * largest * value.abs().max())


@torch.no_grad()
def replay(
    model: QuantizedModel, feed: Feed, results: Mapping[str, Tensor], exposed: Exposed
) -> list[Difference]:
    """The difference at each quantizer's input and at each output, in graph order."""
    walk = Walk(model, {name: tensor.clone() for name, tensor in feed.items()})
    differences = []
    #: By node, how far the hidden roundings before it may have moved a value.
    slack: dict[fx.Node, float] = {}
    for node in walk:
        slack[node] = sum(slack.get(source, 0) for source in node.all_input_nodes)
        if op_name(node) == "scaled_dot_product_attention":
            query, key, value = walk.value(node.args[:3])
            slack[node] += _attention_noise(query, key, value, arguments(node).get("scale"))
        if node.target is whole_sum:  # What it was settled with may be out of date.
            _, call, total = walk.value(node.args)
            shift = torch.tensor(exposed.bias_shifts.get(call, 0.0))
            walk.values[node] = total + shift.view(-1, *[1] * (total.ndim - 2))
        if node.target is not quantize_input:
            continue
        _, call, x = walk.value(node.args)
        quantizer = model.quantization.input_quantizer(call)
        where, frozen = f"The input of layer {call}", quantizer.freeze()
        if call not in exposed.values:
            slack[node] += _STEEPEST * float(quantizer.get_buffer("scale"))
            continue
        found = results[exposed.values[call]]
        if frozen and found.dtype == torch.uint8:
            if call not in exposed.channels_first:
                found = found.movedim(-1, quantizer.layout.axis)
            found = with_shape(where, x, found)
            found, walk.values[node] = _nearest_with_levels(x, found, frozen, quantizer.layout)
        else:
            walk.values[node] = quantizer(found := with_shape(where, x, found))
        if allowed := slack.pop(node):
            found = _without_flips(x, found, allowed)
        differences.append(difference(where, x, found))
    return differences + output_differences(walk.outputs, results)


def output_differences(
    expected: Sequence[Tensor], results: Mapping[str, Tensor]
) -> list[Difference]:
    """The model's outputs come first in `results`, and exposed values after them."""
    pairs = zip(expected, results.items(), strict=False)
    return [difference(f"Output '{name}'", expected, found) for expected, (name, found) in pairs]
