"""The steps of an export for `standard`."""

from quantize_tool.targets.adjusting import within_relu6
from quantize_tool.targets.onnx_target import OnnxTarget
from quantize_tool.targets.packing import PACKINGS
from quantize_tool.targets.standard.adjusting import with_int8_ratios, with_seven_bits
from quantize_tool.targets.standard.layers import room_to_grow, write
from quantize_tool.targets.standard.validation import validate_standard

TARGET = OnnxTarget(
    "standard",
    adjustments=(within_relu6, with_int8_ratios, with_seven_bits),
    write=write,
    packings=PACKINGS,
    check=validate_standard,
    room_to_grow=room_to_grow,
    needs_ranges=True,
    suits_int8_kernels=True,
)
