"""Turn a trained float PyTorch model into a small, fast ternary or binary ONNX file.

Names load on first use, so that importing the package, or only running files, needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from quantize_tool.support.errors import InputError, QuantizeError, ValidationError
from quantize_tool.support.listener import Listener

if TYPE_CHECKING:
    from quantize_tool import nn, runtime
    from quantize_tool.api.checkpoints import load, save
    from quantize_tool.api.converting import convert
    from quantize_tool.api.exporting import export, validate
    from quantize_tool.api.finetuning import finetune
    from quantize_tool.api.generating import generate
    from quantize_tool.api.gradient_check import check_gradients
    from quantize_tool.api.pretrained import save_pretrained
    from quantize_tool.api.quantize import quantize
    from quantize_tool.graph.model import QuantizedModel
    from quantize_tool.report.layers import summary
    from quantize_tool.report.outcome import Outcome
    from quantize_tool.runtime import open_session, read_layers
    from quantize_tool.schemes.presets import Scheme
    from quantize_tool.schemes.recipe import Recipe
    from quantize_tool.schemes.weights import WeightQuantizer

__all__ = [
    "InputError",
    "Listener",
    "Outcome",
    "QuantizeError",
    "QuantizedModel",
    "Recipe",
    "Scheme",
    "ValidationError",
    "WeightQuantizer",
    "check_gradients",
    "convert",
    "export",
    "finetune",
    "generate",
    "load",
    "nn",
    "open_session",
    "quantize",
    "read_layers",
    "runtime",
    "save",
    "save_pretrained",
    "summary",
    "validate",
]

_HOMES = {
    "Outcome": "report.outcome",
    "QuantizedModel": "graph.model",
    "Recipe": "schemes.recipe",
    "Scheme": "schemes.presets",
    "WeightQuantizer": "schemes.weights",
    "check_gradients": "api.gradient_check",
    "convert": "api.converting",
    "export": "api.exporting",
    "finetune": "api.finetuning",
    "generate": "api.generating",
    "load": "api.checkpoints",
    "open_session": "runtime",
    "quantize": "api.quantize",
    "read_layers": "runtime",
    "save": "api.checkpoints",
    "save_pretrained": "api.pretrained",
    "summary": "report.layers",
    "validate": "api.exporting",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "runtime"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
