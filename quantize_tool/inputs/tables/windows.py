"""Texts that are tokenised whole, and fed as windows, so that no part of a long one is lost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quantize_tool.inputs.datasets.source import DataOptions, LoadedData, Split
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.tokenizing import count_typography, model_limit, note_typography
from quantize_tool.support.batches import IGNORED_LABEL, PADDING_MASK, Batch, Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.groups import Origin
from quantize_tool.support.options import Option

Numbers = NDArray[np.int32]
#: Attention on more tokens than this costs much memory, and adds little to a tag or a span.
_MOST_TOKENS = 512
_SEGMENTS = "token_type_ids"


@dataclass(frozen=True, eq=False)
class TokenizedText:
    """One text, with the special tokens and any question around it."""

    origin: Origin
    #: What messages call its row.
    place: str
    inputs: dict[str, Numbers]
    #: The tokens of the text itself. The others are in each of its windows.
    body: range
    spans: Numbers
    #: For each token, the number of its word; -1 outside the body.
    words: Numbers
    #: For each token, what the labels say of it.
    marks: Numbers | None = None

    @classmethod
    def of(cls, origin: Origin, place: str, options: DataOptions) -> Self:
        assert options.tokenizer is not None
        texts = [origin.question, origin.text] if origin.question else [origin.text]
        encoded = options.tokenizer(*texts, return_offsets_mapping=True, verbose=False)
        is_body = np.array([number == len(texts) - 1 for number in encoded.sequence_ids()], bool)
        if not is_body.any():
            raise InputError(f"{place} has nothing that the tokenizer reads. Remove the row.")
        # For a single text the segment IDs are all zero, which is their default.
        has_segments = origin.question and _SEGMENTS in options.input_names and _SEGMENTS in encoded
        names = ["input_ids", _SEGMENTS] if has_segments else ["input_ids"]
        spans = np.array(encoded["offset_mapping"], np.int32)
        words = np.array([word or 0 for word in encoded.word_ids()], np.int32)
        spans[~is_body] = words[~is_body] = -1
        first, last = np.flatnonzero(is_body)[[0, -1]]
        inputs = {name: np.array(encoded[name], np.int32) for name in names}
        return cls(origin, place, inputs, range(first, last + 1), spans, words)

    @property
    def other_tokens(self) -> int:
        return len(self.spans) - len(self.body)

    def around(self, window: range) -> NDArray[np.intp]:
        """The tokens of the row that holds this part of the body."""
        before, after = range(self.body.start), range(self.body.stop, len(self.spans))
        return np.array([*before, *window, *after], np.intp)


@dataclass(frozen=True)
class Windowing:
    """How a task's texts become rows."""

    #: The parts of a text's body, each of at most so many tokens.
    cut: Callable[[TokenizedText, int], Iterator[range]]
    #: A row's label, from its text's marks and its tokens.
    label: Callable[[Numbers, NDArray[np.intp]], NDArray[Any]]
    #: Unless `max_length` says otherwise, fitting takes windows of this many tokens.
    fitted_tokens: int
    #: What the texts and their parts are called.
    names: tuple[str, str]


class WindowRows(Rows):
    def __init__(
        self,
        windows: Sequence[tuple[TokenizedText, range]],
        windowing: Windowing,
        options: DataOptions,
    ) -> None:
        self._windows, self._label, self._options = windows, windowing.label, options
        self.groups = [text.origin.group for text, _ in windows]

    def __len__(self) -> int:
        return len(self._windows)

    def take(self, indices: Sequence[int]) -> Batch:
        windows = (self._windows[index] for index in indices)
        rows = [(text, text.around(window)) for text, window in windows]
        ids = _padded([text.inputs["input_ids"][at] for text, at in rows], self._options.pad_token)
        inputs = {"input_ids": ids, PADDING_MASK: _padded([np.ones_like(at) for _, at in rows], 0)}
        if _SEGMENTS in rows[0][0].inputs:
            inputs[_SEGMENTS] = _padded([text.inputs[_SEGMENTS][at] for text, at in rows], 0)
        if self._options.decoder_inputs:
            inputs["decoder_input_ids"] = self._options.decoder_inputs(ids)
        labels = [self._label(text.marks, at) for text, at in rows if text.marks is not None]
        origins = [replace(text.origin, spans=text.spans[at]) for text, at in rows]
        return Batch((), inputs, _padded(labels, IGNORED_LABEL) if labels else None, origins)


def _padded(rows: Sequence[NDArray[Any]], fill: int) -> Tensor:
    """Always on the right, so that a token's place is the same in any batch."""
    return pad_sequence([torch.from_numpy(row).long() for row in rows], True, fill)


def in_windows(
    texts: Sequence[TokenizedText],
    windowing: Windowing,
    options: DataOptions,
    source: str,
    notify: Notify,
) -> LoadedData:
    limit = min(options.max_length or _MOST_TOKENS, model_limit(options))
    fitted = min(options.max_length or windowing.fitted_tokens, limit)
    note_typography(
        count_typography(x.origin.question + x.origin.text for x in texts), source, notify
    )
    if count := sum(len(text.spans) > limit for text in texts):
        notify(
            f"{source}: {count:,} {windowing.names[0]} are longer than {limit} tokens, and are "
            f"read whole, in {windowing.names[1]}."
        )
    if options.split is Split.TRAINING and any(fitted < min(len(x.spans), limit) for x in texts):
        notify(
            f"{source}: long {windowing.names[0]} are fitted on in {windowing.names[1]} of "
            f"{fitted} tokens ({Option('max_length')} sets that)."
        )

    def rows(tokens: int) -> WindowRows:
        windows = [
            (text, window)
            for text in texts
            for window in windowing.cut(text, _room(text, tokens, limit))
        ]
        return WindowRows(windows, windowing, options)

    return LoadedData(rows(fitted), whole=rows(limit), task_hint=options.task)


def _room(text: TokenizedText, tokens: int, limit: int) -> int:
    """How many tokens of the body a row holds. A long question makes the row longer."""
    room = min(max(tokens, 2 * text.other_tokens), limit) - text.other_tokens
    if room < min(len(text.body), max(limit // 4, 1)) and tokens == limit:
        raise InputError(
            f"{text.place} has too little room in a row of {limit} tokens, of which its question "
            f"and the special tokens take {text.other_tokens}. Shorten the question, or raise "
            f"{Option('max_length')}."
        )
    return max(room, 1)
