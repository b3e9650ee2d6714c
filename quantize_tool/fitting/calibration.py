"""Fit a quantized model to the float one, layer by layer and without gradients.

Both models walk the same batches in step. At each layer the quantized model's real inputs, with
all the errors made so far, are fitted to the float model's outputs.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import arguments, example_shape, op_name
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.sites import Call
from quantize_tool.fitting.norms import Moments
from quantize_tool.fitting.patches import patches
from quantize_tool.fitting.rounding import fit_layer
from quantize_tool.graph.architecture import tracked_norms, widest_input
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.rewrite import quantize_input
from quantize_tool.graph.walk import Walk
from quantize_tool.support.listener import Listener

#: Beyond this row length the Gram matrix costs more time and memory than the fit is worth.
_LONGEST_ROW = 8192
_PATCHES = 16384


def calibration_rows(model: QuantizedModel) -> int:
    """As many as keep one layer's inputs near 128 MB."""
    return int(min(512, max(8, (1 << 25) / widest_input(model))))


class _Lockstep:
    """One model on several batches, stopped before the same node in each."""

    def __init__(self, model: QuantizedModel, feeds: Sequence[Feed]) -> None:
        self.walks = [Walk(model, {name: x.clone() for name, x in feed.items()}) for feed in feeds]
        self.nodes: Iterator[fx.Node] = (nodes[0] for nodes in zip(*self.walks, strict=True))

    def advance_to(self, name: str) -> fx.Node:
        return next(node for node in self.nodes if node.name == name)

    def values(self, argument: Any) -> list[Any]:
        return [walk.value(argument) for walk in self.walks]


@torch.no_grad()
def calibrate(
    model: QuantizedModel,
    reference: QuantizedModel,
    feeds: Sequence[Feed],
    listener: Listener,
    deadline: float = float("inf"),
) -> None:
    """Both models must be in eval mode. Layers reached after `deadline` keep plain rounding."""
    quantization = model.quantization
    student, teacher = _Lockstep(model, feeds), _Lockstep(reference, feeds)
    calls = quantization.eval_graph.calls
    uses = Counter(call.site for call in calls)
    layers = {c.node: c for c in calls if c.role.kind in ("linear", "conv") and c.role.input}
    norms, seen_statistics = set(tracked_norms(model)), set()
    numbers = {node: number for number, node in enumerate(layers)}
    hurried = False
    for node in student.nodes:
        if node.target is quantize_input:
            call = str(node.args[1])
            quantizer = quantization.input_quantizer(call)
            rows = torch.cat([quantizer.layout.sample(x) for x in student.values(node.args[2])])
            quantizer.fit(rows, call in quantization.eval_graph.rectifying)
        elif node in layers and uses[layers[node].site] == 1:
            listener.progress("Calibrating", numbers[node] / len(layers))
            twin = teacher.advance_to(node.name)
            hurried = hurried or time.monotonic() > deadline
            if not hurried:
                _round_layer(model, layers[node], student, teacher, twin)
            _correct_bias(layers[node], student, teacher, twin)
        elif node in norms and arguments(node)["running_mean"] not in seen_statistics:
            seen_statistics.add(arguments(node)["running_mean"])
            _correct_norm(node, student, teacher, teacher.advance_to(node.name))
    if hurried:
        listener.note("The time limit cut calibration short; the last layers are plainly rounded.")
    listener.progress("Calibrating", 1)


def _own_bias(call: Call) -> fx.Node | None:
    named = arguments(call.node)
    bias = named.get("self" if op_name(call.node) == "addmm" else "bias")
    if not isinstance(bias, fx.Node) or bias.op != "placeholder":
        return None
    return bias if len(bias.users) == len(example_shape(bias)) == 1 else None


def _feeds_norm(call: Call) -> bool:
    return all(op_name(user) == "batch_norm" for user in call.node.users)


def _round_layer(
    model: QuantizedModel, call: Call, student: _Lockstep, teacher: _Lockstep, twin: fx.Node
) -> None:
    quantization, site = model.quantization, model.quantization.capture.sites[call.site]
    if site.name not in quantization.quantized_sites or call.name not in site.input_layouts:
        return
    quantizer, shape = quantization.weight_quantizer(site.name), example_shape(call.operand)
    is_whole = shape in (site.shape, site.shape[::-1]) and site.channel_axis is not None
    is_trained = site.parameter in quantization.capture.own_quantizers
    if quantizer.tracking or site.computed or is_trained or not is_whole:
        return
    if site.size // site.channels > _LONGEST_ROW:
        return
    named, most = arguments(call.node), _PATCHES // len(student.walks)
    quantized, exact = (
        torch.cat(
            [
                patches(x, shape, named, most)
                for x in side.values(arguments(n)[call.role.input or ""])
            ],
            1,
        )
        for side, n in ((student, call.node), (teacher, twin))
    )
    if _feeds_norm(call) or _own_bias(call):
        # The mean error is corrected for free afterwards, so spend no codes on it.
        quantized, exact = (x - x.mean(1, keepdim=True) for x in (quantized, exact))
    rows = quantized.shape[1]
    gram, cross = (x.transpose(1, 2) @ quantized / rows for x in (quantized, exact))
    weight = state_of(model)[site.parameter]
    weight.copy_(
        site.from_rows(fit_layer(quantizer, site.as_rows(weight).contiguous(), gram, cross, rows))
    )


def _correct_bias(call: Call, student: _Lockstep, teacher: _Lockstep, twin: fx.Node) -> None:
    bias = _own_bias(call)
    if bias is None or _feeds_norm(call):
        return
    axis = -len(example_shape(call.operand)) + 1
    found = Moments.of(student.values(call.node), axis)
    expected = Moments.of([walk.result(twin) for walk in teacher.walks], axis)
    student.values(bias)[0] += expected.mean - found.mean


def _correct_norm(node: fx.Node, student: _Lockstep, teacher: _Lockstep, twin: fx.Node) -> None:
    """Make the layer's output match the float one in mean and spread.

    Unlike a fresh estimate, this holds even if the batches are few or unlike the training data.
    """

    def look(side: _Lockstep, norm: fx.Node) -> tuple[Moments, Tensor, Tensor]:
        named = arguments(norm)
        mean, variance = side.values((named["running_mean"], named["running_var"]))[0]
        return Moments.of(side.values(named["input"]), 1), mean, variance

    found, mean, variance = look(student, node)
    expected, float_mean, float_variance = look(teacher, twin)
    eps = arguments(node)["eps"]
    ratio = ((found.variance + eps) / (expected.variance + eps)).sqrt()
    mean.copy_(found.mean - (expected.mean - float_mean) * ratio)
    variance.copy_(((float_variance + eps) * ratio**2 - eps).clamp(min=0))
