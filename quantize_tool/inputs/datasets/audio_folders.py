"""Recordings, alone or with target recordings. soundfile decodes them as needed."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantize_tool.inputs.datasets.arrays import widened
from quantize_tool.inputs.datasets.labels import PairedRows
from quantize_tool.inputs.datasets.recordings import opened, read_start
from quantize_tool.inputs.datasets.sample_files import File, SampleFiles
from quantize_tool.inputs.datasets.source import AudioFormat, DataOptions, LoadedData
from quantize_tool.inputs.messages import Notify
from quantize_tool.support.batches import Batch, Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_LONGEST_SECONDS = 30


@dataclass(frozen=True)
class _Clip:
    path: File
    sample_rate: int
    channels: int
    samples: int

    def samples_at(self, rate: int) -> int:
        return round(self.samples * rate / self.sample_rate)


def read_audio_folder(samples: SampleFiles, options: DataOptions, notify: Notify) -> LoadedData:
    clips, targets = ([*map(_read_header, paths)] for paths in (samples.paths, samples.answers))
    rate = _sample_rate([*clips, *targets], samples.folder, options)
    shape = _row_shape(clips, rate, options)
    channels, length = (1, *shape)[-2:]
    for clip in (*clips, *targets):
        if channels > 2 and clip.channels not in (1, channels):
            raise InputError(
                f"{clip.path} has {clip.channels} channels, but the model takes {channels}. "
                f"Convert it, or correct {Option('input_shape')}."
            )
    changes = {
        "resampled": sum(clip.sample_rate != rate for clip in clips),
        "padded with silence": sum(clip.samples_at(rate) < length for clip in clips),
        "cut": sum(clip.samples_at(rate) > length for clip in clips),
        f"mixed to {channels} channel(s)": sum(clip.channels != channels for clip in clips),
    }
    notify(
        f"{samples.folder}: {len(clips)} clips at {rate} Hz are read as rows of shape {shape}"
        + "".join(f", {count} {change}" for change, count in changes.items() if count)
        + f". {Option('input_shape')} sets the length."
    )
    for clip, target in zip(clips, targets, strict=False):
        own, wanted = clip.samples_at(rate), target.samples_at(rate)
        # At two rates, one length can only be met to a sample of the lower.
        leeway = math.ceil(rate / min(clip.sample_rate, target.sample_rate))
        if abs(own - wanted) > leeway * (clip.sample_rate != target.sample_rate):
            raise InputError(
                f"{target.path} has {wanted} samples but its input {clip.path} has {own}. Cut "
                "each pair to one length."
            )
    audio = AudioFormat(rate, length)

    def read(most: int) -> Rows:
        ends = [min(clip.samples_at(rate), most) for clip in clips]
        waveforms = _Waveforms(samples.paths, shape, rate, ends)
        rows = _Features(waveforms, audio, options) if options.feature_extractor else waveforms
        answers = _Waveforms(samples.answers, shape, rate, ends)
        return PairedRows(rows, answers.stacked) if targets else rows

    loaded = LoadedData(read(length), audio=audio, task_hint="regression" if targets else None)
    long_rows = tuple(row for row, clip in enumerate(clips) if clip.samples_at(rate) > length)
    if options.sample_shape or not long_rows or length >= _LONGEST_SECONDS * rate:
        return loaded
    notify(
        f"{samples.folder}: if the model takes any length, the {len(long_rows)} longer clip(s) "
        f"are scored whole, up to {_LONGEST_SECONDS} s."
    )
    return replace(loaded, whole=read(_LONGEST_SECONDS * rate), long_rows=long_rows)


def _read_header(path: File) -> _Clip:
    with opened(path) as sound:
        return _Clip(path, sound.samplerate, sound.channels, sound.frames)


def _sample_rate(clips: list[_Clip], folder: Path, options: DataOptions) -> int:
    """The model's, where that is known. Otherwise all recordings must agree on one."""
    own = getattr(options.feature_extractor, "sampling_rate", None)
    if own and options.sample_rate not in (None, own):
        raise InputError(
            f"The model's feature extractor takes {own} Hz. Leave out "
            f"{Option('sample_rate', options.sample_rate)}."
        )
    if known := own or options.sample_rate:
        return int(known)
    fix = f"Give the rate that the model was trained at with {Option('sample_rate')}."
    counts = Counter(clip.sample_rate for clip in clips)
    rate = counts.most_common(1)[0][0]
    if odd := next((clip for clip in clips if clip.sample_rate != rate), None):
        raise InputError(
            f"The sample rates in {folder} are mixed: {odd.path} is at {odd.sample_rate} Hz, but "
            f"{counts[rate]} of the {len(clips)} recordings are at {rate} Hz. {fix}"
        )
    if options.audio and options.audio.sample_rate != rate:
        raise InputError(
            f"The sample rate in {folder} is {rate} Hz, but the other data is at "
            f"{options.audio.sample_rate} Hz. {fix}"
        )
    return rate


