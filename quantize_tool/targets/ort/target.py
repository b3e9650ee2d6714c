"""The steps of an export for `ort`."""

from quantize_tool.targets.onnx_target import OnnxTarget
from quantize_tool.targets.ort.validation import validate_ort
from quantize_tool.targets.ort.writing import write

TARGET = OnnxTarget("ort", write=write, check=validate_ort, labels_exports=False)
