"""The default target: our own node for each layer, which any onnxruntime can run."""

from quantize_tool.targets.portable.writing import write

__all__ = ["write"]
