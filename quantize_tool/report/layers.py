"""What became of each layer of a converted model."""

from dataclasses import dataclass, field

import torch
from rich.console import Group, RenderableType
from torch import Tensor

from quantize_tool.capture.nodes import op_name
from quantize_tool.formats.codecs.codec import Width
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.walk import latent_weights
from quantize_tool.report.tables import line, plain_text, table
from quantize_tool.report.wording import size_text
from quantize_tool.schemes.presets import CODED, FLOAT
from quantize_tool.search.widths import layer_bytes, sizes_on_offer
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

#: What a file holds beside tensors, read off real exports: the functions for each kind of weights
#: and of quantized input, and each node with its names.
_WEIGHT_KIND_BYTES, _INPUT_KIND_BYTES, _NODE_BYTES = 2600, 700, 400
#: The functions that all kinds of quantized input share.
_INPUT_BYTES = 3600


@dataclass(frozen=True)
class LayerSummary:
    name: str
    #: A scheme's name, "int8" or "float".
    scheme: str
    activations: str
    #: Why the layer does not follow the chosen scheme; empty if it does.
    reason: str
    weights: int
    #: The share of codes that are zero; None for a float layer.
    zeros: float | None
    #: Codes, scales and bias as stored.
    bytes: int


@dataclass(frozen=True)
class Summary:
    """Printing it gives a table."""

    layers: tuple[LayerSummary, ...]
    float_bytes: int
    #: An estimate of the exported file's size.
    predicted_bytes: int
    #: Parameters that no gradient reaches.
    unreached: tuple[str, ...]
    notes: tuple[str, ...]
    #: By width: the estimated size with every layer that is free to change at that width.
    sizes: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:

        return plain_text(plan_view(self))


def summary(model: QuantizedModel) -> Summary:
    """Each layer's scheme or why it was left, its weights, share of zeros and bytes.

    Args:
        model: The result of `convert`, `load` or `quantize`.

    Example:
        >>> [layer.scheme for layer in qt.summary(qt.convert(model, (x,))).layers]
        ['int8', 'ttq', 'int8']
    """
    if not isinstance(model, QuantizedModel):
        raise InputError("Only a converted model has a summary. Call convert first.")
    return summarise(model)


@torch.no_grad()
def summarise(model: QuantizedModel) -> Summary:
    """`summary`, with notes that name flags."""
    quantization, captured = model.quantization, model.quantization.capture
    measured = {
        name: _zeros_and_bytes(model, name, weight) for name, weight in latent_weights(model)
    }
    layers = []
    for name, choice in quantization.plan.items():
        site = captured.sites[name]
        zeros, size = measured.get(name, (None, layer_bytes(site, choice)))
        scheme = CODED if choice.error else choice.scheme
        layers.append(
            LayerSummary(name, scheme, choice.activations, choice.reason, site.size, zeros, size)
        )
    for name, (count, reason) in captured.left_alone.items():
        if name not in quantization.plan:
            layers.append(LayerSummary(name, FLOAT, FLOAT, reason, count, None, 4 * count))
    state, trace = state_of(model), quantization.eval_graph.trace
    packed = {captured.sites[name].parameter for name in measured}
    fused = {call.node for call in quantization.eval_graph.calls if call.site in measured}
    used = {n: node for node, n in trace.state_nodes.items() if node.users}
    loose = [
        name
        for name, node in used.items()
        if name not in packed
        and not all(user in fused or op_name(user) == "batch_norm" for user in node.users)
    ]
    stored = sum(layer.bytes for layer in layers if layer.name in measured)
    stored += sum(state[name].nbytes for name in loose)
    encodings = {quantization.weight_quantizer(name).encoding for name in measured}
    input_kinds = {layer.activations for layer in layers} - {FLOAT}
    functions = _WEIGHT_KIND_BYTES * len(encodings) + _INPUT_KIND_BYTES * len(input_kinds)
    functions += _INPUT_BYTES * bool(input_kinds)
    notes = list(captured.notes)
    if encodings <= {"int8"}:
        notes.append(
            f"No layer is below 8 bits. {Option('quantize_all', True)} includes the first and the "
            "last."
        )
    predicted = stored + functions + _NODE_BYTES * len(fused)
    return Summary(
        tuple(layers),
        sum(state[name].nbytes for name in used),
        predicted,
        captured.unreached,
        tuple(notes),
        {} if CODED in encodings else sizes_on_offer(captured.sites, quantization.plan, predicted),
    )


def _zeros_and_bytes(model: QuantizedModel, name: str, weight: Tensor) -> tuple[float, int]:
    quantization = model.quantization
    quantizer, site = quantization.weight_quantizer(name), quantization.sites[name]
    codes, size = quantizer.freeze(weight).codes, layer_bytes(site, quantization.plan[name])
    if not isinstance(quantizer.codec, Width):
        halves = 1 + (site.kind in ("conv", "linear"))
        size = quantizer.codec.pack(codes.cpu().numpy()).nbytes + 2 * halves * len(codes)
    return 1 - int(codes.count_nonzero()) / codes.numel(), size


LAYER_COLUMNS = ("Layer", "Scheme", "Input", "Weights", "Zeros", "Bytes", "Why")


def layer_cells(layer: LayerSummary) -> tuple[str, ...]:
    zeros = "" if layer.zeros is None else f"{layer.zeros:.0%}"
    counts = f"{layer.weights:,}", zeros, f"{layer.bytes:,}"
    return layer.name, layer.scheme, layer.activations, *counts, layer.reason


def plan_view(summary: Summary) -> RenderableType:
    ratio = summary.float_bytes / summary.predicted_bytes
    lines = [
        f"Predicted size: {size_text(summary.predicted_bytes)}, from "
        f"{size_text(summary.float_bytes)} in float ({ratio:.1f}x smaller)."
    ]
    if len(set(summary.sizes.values())) > 1:
        sizes = (
            f"{width} {size_text(size)} ({summary.float_bytes / size:.1f}x)"
            for width, size in summary.sizes.items()
        )
        lines.append(f"Sizes on offer, and any between them: {', '.join(sizes)}.")
    if summary.unreached:
        lines.append(f"No gradient reaches: {', '.join(summary.unreached)}.")
    layers = table(LAYER_COLUMNS, map(layer_cells, summary.layers))
    return Group(layers, *map(line, [*lines, *summary.notes]))
