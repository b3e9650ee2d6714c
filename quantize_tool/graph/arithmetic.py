"""The ways in which a model's convolutions on `int8` and `int6` inputs can round."""

from collections.abc import Mapping
from enum import StrEnum

from quantize_tool.capture.site import Site
from quantize_tool.formats.levels import InputKind
from quantize_tool.graph.plan import Plan
from quantize_tool.schemes.byte_grids import BYTE_KINDS_BY_NAME
from quantize_tool.schemes.presets import FLOAT, is_coarse


class Arithmetic(StrEnum):
    #: As the int8 kernels of ONNX runtimes: inputs, sums and shortcuts are all bytes.
    BYTES = "bytes"
    #: Only inputs are rounded, and the shortcuts that can take the same levels. Thresholds, C
    #: sources and circuits take exact sums.
    LEVELS = "levels"
    #: Only inputs are rounded, as in a checkpoint of version 1.
    INPUTS = "inputs"


def calls_on_bytes(
    sites: Mapping[str, Site], plan: Plan, arithmetic: Arithmetic
) -> dict[str, InputKind]:
    """By call, the bytes that a convolution takes. A rounding before a threshold would flip it."""
    if arithmetic != Arithmetic.BYTES or any(is_coarse(c.activations) for c in plan.values()):
        return {}
    return {
        call: BYTE_KINDS_BY_NAME[config.activations]
        for name, config in plan.items()
        if config.has_integer_inputs and config.scheme != FLOAT and sites[name].kind == "conv"
        for call, layout in sites[name].input_layouts.items()
        if layout.axis == 1  # Not where the weight also serves a Linear.
    }
