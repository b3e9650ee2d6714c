"""The steps of an export for `qonnx`."""

from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.targets.adjusting import with_whole_ratios, within_relu6
from quantize_tool.targets.exact_sums import with_exact_sums
from quantize_tool.targets.onnx_target import OnnxTarget
from quantize_tool.targets.qonnx.layers import fix_shapes, write
from quantize_tool.targets.qonnx.plan import with_fixed_ranges
from quantize_tool.targets.qonnx.validation import validate_qonnx

TARGET = OnnxTarget(
    "qonnx",
    plan_rules=(with_fixed_ranges,),
    arithmetic=Arithmetic.LEVELS,
    adjustments=(with_exact_sums, within_relu6, with_whole_ratios),
    write=write,
    fix_shapes=fix_shapes,
    check=validate_qonnx,
    is_for_a_runtime=False,
    packs_weights=False,
    fast_activations=(),
)
