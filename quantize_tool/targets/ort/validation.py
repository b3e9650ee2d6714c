"""Validate MatMulNBits, which rounds its inputs to 8 bits, as tightly as a float layer.

The rounding errors of many layers add up to more than a wrong layer may cause. So the whole file is
compared with the rounding switched off, and each product is then run alone with it on, on inputs
that 8 bits hold exactly.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import torch
from onnx import helper

from quantize_tool.runtime.reader import layer_nodes
from quantize_tool.validation import checks
from quantize_tool.validation.checks import ExportedFile, Validation
from quantize_tool.validation.comparison import Difference, difference, run_session

#: onnxruntime has one kernel for a single row and another for several.
_ROWS = (1, 5)
_SMALLEST_BLOCK = 16
_FLOAT32_LEVEL = 1
_NO_GAIN = (
    "The ort target gains nothing, as no Linear layer is below 8 bits. "
    "A portable file can also use the kernel library."
)


def validate_ort(exported: ExportedFile) -> Validation:
    checks.check_stored_layers(exported)
    with (plain := checks.Setting(False, True)).blamed():
        open_session = partial(plain.open, folder=exported.path.parent)
        differences = list(_rounding_differences(exported.file, open_session))
        largest = checks.largest_allowed(differences, "with and without rounding")
    rounds = without_rounding(exported.file)
    found = checks.check_runs(exported, is_edited=rounds)
    largest = max(largest, found.largest_difference)
    return replace(
        found, largest_difference=largest, notes=found.notes + (_NO_GAIN,) * (not rounds)
    )


def without_rounding(file: onnx.ModelProto) -> bool:
    """Make every MatMulNBits compute in float32. True if the file has any."""
    nodes = (n for f in file.functions for n in f.node if n.op_type == "MatMulNBits")
    levels = [a for node in nodes for a in node.attribute if a.name == "accuracy_level"]
    for level in levels:
        level.i = _FLOAT32_LEVEL
    return bool(levels)


def _rounding_differences(
    file: onnx.ModelProto, open_session: Callable[[bytes], Any]
) -> Iterator[Difference]:
    """Rounded against float32, for one layer of each shape and kind of product."""
    generator = torch.Generator().manual_seed(0)
    for layer, length, model in _lone_products(file):
        rounded = open_session(model.SerializeToString())
        without_rounding(model)
        exact = open_session(model.SerializeToString())

        x = torch.randint(-127, 128, (4 * max(_ROWS), length), generator=generator).float()
        x[:, ::_SMALLEST_BLOCK] = 127
        expected = run_session(exact, {"x": x})["y"]
        for rows in _ROWS:
            found = [run_session(rounded, {"x": part})["y"] for part in x.split(rows)]
            yield difference(f"The 8-bit product of layer {layer}", expected, torch.cat(found))


def _lone_products(file: onnx.ModelProto) -> Iterator[tuple[str, int, onnx.ModelProto]]:
    functions = {function.name: function for function in file.functions}
    unpackers = [function for name, function in functions.items() if name.startswith("Codes_")]
    products = {n for n, f in functions.items() if any(x.op_type == "MatMulNBits" for x in f.node)}
    stored = {tensor.name: tensor for tensor in file.graph.initializer}
    seen = set()
    for node in layer_nodes(file):
        function = functions[node.op_type]
        actual = dict(zip(function.input, node.input, strict=False))
        sizes: dict[str, Any] = {a.name: a.i for a in node.attribute if a.name in ("N", "K")}
        for call in function.node:
            if call.op_type not in products or (call.op_type, *sizes.values()) in seen:
                continue
            seen.add((call.op_type, *sizes.values()))
            arrays = [actual[name] for name in call.input[1:]]
            graph = helper.make_graph(
                [
                    helper.make_node(
                        call.op_type, ["x", *arrays], ["y"], domain=call.domain, **sizes
                    )
                ],
                "product",
                [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, sizes["K"]])],
                [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
                [stored[name] for name in arrays],
            )
            model = helper.make_model(
                graph,
                functions=[*unpackers, functions[call.op_type]],
                opset_imports=file.opset_import,
                ir_version=file.ir_version,
            )
            yield node.name, sizes["K"], model
