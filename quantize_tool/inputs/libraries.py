"""Libraries that only some models and data need."""

import importlib
from typing import Any

from quantize_tool.inputs.messages import explained

DOWNLOAD_FIX = "Check the name, any --model-arg, and the network connection."


def import_library(name: str, needed_by: str = "This model") -> Any:
    with explained(f"{needed_by} needs {name}", f"Run `pip install {name}`."):
        return importlib.import_module(name)
