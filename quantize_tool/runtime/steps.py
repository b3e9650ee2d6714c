"""Run a generating model's files a few tokens at a time, with their cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from onnxruntime import InferenceSession

from quantize_tool.runtime.library import find_library
from quantize_tool.runtime.reader import load_onnx
from quantize_tool.runtime.session import create_session
from quantize_tool.runtime.spare_room import RoomyRunner, library_takes_nodes, roomy_caches
from quantize_tool.support.errors import InputError

#: The files of a saved folder: a decoder alone, or an encoder and its decoder.
MODEL_FILE = "onnx/model.onnx"
ENCODER_FILE = "onnx/encoder_model.onnx"
DECODER_FILE = "onnx/decoder_model_merged.onnx"

PAST, PRESENT = "past_key_values.", "present."


class Steps(Protocol):
    """A decoder that remembers the tokens that it has been given."""

    def start(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        """Forget the tokens so far. `inputs` are the encoder's, or empty if there is none."""

    def step(
        self, tokens: NDArray[np.int64], mask: NDArray[np.int64] | None = None
    ) -> NDArray[np.float32]:
        """The logits `[batch, new, vocabulary]` of further tokens. `mask` is 0 at padding."""


class CachedSteps:
    """`Steps` on the sessions of a decoder with a cache and, if it has one, of its encoder.

    `roomy` are the caches to extend in place, as `spare_room.roomy_caches` gives them. They need a
    decoder that runs on the kernel library.
    """

    def __init__(
        self,
        decoder: InferenceSession,
        encoder: InferenceSession | None = None,
        roomy: Mapping[str, str] | None = None,
    ) -> None:
        self.decoder, self.encoder = decoder, encoder
        self._shapes = {value.name: value.shape for value in decoder.get_inputs()}
        if not any(name.startswith(PAST) for name in self._shapes):
            raise InputError(
                f"The decoder has no cache: none of its inputs starts with '{PAST}'. "
                "Save a model that generates as a folder, and give that."
            )
        self._runner = RoomyRunner(decoder, roomy) if roomy else None
        self._fed = [name for name in self._shapes if name not in (roomy or ())]
        self._pasts = [name for name in self._fed if name.startswith(PAST)]
        self._encoded: dict[str, NDArray[Any]] = {}
        self._cache: dict[str, NDArray[np.float32]] = {}
        self._mask: NDArray[np.int64] | None = None

    def start(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        self._encoded, self._cache, self._mask = {}, {}, None
        if self.encoder is None:
            return
        feed = _chosen([value.name for value in self.encoder.get_inputs()], inputs)
        states = self.encoder.run(["last_hidden_state"], feed)[0]
        self._encoded = {
            "encoder_hidden_states": states,
            "encoder_attention_mask": np.array(
                feed.get("attention_mask", np.ones(states.shape[:2], np.int64))
            ),
        }

    def step(
        self, tokens: NDArray[np.int64], mask: NDArray[np.int64] | None = None
    ) -> NDArray[np.float32]:
        if self.encoder is not None and not self._encoded:
            raise InputError("Call start() with the encoder's inputs before the first step.")
        tokens = np.ascontiguousarray(tokens, np.int64)
        # Masks are kept for later steps, so they are copied: the caller may reuse its array.
        new = np.ones_like(tokens) if mask is None else np.array(mask, np.int64, order="C")
        first = self._mask is None
        whole = new if self._mask is None else np.concatenate([self._mask, new], axis=1)
        positions = np.maximum(whole.cumsum(axis=1) - 1, 0)[:, whole.shape[1] - tokens.shape[1] :]
        known = {
            "input_ids": tokens,
            "attention_mask": whole,
            "position_ids": np.ascontiguousarray(positions),
            "use_cache_branch": np.array([not first]),
            **self._encoded,
            **(self._empty_cache(len(tokens)) if first else self._cache),
        }
        # The encoder's keys and values come from the first step, and do not change.
        renewed = [name for name in self._pasts if first or ".encoder." not in name]
        names = ["logits", *(PRESENT + name.removeprefix(PAST) for name in renewed)]
        if self._runner:
            self._runner.reserve(len(tokens), whole.shape[1] - tokens.shape[1], whole.shape[1])
        logits, *presents = (self._runner or self.decoder).run(names, _chosen(self._fed, known))
        self._cache.update(zip(renewed, presents, strict=True))
        self._mask = whole
        return np.asarray(logits, np.float32)

    def _empty_cache(self, batch: int) -> dict[str, NDArray[np.float32]]:
        return {
            name: np.zeros((batch, self._shapes[name][1], 0, self._shapes[name][3]), np.float32)
            for name in self._pasts
        }


def _chosen(names: list[str], known: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    if missing := [name for name in names if name not in known]:
        raise InputError(f"The model also needs the input {', '.join(missing)}.")
    return {name: known[name] for name in names}


def step_files(folder: Path) -> list[Path]:
    """A saved folder's decoder, and then any encoder."""
    for names in ([MODEL_FILE], [DECODER_FILE, ENCODER_FILE]):
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    raise InputError(
        f"{folder} holds neither {MODEL_FILE} nor both {ENCODER_FILE} and {DECODER_FILE}. "
        "Give the folder that a model that generates was saved to."
    )


def open_steps(
    folder: Path, *, threads: int | None = None, kernels: bool | None = None
) -> CachedSteps:
    """Open a saved folder. `kernels` says whether to use the library; by default, if installed."""
    with_library = find_library() is not None if kernels is None else kernels
    return open_step_files(step_files(folder), threads, with_library)


def open_step_files(files: Sequence[Path], threads: int | None, kernels: bool) -> CachedSteps:
    """Open a decoder's file, and then any encoder's."""
    roomy = roomy_caches(load_onnx(files[0])) if kernels and library_takes_nodes() else None
    decoder, *others = (
        create_session(file, threads=threads, kernels=kernels, repeats_shapes=False)
        for file in files
    )
    return CachedSteps(decoder, others[0] if others else None, roomy)
