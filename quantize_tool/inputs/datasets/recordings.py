"""Sound files, decoded by soundfile and resampled by soxr."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantize_tool.inputs.datasets.arrays import check_finite
from quantize_tool.inputs.datasets.sample_files import File
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import explained
from quantize_tool.support.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
#: How those start, but for WAV, whose first bytes WebP shares.
_MAGICS = (b"fLaC", b"OggS", b"ID3", b"FORM", b"RF64", b"\xff\xfb", b"\xff\xf3", b"\xff\xe3")
#: In seconds. A resampler's filter reaches less far.
_MARGIN = 0.25


def is_recording(file: File) -> bool:
    if isinstance(file, Path):
        return file.suffix.lower() in AUDIO_SUFFIXES
    return file.content.startswith(_MAGICS) or file.content[8:12] == b"WAVE"


@contextmanager
def opened(path: File) -> Iterator[Any]:
    soundfile = import_library("soundfile", "Reading audio")
    with (
        explained(f"Cannot read the recording {path}", "Remove or replace it."),
        path.open("rb") as file,
        soundfile.SoundFile(file) as sound,
    ):
        if not sound.frames:
            raise InputError(f"{path} holds no sound. Remove or replace it.")
        yield sound


def read_recording(path: File, sample_rate: int) -> Tensor:
    """The whole recording at this rate, as (channels, samples) in -1..1."""
    return read_start(path, sample_rate, None)


def read_start(path: File, sample_rate: int, most: int | None) -> Tensor:
    """The same, cut after `most` samples. The rest is not decoded."""
    with opened(path) as sound:
        stored_rate = sound.samplerate
        frames = -1 if most is None else math.ceil((most / sample_rate + _MARGIN) * stored_rate)
        samples = sound.read(frames, dtype="float32", always_2d=True)
    check_finite(torch.from_numpy(samples), str(path))
    if stored_rate != sample_rate:
        samples = import_library("soxr", "Resampling").resample(samples, stored_rate, sample_rate)
    return torch.from_numpy(samples[:most]).T
