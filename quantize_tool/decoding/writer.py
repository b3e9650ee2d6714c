"""`Writer`: all that turns an example into a text, but the weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from quantize_tool.decoding.greedy import end_tokens
from quantize_tool.decoding.module_steps import ModuleSteps
from quantize_tool.inputs.examples.example import Example
from quantize_tool.runtime.steps import open_steps
from quantize_tool.support.batches import Batch

#: As much of an example as the model takes at once: tokens, or samples of sound.
Piece = TypeVar("Piece")


@dataclass(frozen=True)
class Answer:
    text: str
    #: All that the decoder has read and written.
    tokens: Sequence[int] = ()
    #: How many of those it wrote.
    written: int = 0
    #: False if it was stopped before it came to an end.
    is_finished: bool = True


@dataclass(frozen=True)
class Writer(ABC, Generic[Piece]):
    """An engine runs the weights: those of the float model, or of saved files."""

    #: The name of its task.
    task: ClassVar[str]
    #: The pieces to decode at once.
    batch_size: ClassVar[int]

    config: Any
    generation_config: Any
    tokenizer: Any
    feature_extractor: Any = None
    #: Goes before each text that does not start with it.
    prompt: str = ""
    #: The user's limit on the tokens of a text, and on those of an answer.
    max_length: int | None = None
    max_new_tokens: int | None = None

    @abstractmethod
    def pieces(self, example: Example) -> list[Piece]:
        """The example in parts that fit the model. Their answers, joined, are its answer."""

    @abstractmethod
    def batch(self, pieces: Sequence[Piece], tokens: Sequence[Sequence[int]]) -> Batch:
        """The float model's arguments for these pieces, and for their answers' tokens."""

    @abstractmethod
    def write(self, engine: Any, pieces: Sequence[Piece]) -> list[Answer]: ...

    def shown(self, example: Example, pieces: Sequence[Piece]) -> str:
        return example.source.name if isinstance(example.source, Path) else str(example.source)

    def float_engine(self, module: Any) -> Any:
        return ModuleSteps(module)

    def saved_engine(self, folder: Path, kernels: bool | None = None) -> Any:
        return open_steps(folder, kernels=kernels)

    def write_all(self, engine: Any, pieces: Sequence[Piece]) -> list[Answer]:
        """In batches of pieces of like length, which tend to end together."""
        order = sorted(range(len(pieces)), key=lambda n: len(pieces[n]))  # type: ignore[arg-type]
        found: dict[int, Answer] = {}
        for start in range(0, len(order), self.batch_size):
            some = order[start : start + self.batch_size]
            found |= zip(some, self.write(engine, [pieces[n] for n in some]), strict=True)
        return [found[number] for number in range(len(pieces))]

    def _answer(self, prompt: Sequence[int], new: Sequence[int]) -> Answer:
        is_finished = bool(new) and new[-1] in end_tokens(self.generation_config)
        text = self.tokenizer.decode(new[: len(new) - is_finished], skip_special_tokens=True)
        return Answer(text, [*prompt, *new], len(new), is_finished)


def padded(rows: Sequence[Sequence[int]], filler: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows at one length, and the mask. By default each is filled with its own first token."""
    length = max(2, *map(len, rows))
    filled = [[*row, *[row[0] if filler is None else filler] * (length - len(row))] for row in rows]
    mask = torch.arange(length) < torch.tensor([[len(row)] for row in rows])
    return torch.tensor(filled), mask.long()
