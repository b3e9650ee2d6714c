"""The harmless names that ordinary checkpoints use beyond torch's own list.

Where the real object could do harm, its name leads to a narrower stand-in.
"""

import argparse
import functools
import re
import types
from enum import EnumMeta
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NoReturn

import numpy as np
import torch
from torch.nn import functional

from quantize_tool.inputs.messages import trust_fix
from quantize_tool.support.errors import InputError

_TENSOR_FUNCTIONS = (
    *("celu", "elu", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "log_sigmoid", "log_softmax", "mish", "relu", "relu_", "relu6", "selu"),
    *("sigmoid", "silu", "softmax", "softplus", "softshrink", "softsign", "tanh", "tanhshrink"),
    *("abs", "add", "cat", "cos", "exp", "flatten", "mul", "round", "sign", "sin"),
    *("avg_pool1d", "avg_pool2d", "adaptive_avg_pool2d", "dropout", "interpolate", "normalize"),
)
_TORCH_FUNCTION_OWNER = object()


def _restricted_getattr(owner: object, name: str) -> object:
    """getattr for enum members and functions such as `torch.tanh`, which pickle spells so."""
    if owner is _TORCH_FUNCTION_OWNER and name in _TENSOR_FUNCTIONS:
        return getattr(torch, name)
    if isinstance(owner, EnumMeta):
        return owner.__members__[name]
    raise InputError(
        f"The file looks up the attribute {name!r}, which could run code, so it was refused. "
        f"{trust_fix()}"
    )


class _Dtype:
    """A dtype for numbers and text only. NumPy's own state can describe raw pointers."""

    def __init__(self, code: str, *_flags: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            raise InputError(
                f"The file holds a NumPy array of type {code!r}, which is not plain data, so it "
                f"was refused. {trust_fix()}"
            )
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _real_dtype(pickled: object) -> np.dtype[Any]:
    if not isinstance(pickled, _Dtype):
        raise TypeError("expected a NumPy dtype")
    return pickled.dtype


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran_order, content = state
        super().__setstate__((version, shape, _real_dtype(dtype), fortran_order, content))


def _array_constructor(*_arguments: object) -> NoReturn:
    """Refuse a call of ndarray, which can lay objects over raw bytes. Honest files only name it."""
    raise InputError(f"The file calls numpy.ndarray itself, so it was refused. {trust_fix()}")


def _blank_array(*_ignored: object) -> _Array:
    return _Array((0,))


def _scalar(dtype: object, content: bytes) -> object:
    return np.frombuffer(content, _real_dtype(dtype))[0]


def _plain_dict(*_default_factory: object) -> dict[object, object]:
    """A plain dict in place of a defaultdict, which torch's unpickler cannot fill."""
    return {}


#: torch restores the state only of types on its list. No checkpoint may name these itself.
UNNAMED_TYPES: tuple[type, ...] = (_Array,)

PLAIN_DATA: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str, bytes, slice)},
    **{f"builtins.{kind.__name__}": kind for kind in (list, tuple, dict, frozenset)},
    "builtins.getattr": _restricted_getattr,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "collections.defaultdict": _plain_dict,
    # It can bind only what is allowed to be called anyway.
    "functools.partial": functools.partial,
    **{f"{module}.PosixPath": PurePosixPath for module in ("pathlib", "pathlib._local")},
    **{f"{module}.WindowsPath": PureWindowsPath for module in ("pathlib", "pathlib._local")},
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
    "lightning.pytorch.utilities.parsing.AttributeDict": dict,
    "pytorch_lightning.utilities.parsing.AttributeDict": dict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _array_constructor,
    **{f"numpy.{core}.multiarray._reconstruct": _blank_array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    "torch._VariableFunctionsClass": _TORCH_FUNCTION_OWNER,
    "torch._C._VariableFunctionsClass": _TORCH_FUNCTION_OWNER,
    **{
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (functional, torch._C._nn)
        for name in _TENSOR_FUNCTIONS
        if hasattr(module, name)
    },
}
