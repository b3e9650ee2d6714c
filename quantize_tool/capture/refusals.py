"""Why a model cannot be captured, with the line of its code and a way out."""

import inspect
import os
import re
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantize_tool.capture import tracer_patches as patches
from quantize_tool.support.errors import InputError, first_line

NEW_STYLE = (
    "PyTorch no longer runs a Function as an instance. Mark forward and backward with "
    "@staticmethod, give each `ctx` in place of `self`, pass the constructor's arguments to "
    "forward, and call it as MyFunction.apply(x)."
)
_MACHINERY = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_INSTALLED = tuple(Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib"))


class DetectorError(Exception):
    """One of torchvision's detectors was called as a whole."""


class ControlFlowError(Exception):
    """Forward called `torch.cond` or a relative, which the message names."""


def is_old_style_call(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and "Legacy autograd function" in str(error)


def is_machinery(file: str) -> bool:
    """Whether the code is torch's or ours, and not the model's."""
    return file.startswith(_MACHINERY)


def _is_under(frame: traceback.FrameSummary, folders: Sequence[Path]) -> bool:
    return any(map(Path(frame.filename).is_relative_to, folders))


def _quoted(frame: traceback.FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")


def place_in(frames: Sequence[traceback.FrameSummary]) -> str:
    """The words " at FILE:LINE (`code`)" for the innermost of the model's frames, if any.

    Where that is a library's line, the user's line that led there follows.
    """
    frames = [
        frame
        for frame in frames
        if not is_machinery(frame.filename) and Path(frame.filename).name != "contextlib.py"
        if not frame.filename.startswith(("<frozen", "<eval_with_key"))
    ]
    own = [frame for frame in frames if frame.line and not _is_under(frame, _INSTALLED)]
    caller = (
        f", called from {_quoted(own[-1])}" if own and _is_under(frames[-1], _INSTALLED) else ""
    )
    return f" at {_quoted(frames[-1])}{caller}" if frames else ""


def place_of(error: BaseException | None) -> str:
    return place_in(traceback.extract_tb(error.__traceback__)) if error else ""


def place_of_write(module: nn.Module, attribute: str) -> str:
    """Like `place_in`, for the first line outside `__init__` that changes `self.attribute`."""
    write = re.compile(rf"self\.{re.escape(attribute)}\b(.*[^=!<>]=[^=]|\.\w+\()")
    for owner in type(module).__mro__:
        methods = [m for name, m in vars(owner).items() if name != "__init__"]
        for method in sorted(filter(inspect.isfunction, methods), key=_is_setup):
            try:
                lines, first = inspect.getsourcelines(method)
            except OSError:  # The class was typed into a prompt.
                continue
            for number, line in enumerate(lines, first):
                if write.search(line):
                    file = inspect.getfile(inspect.unwrap(method))
                    return place_in([traceback.FrameSummary(file, number, method.__name__)])
    return ""


def _is_setup(method: Any) -> bool:
    return any(word in method.__name__ for word in ("reset", "init", "clear"))


def refuse_detector(module: nn.Module) -> None:
    """Make the preprocessing step of torchvision's detectors raise `DetectorError` if it runs."""
    if type(module).__module__ == "torchvision.models.detection.transform":
        module.register_forward_pre_hook(_raise_detector_error)


def _raise_detector_error(*_: Any) -> None:
    raise DetectorError


def explain_run(error: Exception, shapes: str) -> InputError:
    """The refusal for an error of the model itself, on inputs of these shapes."""
    where = place_of(error)
    if isinstance(error, DetectorError):
        return InputError(
            f"torchvision's detectors take images one by one{where} and keep a varying number of "
            "boxes, which a fixed graph cannot do. Convert `model.backbone`, or a module that "
            "returns `model.head(list(model.backbone(images).values()))` where there is a `head`, "
            "and resize and pick boxes around it."
        )
    if isinstance(error, ControlFlowError):
        return InputError(
            f"The model uses torch's `{error}` operator{where}, whose functions cannot be "
            "quantized. Write that step with plain tensor operations: in place of torch.cond, "
            "compute both sides and choose with torch.where."
        )
    if is_old_style_call(error):
        return InputError(f"The model calls an old-style Function{where}. {NEW_STYLE}")
    return InputError(
        f"The model does not run on inputs of this shape ({shapes}){where}: {first_line(error)} "
        "Give inputs shaped like those it was trained on, with the batch axis."
    )


def explain_substitute(function: str, frames: Sequence[traceback.FrameSummary]) -> InputError:
    """The refusal of a model that computes something else once `function` has been replaced."""
    if function == "pack_padded_sequence":
        return InputError(
            f"The result of pack_padded_sequence{place_in(frames)} is used in a way that depends "
            "on the lengths. Give it only to nn.LSTM, nn.GRU or nn.RNN and to "
            "pad_packed_sequence, or pass the padded batch."
        )
    return InputError(
        f"A file cannot hold {function} as it is called{place_in(frames)}. Convert the part of "
        "the model without it."
    )


def explain_failure(error: Exception) -> InputError:
    """The refusal for an error of `torch.export`."""
    where = place_of(error)
    if isinstance(error, patches.IntricateSizeError):
        return InputError(f"The sizes computed{where} are too intricate to keep free.")
    if isinstance(error, patches.DataAssignmentError):
        return InputError(
            f"The model assigns to `.data`{where}, which a graph cannot hold. Write "
            "x = x + (value - x).detach(), or use the layers of quantize_tool.nn."
        )
    if "data-dependent" in str(error).lower() or "DataDependent" in type(error).__name__:
        return InputError(
            f"The model branches on a tensor's values{where}, which a fixed graph cannot do. "
            "Compute both sides and choose with torch.where."
        )
    return InputError(
        f"torch.export cannot capture the model{where}: {first_line(error)} "
        "Rewrite that step with tensor operations, or convert the part of the model before it."
    )
