"""Libraries that only some models and data need."""

import importlib
from typing import Any

from quantize_tool.inputs.messages import explained
from quantize_tool.support.options import Option


def import_library(name: str, needed_by: str = "This model") -> Any:
    with explained(f"{needed_by} needs {name}", f"Run `pip install {name}`."):
        return importlib.import_module(name)


def imagenet_names(subset: str, needed_by: str = "This model") -> list[str]:
    """ImageNet's class names, each after the WordNet ID by which its folder is named."""
    info = import_library("timm", needed_by).data.ImageNetInfo(subset)
    return [f"{id_} {info.label_name_to_description(id_)}" for id_ in info.label_names()]


def download_fix() -> str:
    return f"Check the name, any {Option('model_arg')}, and the network connection."
