"""Flags that several commands share, and the reading of their values."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Option

from quantize_tool.support.errors import InputError

Number = TypeVar("Number", int, float)

Definition = Annotated[
    str | None,
    Option(
        "--model",
        metavar="FILE.py:NAME",
        help="The architecture for a state dict: FILE.py:NAME, module:NAME, timm:NAME, "
        "torchvision:NAME or hf:NAME.",
    ),
]
ModelArguments = Annotated[
    list[str] | None,
    Option("--model-arg", metavar="KEY=VALUE", help="A constructor argument. Repeatable."),
]
Trust = Annotated[bool, Option("--trust", help="Allow a file to run code while it loads.")]
InputShapes = Annotated[
    list[str] | None,
    Option(
        "--input-shape", metavar="1,3,224,224", help="With the batch first; once for each input."
    ),
]
SchemeName = Annotated[
    str | None,
    Option("--scheme", help="ttq (the default), twn, bitnet, tnn, binary, xnor or int8."),
]
Activations = Annotated[
    str | None,
    Option(help="float, int8, ternary, binary, step or topk:K. By default the scheme's."),
]
Keep = Annotated[
    list[str] | None,
    Option(metavar="GLOB[=float]", help="Keep these layers at 8 bits, or in float. Repeatable."),
]
QuantizeAll = Annotated[
    bool, Option("--quantize-all", help="Apply the scheme to the first and last layers too.")
]
RecipeFile = Annotated[
    Path | None, Option("--recipe", help="A TOML file of choices for each layer.")
]
Target = Annotated[str, Option(help="portable, or ort for onnxruntime's own MatMulNBits.")]
Output = Annotated[Path | None, Option("--output", "-o", help="The .onnx file to write.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number] | None:
    try:
        return None if text is None else [kind(part) for part in re.split("[,x]", text)]
    except ValueError:
        raise InputError(f"Cannot read {flag} {text}. Give numbers with commas between.") from None


def seconds(text: str) -> float:
    match = re.fullmatch(r"(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.]+)s)?", text)
    try:
        parts = [float(part or 0) for part in match.groups()] if match else [0.0] * 3
    except ValueError:
        parts = [0.0] * 3
    if not any(parts):
        raise InputError(f"Cannot read --time-limit {text}. Give a unit, as in 90s, 10m or 1h30m.")
    return parts[0] * 3600 + parts[1] * 60 + parts[2]
