"""Random packed layers, and ONNX models that hold a single one."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.layers import KERNEL_DOMAIN, OPSET, STANDARD_DOMAIN, PackedLayer
from quantize_tool.formats.levels import INPUT_LEVELS, Quantizer
from quantize_tool.formats.packed_weight import PackedWeight
from quantize_tool.targets.functions import IR_VERSION
from quantize_tool.targets.nodes import NodeWriter


def random_layer(kind, encoding, weight_shape, input_kind="float", seed=0, **fields):
    rng = np.random.default_rng(seed)
    outputs, spatial = weight_shape[0], len(weight_shape) - 2
    codes = rng.choice(CODECS[encoding].levels, weight_shape)
    scale = rng.normal(size=outputs).astype(np.float32)
    chosen = {}
    if kind not in ("Embedding", "Weight"):
        chosen["bias"] = rng.normal(size=outputs).astype(np.float32)
    if kind.startswith("Conv"):
        chosen |= {"strides": (1,) * spatial, "dilations": (1,) * spatial}
        chosen["pads"] = (0,) * 2 * spatial
    if input_kind in ("binary", "ternary"):
        shape = (
            len(INPUT_LEVELS[input_kind]) - 1,
            weight_shape[1] * fields.get("group", 1),
        )
        chosen["thresholds"] = np.sort(rng.normal(0, 0.5, shape).astype(np.float32), axis=0)
        chosen["input_scale"] = np.array(0.7, np.float32)
    elif input_kind == "int6" or (input_kind == "int8" and kind != "Linear"):
        chosen["input_scale"] = np.array(0.02, np.float32)
    scales = (fields.pop(role, scale) for role in ("positive_scale", "negative_scale"))
    weight = PackedWeight.of(CODECS[encoding], codes.astype(np.int8), *scales)
    return PackedLayer("layer", kind, weight, input_kind=input_kind, **chosen | fields)


def with_weight(layer, **changes):
    return replace(layer, weight=replace(layer.weight, **changes))


def random_quantizer(kind, channels, zero_point=0):
    if kind in ("int8", "int6"):
        return Quantizer(kind, zero_point, np.array(0.3, np.float32))
    edges = np.random.default_rng(1).normal(size=(len(INPUT_LEVELS[kind]) - 1, channels))
    return Quantizer(kind, zero_point, thresholds=np.sort(edges.astype(np.float32), axis=0))


def single_layer_model(layer, domain=STANDARD_DOMAIN, is_decoder=False):
    """A ModelProto with the inputs `x` and, if the layer has one, `residual`."""
    shape = ir.Shape([None] * len(layer.weight_shape))
    x_type = ir.DataType.INT64 if layer.kind == "Embedding" else ir.DataType.FLOAT
    x_type = ir.DataType.UINT8 if layer.takes_levels else x_type
    x = ir.val("x", x_type, shape if layer.kind != "Linear" else None)
    added = ir.DataType.UINT8 if layer.takes_levels and layer.residual_scale else ir.DataType.FLOAT
    residual = ir.val("residual", added) if layer.has_residual else None
    inputs = [x, residual] if residual else [x]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="single")
    model = ir.Model(graph, ir_version=IR_VERSION)
    node = NodeWriter(model, is_decoder=is_decoder).node(
        layer, KERNEL_DOMAIN if layer.takes_levels else domain, x, residual
    )
    outputs = [("y", ir.DataType.FLOAT)] * layer.gives_floats + [("levels", ir.DataType.UINT8)]
    for value, (name, dtype) in zip(node.outputs, outputs, strict=False):
        value.name, value.dtype = name, dtype
    graph.append(node)
    graph.outputs.extend(node.outputs)
    return ir.to_proto(model)
