"""Compare what onnxruntime computes with what PyTorch computes, in spite of low-bit noise.

Rounding noise flips a value that lies on a threshold, and later layers amplify the flip, so the
outputs of two correct runs can differ widely. The file is therefore run with each quantizer's input
exposed. PyTorch compares its own value there, then goes on from onnxruntime's. Both sides take the
same decisions, and each stretch between quantizers must match as tightly as a float model would.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor

from quantize_tool.capture.signature import Feed
from quantize_tool.formats.layers import TAP_SUFFIX
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.rewrite import quantize_input
from quantize_tool.graph.walk import Walk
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
    exposed = {}
    for call in calls:
        node = nodes.get(f"{call}{TAP_SUFFIX}") or nodes.get(call)
        if node is None:
            raise ValidationError(f"The file lacks the input quantizer of layer {call}.")
        exposed[call] = node.input[0]
    present = {value.name for value in file.graph.output}
    for name in sorted(set(exposed.values()) - present):
        file.graph.output.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        )
    return exposed


def run_session(session: Any, feed: Feed) -> dict[str, Tensor]:
    results = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    names = [output.name for output in session.get_outputs()]
    return {name: torch.from_numpy(result) for name, result in zip(names, results, strict=True)}


def difference(where: str, expected: Tensor, found: Tensor) -> Difference:
    # A squeeze() in the model drops a batch of one; the file keeps its rank.
    if expected.squeeze().shape != found.squeeze().shape:
        raise ValidationError(
            f"{where} has shape {list(found.shape)} in onnxruntime, "
            f"but {list(expected.shape)} in PyTorch."
        )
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
            found = results[exposed[call]]
            differences.append(difference(f"The input of layer {call}", x, found))
            walk.values[node] = model.quantization.input_quantizer(call)(found.reshape(x.shape))
    return differences + output_differences(walk.outputs, results)


def output_differences(
    expected: Sequence[Tensor], results: Mapping[str, Tensor]
) -> list[Difference]:
    """The model's outputs come first in `results`, and exposed values after them."""
    pairs = zip(expected, results.items(), strict=False)
    return [difference(f"Output '{name}'", expected, found) for expected, (name, found) in pairs]
