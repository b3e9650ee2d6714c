"""Models that turn speech into text: with a decoder, or with a letter for each frame."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quantize_tool.decoding.greedy import continued
from quantize_tool.decoding.writer import Answer, Writer, padded
from quantize_tool.inputs.datasets.recordings import read_recording
from quantize_tool.inputs.datasets.sample_files import File
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.models.generating import context_length
from quantize_tool.runtime.library import find_library
from quantize_tool.runtime.session import create_session
from quantize_tool.runtime.steps import MODEL_FILE, Steps
from quantize_tool.support.batches import Batch
from quantize_tool.support.products import FasterProducts

_WINDOW_SECONDS = 30
#: A pause is looked for in this last share of a window, and is this long in seconds.
_LAST_SHARE, _PAUSE = 0.25, 0.1
#: Faster than anyone speaks, so that only a loop reaches the limit.
_TOKENS_A_SECOND, _SPARE_TOKENS = 12, 24
#: A model without a decoder is fitted on this much of each piece, since a batch has one length.
FITTED_SECONDS = 6

#: From the feature extractor's results, the logits of each frame.
Frames = Callable[[Mapping[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Hearing(Writer[Tensor]):
    """A piece is samples of one channel."""

    task = "transcription"

    @property
    def sample_rate(self) -> int:
        return int(self.feature_extractor.sampling_rate)

    @property
    def window(self) -> int:
        """The most samples of a piece."""
        seconds = getattr(self.feature_extractor, "chunk_length", None) or _WINDOW_SECONDS
        return int(seconds * self.sample_rate)

    def pieces(self, example: Example) -> list[Tensor]:
        """Split where it is quietest, so that no word is halved."""
        assert isinstance(example.source, File)
        samples, pieces = read_recording(example.source, self.sample_rate).mean(0), []
        pause = int(_PAUSE * self.sample_rate)
        start = self.window - int(_LAST_SHARE * self.window) // pause * pause
        while len(samples) > self.window:
            loudness = samples[start : self.window].view(-1, pause).square().sum(1)
            end = start + int(loudness.argmin()) * pause + pause // 2
            pieces.append(samples[:end])
            samples = samples[end:]
        return [*pieces, samples]

    def _features(self, pieces: Sequence[Tensor], **padding: Any) -> dict[str, Tensor]:
        extractor, clips = self.feature_extractor, [piece.numpy() for piece in pieces]
        found = extractor(clips, sampling_rate=self.sample_rate, return_tensors="pt", **padding)
        return {n: x.float() if x.is_floating_point() else x.long() for n, x in found.items()}


@dataclass(frozen=True)
class Transcribing(Hearing):
    batch_size = 8

    def _encoder_inputs(self, pieces: Sequence[Tensor]) -> dict[str, Tensor]:
        if hasattr(self.feature_extractor, "chunk_length"):  # It pads to its window.
            return self._features(pieces, return_attention_mask=False)
        return self._features(pieces, padding="longest")

    def batch(self, pieces: Sequence[Tensor], tokens: Sequence[Sequence[int]]) -> Batch:
        read = padded([row[:-1] for row in tokens])[0]
        return Batch((), self._encoder_inputs(pieces) | {"decoder_input_ids": read})

    def _languages(self) -> list[int]:
        """The tokens to choose from: all, or the one that a fine-tuned model's config names."""
        config = self.generation_config
        if not (named := getattr(config, "language", None)):
            return sorted(config.lang_to_id.values())
        codes = import_library("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
        return [config.lang_to_id[f"<|{codes.get(named.lower(), named.strip('<|>'))}|>"]]

    def write(self, engine: Steps, pieces: Sequence[Tensor]) -> list[Answer]:
        config = self.generation_config
        engine.start({name: x.numpy() for name, x in self._encoder_inputs(pieces).items()})
        prompts, given = [[config.decoder_start_token_id] for _ in pieces], 0
        if getattr(config, "is_multilingual", False):
            # Whisper first names the language that it hears.
            languages, given = np.array(self._languages()), 1
            scores: NDArray[Any] = engine.step(np.array(prompts, np.int64))[:, -1, languages]
            for prompt, language in zip(prompts, languages[scores.argmax(1)], strict=True):
                prompt += [
                    int(language),
                    config.task_to_id[getattr(config, "task", None) or "transcribe"],
                ]
        if (untimed := getattr(config, "no_timestamps_token_id", None)) is not None:
            prompts = [[*prompt, untimed] for prompt in prompts]
        seconds = max(map(len, pieces)) / self.sample_rate
        most = self.max_new_tokens or int(_TOKENS_A_SECOND * seconds) + _SPARE_TOKENS
        if context := context_length(self.config):
            most = min(most, context - len(prompts[0]))
        return list(map(self._answer, prompts, continued(engine, prompts, config, most, given)))


@dataclass(frozen=True)
class Spelling(Hearing):
    """A model trained with CTC. Most have no mask, so each piece is decoded alone."""

    batch_size = 1

    def batch(self, pieces: Sequence[Tensor], tokens: Sequence[Sequence[int]]) -> Batch:
        length = FITTED_SECONDS * self.sample_rate
        clips = [piece.repeat(-(-length // len(piece)))[:length] for piece in pieces]
        return Batch((), self._features(clips))

    def write(self, engine: Frames, pieces: Sequence[Tensor]) -> list[Answer]:
        # The convolutions need a few frames.
        least = {"padding": "max_length", "max_length": self.sample_rate // 10}
        frames = (engine(self._features([piece], **least))[0].argmax(1) for piece in pieces)
        return [Answer(self.tokenizer.decode(each.tolist())) for each in frames]

    def float_engine(self, module: Any) -> Frames:
        names = inspect.signature(module.forward).parameters

        def frames(features: Mapping[str, Tensor]) -> Tensor:
            with torch.no_grad(), FasterProducts():
                logits: Tensor = module(**{n: x for n, x in features.items() if n in names}).logits
            return logits

        return frames

    def saved_engine(self, folder: Path, kernels: bool | None = None) -> Frames:
        """`folder` may be the file itself."""
        path = folder / MODEL_FILE if folder.is_dir() else folder
        session = create_session(path, kernels=bool(find_library()) if kernels is None else kernels)
        names = [value.name for value in session.get_inputs()]
        return lambda x: torch.from_numpy(session.run(None, {n: x[n].numpy() for n in names})[0])
