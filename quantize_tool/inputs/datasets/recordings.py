"""Sound files, decoded by soundfile and resampled by soxr."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.arrays import check_finite
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import explained
from quantize_tool.support.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    soundfile = import_library("soundfile", "Reading audio")
    with (
        explained(f"Cannot read the recording {path}", "Remove or replace it."),
        path.open("rb") as file,
        soundfile.SoundFile(file) as sound,
    ):
        if not sound.frames:
            raise InputError(f"{path} holds no sound. Remove or replace it.")
        yield sound


def read_recording(path: Path, sample_rate: int) -> Tensor:
    """The whole recording at this rate, as (channels, samples) in -1..1."""
    with opened(path) as sound:
        samples, stored_rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
    check_finite(torch.from_numpy(samples), str(path))
    if stored_rate != sample_rate:
        samples = import_library("soxr", "Resampling").resample(samples, stored_rate, sample_rate)
    return torch.from_numpy(samples).T
