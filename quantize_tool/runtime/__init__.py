"""Run exported files. Nothing here imports torch."""

from quantize_tool.runtime.library import library_path
from quantize_tool.runtime.reader import read_layers
from quantize_tool.runtime.session import open_session

__all__ = ["library_path", "open_session", "read_layers"]
