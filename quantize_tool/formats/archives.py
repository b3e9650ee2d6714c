"""Safetensors files with a versioned JSON header, which hold checkpoints and a run's state."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.files import replacing, write_failure

_HEADER_KEY = "quantize_tool"
StrPath = str | os.PathLike[str]


def write_tensors(path: StrPath, tensors: dict[str, torch.Tensor], header: dict[str, Any]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        text = json.dumps(header)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot store the model's arguments or metadata in {path} ({error}). "
            "Use numbers, strings, lists and dicts."
        ) from error
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(stored, draft, {_HEADER_KEY: text})
        except safetensors.SafetensorError as error:
            raise write_failure(Path(path).parent, error) from error


def read_json_header(path: StrPath, kind: str, newest: int, fix: str) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header: dict[str, Any] = json.loads((file.metadata() or {})[_HEADER_KEY])
        version = int(header[f"{kind}_version"])
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole quantize-tool {kind} ({first_line(error)}). {fix}"
        ) from error
    if version > newest:
        raise InputError(f"{path} is a version {version} {kind}. Upgrade quantize-tool.")
    return header
