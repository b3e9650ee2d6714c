"""Where a model comes from, and what loading it gives."""

import ast
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from quantize_tool.inputs.models.sentence_head import SentenceHead
from quantize_tool.inputs.models.sentence_settings import SentenceSettings
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_LOWER_CASE_LITERALS = {"true": True, "false": False, "null": None}
#: torchvision's published weights for these need an option that no state dict records.
TRANSFORM_THEIR_INPUT = ("inception_v3", "googlenet")


@dataclass(frozen=True)
class ModelSource:
    """Enough to build the model again. Checkpoints store it as JSON."""

    #: A file, a Hugging Face folder, or timm:NAME, torchvision:NAME or hf:NAME.
    path: str
    #: FILE.py:NAME, module:NAME or a library's name as above: the architecture for `path`.
    definition: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    #: The key or prefix of the weights to take, in a checkpoint with several sets.
    weights_key: str | None = None

    @classmethod
    def from_json(cls, stored: Any, checkpoint: str) -> "ModelSource":
        match stored:
            case {"path": str(path), "definition": str() | None as code, "arguments": dict(given)}:
                name = (code or "").lower().removeprefix("torchvision:")
                if "weights_key" not in stored and name in TRANSFORM_THEIR_INPUT:
                    given = {"transform_input": False} | given  # As the first release built them.
                key = stored.get("weights_key")
                return cls(path, code, given, key if isinstance(key, str) else None)
        raise InputError(f"The record of the model in {checkpoint} is damaged. Save it again.")


def names_library_model(spec: str) -> bool:
    return spec.startswith(("timm:", "torchvision:", "hf:"))


@dataclass
class LoadedModel:
    #: On the CPU, in float32, and in eval mode where the mode can be set.
    module: nn.Module
    #: For naming outputs.
    stem: str = "model"
    #: Where outputs go by default.
    folder: Path = field(default_factory=Path)
    #: Every file that was read, so that none is overwritten.
    files: tuple[Path, ...] = ()
    example: Batch | None = None
    preprocessing: ImagePreprocessing | None = None
    #: The Hugging Face processor that `preprocessing` describes.
    image_processor: Any | None = None
    tokenizer: Any | None = None
    #: Turns an encoder-decoder's token IDs into those of its decoder.
    decoder_inputs: Callable[[Tensor], Tensor] | None = None
    #: A Hugging Face model's own reader of waveforms.
    feature_extractor: Any | None = None
    class_names: list[str] | None = None
    #: The task that the model's own config states, by its name in `task`.
    task_hint: str | None = None
    #: What sentence-transformers applies to the token embeddings that `module` gives.
    sentence_head: SentenceHead | None = None
    #: The name of what a cross-encoder's `predict` applies to the logits, if anything.
    score_activation: str | None = None
    #: What sentence-transformers puts before each text, or before the first of a pair.
    prompt: str = ""
    sentence_settings: SentenceSettings | None = None
    #: Why the model cannot be converted, though it may still be a checkpoint's architecture.
    refusal: InputError | None = None
    #: True for a .pt2 file, whose `module` is `program.module()`.
    is_program: bool = False


def parse_model_arguments(pairs: Sequence[str]) -> dict[str, Any]:
    """Read KEY=VALUE texts. Values are Python literals, else strings."""
    arguments: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not key.isidentifier():
            raise InputError(
                f"{Option('model_arg')} takes KEY=VALUE, such as num_classes=10, not '{pair}'."
            )
        if key in arguments:
            raise InputError(f"{Option('model_arg', key)} is given twice. Keep one.")
        try:
            arguments[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            # As a string, "false" would count as true.
            arguments[key] = _LOWER_CASE_LITERALS.get(text, text)
        try:
            json.dumps(arguments[key])
        except TypeError:
            raise InputError(
                f"{Option('model_arg', key)} cannot be stored in a checkpoint. Use numbers, "
                f"strings, lists and dicts, or point {Option('model')} at a function that builds "
                "the model."
            ) from None
    return arguments
