"""Rows to fit and score on that still know the examples which they came from."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantize_tool.decoding.writer import Answer, Writer
from quantize_tool.inputs.examples.example import Example
from quantize_tool.support.batches import Batch, Data, Rows


@dataclass(frozen=True)
class Row:
    #: The number of its example.
    example: int
    piece: Any
    #: What the decoder reads, and then predicts.
    tokens: Sequence[int] = ()
    #: The float model's answer to the piece, if it has been asked.
    answer: Answer | None = None


@dataclass(frozen=True)
class ExampleRows(Rows):
    writer: Writer[Any]
    examples: Sequence[Example]
    rows: Sequence[Row]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> Batch:
        rows = [self.rows[index] for index in indices]
        return self.writer.batch([row.piece for row in rows], [row.tokens for row in rows])


def examples_in(data: Data) -> list[tuple[Example, list[Row]]]:
    """The whole examples among some rows, or else their parts, which have no references."""
    data, chosen = data.in_source() if isinstance(data, Rows) else (data, ())
    if not isinstance(data, ExampleRows):
        return []
    sizes, grouped = Counter(row.example for row in data.rows), defaultdict(list)
    for row in (data.rows[index] for index in sorted(chosen)):
        grouped[row.example].append(row)
    whole = [(data.examples[n], rows) for n, rows in grouped.items() if len(rows) == sizes[n]]
    return whole or [(replace(data.examples[n], reference=None), r) for n, r in grouped.items()]