def _row_shape(clips: list[_Clip], rate: int, options: DataOptions) -> tuple[int, ...]:
    """(samples,) or (channels, samples), whichever the model runs on."""
    stated, longest = options.sample_shape, max(clip.samples_at(rate) for clip in clips)
    length = options.audio.samples if options.audio else min(longest, _LONGEST_SECONDS * rate)
    if options.feature_extractor is not None:
        return stated if stated and len(stated) == 1 else (length,)
    if stated and len(stated) > 2:
        raise InputError(
            f"{Option('input_shape')} gives rows of shape {stated}, but a recording is (samples,) "
            "or (channels, samples). Compute the features in the model, or in a Dataset."
        )
    if stated or options.accepts is None:
        return stated or (length,)
    # Only a model that has layers for several channels gets more than one.
    stored = max(clip.channels for clip in clips)
    several = [(options.channels,)] if options.channels and 1 < options.channels <= 2 else []
    for samples in dict.fromkeys(filter(None, (length, rate, options.features))):
        for axes in dict.fromkeys([*several, (), (1,), (stored,)]):
            # With this many rows, they cannot pass for the channels of one unbatched row.
            if options.accepts((max(stored, 2) + 1, *axes, samples)):
                return (*axes, samples)
    raise InputError(
        f"The model does not run on waveforms of {length} or {rate} samples. Give their shape, as "
        f"in {Option('input_shape', '1,1,16000')}. If it takes a spectrogram, compute that in a "
        "Dataset."
    )


@dataclass
class _Waveforms(Rows):
    paths: Sequence[File]
    shape: tuple[int, ...]
    sample_rate: int
    #: Each clip is cut after so many samples, and padded to the length in `shape`.
    ends: Sequence[int]

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, indices: Sequence[int]) -> Batch:
        return Batch((self.stacked(indices),))

    def stacked(self, indices: Sequence[int]) -> Tensor:
        clips = list(map(self.unpadded, indices))
        length = max(self.shape[-1], *(self.ends[index] for index in indices))
        padded = [functional.pad(clip, (0, length - clip.shape[-1])) for clip in clips]
        return torch.stack(padded).reshape(len(indices), *self.shape[:-1], length)

    def unpadded(self, index: int) -> Tensor:
        """(channels, samples), in -1..1."""
        channels = (1, *self.shape)[-2]
        clip = read_start(self.paths[index], self.sample_rate, self.ends[index])
        return clip if len(clip) == channels else clip.mean(0).expand(channels, -1)


class _Features(Rows):
    """Waveforms as a Hugging Face model's own feature extractor prepares them."""

    def __init__(self, waveforms: _Waveforms, audio: AudioFormat, options: DataOptions) -> None:
        if "decoder_input_ids" in options.input_names:
            raise InputError(
                "This model also takes the tokens of each transcript, which a folder of "
                "recordings lacks. Give its inputs from a Dataset with "
                f"{Option('data', 'FILE.py:NAME')}."
            )
        self._waveforms, self._audio, self._options = waveforms, audio, options

    def __len__(self) -> int:
        return len(self._waveforms)

    def take(self, indices: Sequence[int]) -> Batch:
        extractor: Any = self._options.feature_extractor
        if "input_values" in extractor.model_input_names:  # It normalises each clip, then pads.
            clips = [self._waveforms.unpadded(index)[0].numpy() for index in indices]
            length = max(self._audio.samples, *map(len, clips))
            padding = {"padding": "max_length", "max_length": length}
        else:
            clips, padding = list(self._waveforms.stacked(indices).numpy()), {}
        found = extractor(
            clips, sampling_rate=self._audio.sample_rate, return_tensors="pt", **padding
        )
        names = [name for name in self._options.input_names if name in found]
        return Batch((), {name: widened(found[name]) for name in names})
