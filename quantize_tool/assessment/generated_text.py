"""Decode with the saved files and with the float model, and score what they write."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from quantize_tool.decoding.continuing import Continuing
from quantize_tool.decoding.measures import SOUND_ANSWERS, SOUND_CONTINUATIONS, TEXT_MEASURES, loops
from quantize_tool.decoding.rows import Row, examples_in
from quantize_tool.decoding.writer import Answer, Writer
from quantize_tool.inputs.examples.example import Example
from quantize_tool.job.example_rows import evenly_spaced
from quantize_tool.report.changed_rows import SHOWN, Cell, ChangedRow
from quantize_tool.support.batches import Data
from quantize_tool.tasks.measures import read
from quantize_tool.tasks.parts import Parts
from quantize_tool.tasks.row_groups import RowReading, by_length
from quantize_tool.tasks.scoring import Score
from quantize_tool.tasks.task import shortened

#: A language model is scored by its perplexity, and writes only to show whether it loops.
_MOST_EXAMPLES, _MOST_PROMPTS = 512, 32
_HURRIED_EXAMPLES = 64
_MOST_CHARACTERS = 1000


@dataclass(frozen=True)
class Text:
    """The answers to all the pieces of one example."""

    answers: Sequence[Answer]

    def __str__(self) -> str:
        return " ".join(answer.text.strip() for answer in self.answers).strip()

    @property
    def is_sound(self) -> bool:
        return bool(str(self)) and not any(map(loops, self.answers))


@dataclass(frozen=True)
class GeneratedText:
    writer: Writer[Any]
    examples: Sequence[tuple[Example, Sequence[Row]]]
    ours: Sequence[Text]
    floats: Sequence[Text]

    @classmethod
    def of(
        cls, writer: Writer[Any], data: Data, engine: Any, module: Any, is_hurried: bool
    ) -> "GeneratedText | None":
        """`engine` runs the saved files. None if the rows are not texts or recordings."""
        examples, most = examples_in(data), _HURRIED_EXAMPLES if is_hurried else _MOST_EXAMPLES
        if isinstance(writer, Continuing):
            examples, most = [(example, rows[:1]) for example, rows in examples], _MOST_PROMPTS
        if not examples:
            return None
        examples = [examples[number] for number in evenly_spaced(len(examples), most)]
        rows = [row for _, own in examples for row in own]
        asked = [row.piece for row in rows if row.answer is None]
        written = iter(writer.write_all(writer.float_engine(module), asked))
        sides = (
            iter(writer.write_all(engine, [row.piece for row in rows])),
            (row.answer or next(written) for row in rows),
        )
        ours, floats = (
            [Text(list(itertools.islice(side, len(own)))) for _, own in examples] for side in sides
        )
        return cls(writer, examples, ours, floats)

    def added_to(self, score: Score, output: str) -> Score:
        """The score of single steps, with that of whole answers, which then leads it."""
        sound = [
            torch.tensor([[text.is_sound, 1] for text in side]).double()
            for side in (self.ours, self.floats)
        ]
        if isinstance(self.writer, Continuing):
            loop = read(output, SOUND_CONTINUATIONS, sound)
            return replace(score, readings=(*score.readings, *filter(None, [loop])))
        by_text = self._readings(output)
        lengths = torch.tensor([len(str(text)) for text in self.floats])
        breakdown = [part for found in by_text[:1] for part in by_length(found, lengths)]
        readings = [
            *(reading for reading, _ in by_text),
            *filter(None, [read(output, SOUND_ANSWERS, sound)]),
        ]
        steps = (replace(reading, is_graded=False) for reading in score.readings)
        # Without a word in the float model's texts, only the empty answers are left to count.
        found_nothing = not any(map(str, self.floats))
        return Score(
            readings[0],
            (*readings, *steps),
            score.distillation_loss,
            len(self.examples),
            found_nothing,
            Parts(breakdown=tuple(breakdown)),
        )

    def _readings(self, output: str) -> list[RowReading]:
        measure, floats = TEXT_MEASURES[self.writer.task], list(map(str, self.floats))
        ours, references = list(map(str, self.ours)), [e.reference for e, _ in self.examples]
        found: list[RowReading] = []
        if None not in references:
            sides = [measure.statistics(side, references) for side in (ours, floats)]
            if reading := read(output, measure.on_references, sides):
                found.append((reading, sides))
        sides = [measure.statistics(ours, floats)]
        if reading := read(output, measure.against_float, sides):
            # References know better whether other words are worse ones.
            found.append((replace(reading, is_graded=not found), sides))
        return found

    def changed_rows(self) -> list[ChangedRow]:
        """Loops and empty answers first, and then the texts that differ most."""
        rows = []
        for number, (ours, floats) in enumerate(zip(self.ours, self.floats, strict=True)):
            if str(ours) != str(floats):
                example, own = self.examples[number]
                source = self.writer.shown(example, [row.piece for row in own])
                cells = tuple(_cell(str(text)) for text in (source, floats, ours))
                change = _unshared(str(ours), str(floats)) + floats.is_sound - ours.is_sound
                rows.append(ChangedRow(change, own[0].example, cells))
        return heapq.nlargest(SHOWN, rows)


def _unshared(left: str, right: str) -> float:
    """The share of their words that only one of two texts has."""
    first, second = set(left.split()), set(right.split())
    return len(first ^ second) / max(len(first | second), 1)


def _cell(text: str) -> Cell:
    return Cell(shortened(text, _MOST_CHARACTERS) or "(nothing)")
