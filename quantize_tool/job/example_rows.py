"""Make rows of a generating model's examples. The float model writes the answers that they lack."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantize_tool import inputs
from quantize_tool.decoding.continuing import Continuing
from quantize_tool.decoding.rows import ExampleRows, Row
from quantize_tool.decoding.transcribing import FITTED_SECONDS, Hearing, Spelling
from quantize_tool.decoding.translating import Translating
from quantize_tool.decoding.writer import Writer
from quantize_tool.inputs import Split
from quantize_tool.inputs.datasets.fingerprints import fingerprint
from quantize_tool.inputs.datasets.source import FITTED_TOKENS, AudioFormat
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.examples.loading import Examples
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option

_STAGE = "Writing the float model's answers"
#: A chat's template alone takes dozens of tokens. Scoring holds logits for all of a row.
_FITTED_CHAT_TOKENS, _SCORED_TOKENS = 4 * FITTED_TOKENS, 1024
#: Of a plain text, the start that the models are asked to continue.
_PROMPT_TOKENS = 32
#: The most texts that the float model answers, and the most pieces of sound that are held.
_MOST_ANSWERED, _MOST_HEARD = 2048, 512


@dataclass(frozen=True)
class RowMaker:
    writer: Writer[Any]
    module: Any
    split: Split
    #: What messages call the data.
    name: str
    listener: Listener
    #: By `time.monotonic`. No further answer is written after it.
    deadline: float = math.inf

    def loaded(self, found: Examples) -> inputs.LoadedData:
        writer, audio = self.writer, None
        if isinstance(writer, Continuing):
            rows = self._windows(writer, found.examples)
        elif isinstance(writer, Translating):
            rows = self._translations(writer, found.examples)
        else:
            assert isinstance(writer, Hearing)
            rows = self._recordings(writer, found.examples)
            audio = AudioFormat(writer.sample_rate, writer.window)
        data = ExampleRows(writer, found.examples, rows)
        digest = fingerprint([found.fingerprint, writer.prompt])
        return inputs.LoadedData(
            data, None, found.files, digest, audio=audio, task_hint=writer.task
        )

    def _windows(self, writer: Continuing, examples: Sequence[Example]) -> list[Row]:
        """Each text in consecutive windows, which all start as a text does."""
        are_chats = any(not isinstance(writer.as_chat(each), str) for each in examples)
        fitted = _FITTED_CHAT_TOKENS if are_chats else FITTED_TOKENS
        usual = fitted if self.split is Split.TRAINING else _SCORED_TOKENS
        size, rows = min(writer.max_length or usual, writer.context), []
        for number, example in enumerate(examples):
            whole, is_chat = writer.whole(example), not isinstance(writer.as_chat(example), str)
            asked = writer.pieces(example)[0] if is_chat else None
            is_answerable = asked is not None and len(asked) < min(_SCORED_TOKENS, writer.context)
            if whole is None and is_answerable:
                rows.append(Row(number, asked))
            else:
                rows.append(Row(number, asked if is_answerable else None, whole or asked or ()))
        windows = [
            Row(row.example, piece, tokens)
            for row in self._answered(rows)
            for place, tokens in enumerate(_windows_of(row.tokens, size, writer.tokenizer))
            for start in [tokens[: max(1, min(_PROMPT_TOKENS, len(tokens) // 2))]]
            for piece in [start if place else row.piece or start]
        ]
        self._note_splits(windows, f"texts are longer than {size} tokens ({Option('max_length')})")
        return windows

    def _translations(self, writer: Translating, examples: Sequence[Example]) -> list[Row]:
        rows = []
        for number, example in enumerate(examples):
            pieces, reference = writer.pieces(example), example.reference
            tokens = writer.reference_tokens(reference) if reference and len(pieces) == 1 else None
            rows += [Row(number, piece, tokens or ()) for piece in pieces]
        self._note_splits(rows, "texts are longer than the model takes")
        return self._answered(rows)

    def _recordings(self, writer: Hearing, examples: Sequence[Example]) -> list[Row]:
        """Transcripts serve only to score, as their case and punctuation are not the model's."""
        rows: list[Row] = []
        for number in evenly_spaced(len(examples), _MOST_HEARD):
            if len(rows) < _MOST_HEARD:
                rows += [Row(number, piece) for piece in writer.pieces(examples[number])]
        if (used := len({row.example for row in rows})) < len(examples):
            self.listener.note(f"{self.name}: {used} of the {len(examples):,} recordings are used.")
        self._note_splits(rows, f"recordings are over {writer.window // writer.sample_rate} s")
        if not isinstance(writer, Spelling):
            return self._answered(rows)
        if self.split is Split.TRAINING:
            self.listener.note(f"{self.name}: the fit hears {FITTED_SECONDS} s of each recording.")
        return rows

    def _answered(self, rows: list[Row]) -> list[Row]:
        """The rows, with the float model's tokens in those that have none."""
        waiting = sorted({row.example for row in rows if not row.tokens})
        if len(waiting) > _MOST_ANSWERED:
            left_out = set(waiting) - {
                waiting[n] for n in evenly_spaced(len(waiting), _MOST_ANSWERED)
            }
            rows = [row for row in rows if row.example not in left_out]
            self.listener.note(
                f"{self.name}: {_MOST_ANSWERED:,} of the {len(waiting):,} rows without an answer "
                "are used."
            )
        open_rows, engine = [n for n, row in enumerate(rows) if not row.tokens], None
        if self.deadline == math.inf:  # Otherwise only the shortest might get an answer.
            open_rows.sort(key=lambda number: len(rows[number].piece))
        for start in range(0, len(open_rows), size := self.writer.batch_size):
            if start and time.monotonic() > self.deadline:
                break
            self.listener.progress(_STAGE, start / len(open_rows))
            engine = engine or self.writer.float_engine(self.module)
            some = open_rows[start : start + size]
            answers = self.writer.write(engine, [rows[number].piece for number in some])
            for number, answer in zip(some, answers, strict=True):
                rows[number] = replace(rows[number], tokens=answer.tokens, answer=answer)
        if engine:
            self.listener.progress(_STAGE, 1)
        answered = [row for row in rows if row.tokens]
        if late := {row.example for row in rows if not row.tokens}:
            self.listener.note(
                f"{self.name}: {Option('time_limit')} leaves no time to answer {len(late):,} rows, "
                "which are not used."
            )
        return [row for row in answered if row.example not in late] or answered

    def _note_splits(self, rows: Sequence[Row], what: str) -> None:
        split = {a.example for a, b in itertools.pairwise(rows) if a.example == b.example}
        if split:
            self.listener.note(f"{self.name}: {len(split):,} {what}, and are split.")


def _windows_of(tokens: Sequence[int], size: int, tokenizer: Any) -> Iterator[Sequence[int]]:
    """A later window starts with the last token before it, so that each is predicted once."""
    opening = [tokens[0]] * (tokens[0] == tokenizer.bos_token_id and size > 2) if tokens else []
    if tokens:
        yield tokens[:size]
    step = size - len(opening) - 1
    for start in range(size - 1, len(tokens) - 1, step):
        yield [*opening, *tokens[start : start + step + 1]]


def evenly_spaced(count: int, most: int) -> list[int]:
    """At most `most` numbers below `count`, evenly spaced."""
    return [number * count // min(count, most) for number in range(min(count, most))]
