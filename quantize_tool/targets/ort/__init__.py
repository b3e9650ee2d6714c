"""The `ort` target: Linear layers of 4 bits or fewer run as onnxruntime's own MatMulNBits."""

from quantize_tool.targets.ort.writing import write

__all__ = ["write"]
