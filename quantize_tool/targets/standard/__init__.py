"""The `standard` target: default operators alone, in the QDQ form that runtimes fuse to int8."""

from quantize_tool.targets.standard.layers import room_to_grow, write

__all__ = ["room_to_grow", "write"]
