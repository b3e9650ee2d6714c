"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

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
WeightsKey = Annotated[
    str | None,
    Option(help="Which set of weights to take from a checkpoint, such as state_dict_ema."),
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
    Option(
        "--scheme",
        help="ttq (the default), twn, bitnet, tnn, binary, xnor, ternary2, int4 or int8.",
    ),
]
Activations = Annotated[
    str | None,
    Option(
        help="auto, float, int8, int6, ternary, binary, step or topk:K. By default auto with "
        "--max-size or --max-drop, and else the scheme's."
    ),
]
Keep = Annotated[
    list[str] | None,
    Option(
        metavar="GLOB[=WIDTH]",
        help="Keep these layers at 8 bits, or at this width or in float. Repeatable.",
    ),
]
QuantizeAll = Annotated[
    bool, Option("--quantize-all", help="Apply the scheme to the first and last layers too.")
]
RecipeFile = Annotated[
    Path | None, Option("--recipe", help="A TOML file of choices for each layer.")
]
TargetName = Annotated[
    str,
    Option(
        help="portable, for our kernels; standard, for any ONNX runtime; ort, for onnxruntime's "
        "MatMulNBits; qonnx, for FPGA tools; or c, for microcontrollers."
    ),
]
Packing = Annotated[
    str | None,
    Option(
        help="coded, for the smallest file; or fixed, for a faster load. By default "
        "a size or a budget is coded, and a scheme keeps its own width."
    ),
]
SavePretrained = Annotated[
    Path | None,
    Option(
        metavar="FOLDER", help="Also write a Hugging Face model for transformers.js and Optimum."
    ),
]
Output = Annotated[Path | None, Option("--output", "-o", help="The .onnx or .c file to write.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
