"""Torch's global switches for precision and cuDNN, changed for one block.

Its older getters raise once any `fp32_precision` switch is set, so nothing here calls them.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

_BACKENDS: Any = torch.backends
_PRECISIONS = {
    "cuda": (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    "cpu": (_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
}


def _set_enabled(backend: Any, enabled: bool, *_: Any) -> tuple[bool]:
    before, backend.enabled = backend.enabled, enabled
    return (before,)


@contextlib.contextmanager
def plain_flags() -> Iterator[None]:
    """Make `set_flags`, which `torch.export` calls, switch a backend and leave precisions alone."""
    with contextlib.ExitStack() as stack:
        for backend in (_BACKENDS.cudnn, _BACKENDS.mkldnn):
            stack.enter_context(
                mock.patch.object(backend.m, "set_flags", partial(_set_enabled, backend))
            )
        yield


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    with plain_flags(), torch.backends.cudnn.flags(enabled=False):
        yield


def _restore(switch: Any, precision: str) -> None:
    """Set a switch back, to "none" if it only followed the more general one."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


@contextlib.contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, whose three digits would fail the comparisons with the model."""
    with plain_flags(), contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        for switch in _PRECISIONS.get(device.type, ()):
            if switch.fp32_precision not in ("none", "ieee"):
                stack.callback(_restore, switch, switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield
