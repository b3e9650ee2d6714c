"""`Task`: what an output means, and so how to train it and score it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.groups import runs
from quantize_tool.tasks.clues import Clues, padding_mask
from quantize_tool.tasks.foreground import Foreground, at_positions
from quantize_tool.tasks.losses import TEMPERATURE, relative_error
from quantize_tool.tasks.measures import Statistics, row_means
from quantize_tool.tasks.rare import Hits

Outputs = Mapping[str, Tensor]
#: Text, a mask of shape [height, width], or a floating-point picture with its channels first.
Shown = str | Tensor
#: In pixels, the most that the report shows of a picture's longer side.
SHOWN_SIDE = 288
ROWS = ("row", "rows")


def first_values(x: Tensor) -> str:
    shown = ", ".join(f"{value:.3g}" for value in x.flatten()[:6].tolist())
    return shown + ", …" * (x.numel() > 6)


def shortened(text: str, characters: int) -> str:
    return text[:characters] + "…" * (len(text) > characters)


@dataclass(frozen=True)
class RowLayout:
    """Where a tensor has its rows."""

    #: None if it has no batch, as a loss has none.
    axis: int | None = 0
    #: How rows and steps are ordered where the model flattens both into that axis.
    steps_first: bool = False

    def rows_first(self, x: Tensor, rows: int) -> Tensor:
        if self.axis is None or not x.ndim:
            return x[None]
        if self.axis < x.ndim and (not self.axis or x.shape[self.axis] % rows == 0):
            x = x.movedim(self.axis, 0)
        if len(x) <= rows or len(x) % rows:
            return x
        if self.steps_first:
            return torch.unflatten(x, 0, (-1, rows)).transpose(0, 1)
        return torch.unflatten(x, 0, (rows, -1))


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """The meaning of one output. The main output's task also holds those of the others.

    A new task is a subclass in a file of this package, with a `name` and the abstract methods.
    In those, `values`, `expected` and `targets` have their rows on the first axis.
    """

    #: What `task` calls it.
    name: ClassVar[str]
    #: False where labels serve only for scoring.
    trains_on_labels: ClassVar[bool] = True
    has_class_logits: ClassVar[bool] = False
    predicts_tokens: ClassVar[bool] = False
    #: False where the three digits of bf16 are too few to train in.
    tolerates_bf16: ClassVar[bool] = False
    #: A distance that none of its measures shows. As a relative squared error this is 50 dB.
    harmless_distance: ClassVar[float] = 1e-5
    #: False where the task's own measures already see through a large background.
    counts_background: ClassVar[bool] = True
    #: True if a group of rows is one case to score, as a query's passages or a text's windows are.
    scores_groups: ClassVar[bool] = False
    #: What the user calls one case and several. If that is a row, a group's rows are windows.
    case_names: ClassVar[tuple[str, str]] = ROWS
    #: The outputs that `values` reads beside the main one, which get no task of their own.
    further_outputs: ClassVar[tuple[str, ...]] = ()

    output: str
    layout: RowLayout = RowLayout()
    #: False if nothing but the look of the output speaks for this task.
    is_certain: bool = True
    #: False if the data's labels are for the user's own loss or metric alone.
    reads_labels: bool = True
    #: True if the second axis is that of a padded text.
    follows_tokens: bool = False
    #: True if the output is what a softmax or a sigmoid gives.
    gives_probabilities: bool = False
    #: Softens the scores for the curvature, and so lets less likely choices count.
    temperature: float = TEMPERATURE
    #: The share of this output in the distillation loss. Below 1 it has no say in the verdict.
    weight: float = 1.0
    #: Why the output is neither scored nor fitted for, if it is not.
    why_idle: str = ""
    #: Whether rare things and long rows are scored on their own too, which only a verdict needs.
    scores_parts: bool = False
    class_names: Sequence[str] = ()
    others: tuple["Task", ...] = ()
    foregrounds: tuple[Foreground, ...] = ()

    @classmethod
    @abstractmethod
    def likelihood(cls, clues: Clues) -> float:
        """How well the clues speak for this task: 0 is not at all, and 1 or more is certain."""

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        """The task for this output. Raises InputError with the cause if it cannot be one."""
        return cls(output=clues.name)

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        """Checked labels in the task's own form. It accepts its own result; `rows` numbers them."""
        return labels

    @abstractmethod
    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        """The loss on labels."""

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        """The distillation loss of this output: smooth, and 0 where the two are equal."""
        real = self.unpadded(values, batch)
        if real is not None:
            values, expected = values[real], expected[real]
        return relative_error(values, expected)

    @abstractmethod
    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        """The measures on labels."""

    @abstractmethod
    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        """The measures that need no labels."""

    def hits(
        self, values: Tensor, expected: Tensor, targets: Tensor | None, batch: FeedBatch
    ) -> Hits:
        """Both models' hits on each thing that may be rare: in the targets, or else `expected`."""
        return {}

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        """For each of the `cases`, how far it is from the float model's."""
        real = self.unpadded(values, batch)
        errors = (values.float() - expected.float()).square().nan_to_num(0, 0, 0)
        return row_means(errors if real is None else errors.flatten(2).mean(2), real)

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        """One case of the quantized and of the float model, for the report."""
        return first_values(values), first_values(expected)

    def shown_input(self, batch: FeedBatch) -> str | None:
        """The input of one case, for the report. None leaves it to the report."""
        return None

    def cases(self, batch: FeedBatch) -> list[slice]:
        """The rows of each thing that is scored."""
        groups = [origin.group for origin in batch.origins if self.scores_groups]
        return [slice(rows.start, rows.stop) for rows in runs(groups or range(len(batch)))]

    def by_case(self, x: Tensor, batch: FeedBatch, fill: float) -> Tensor:
        """`x` as [cases, rows of a case, ...], with `fill` where a case has fewer rows."""
        return pad_sequence([x[rows] for rows in self.cases(batch)], True, fill)

    def remark(self, case_sizes: Sequence[int]) -> str:
        """A sentence for the summary on what could not be scored, from the rows of each case."""
        return ""

    def given_rows(self, batch: FeedBatch) -> int:
        """How many of the user's rows the batch holds, however many windows each has."""
        are_windows = self.scores_groups and self.case_names == ROWS
        return len(self.cases(batch)) if are_windows else len(batch)

    def class_logits(self, outputs: Outputs) -> Tensor:
        """The main output as logits of shape [positions, classes], if `has_class_logits`."""
        raise NotImplementedError

    @property
    def may_mark_positions(self) -> bool:
        """Whether to look for a foreground in this output."""
        return True

    def chance(self) -> float | None:
        """What guessing scores on the first measure, where that is known."""
        return None

    def unpadded(self, values: Tensor, batch: FeedBatch) -> Tensor | None:
        """True at the real tokens, of shape [rows, tokens]; None if there is no padding."""
        mask = padding_mask(batch) if self.follows_tokens else None
        return mask if mask is not None and mask.shape == values.shape[:2] else None

    def is_real(self, values: Tensor, batch: FeedBatch) -> Tensor:
        """`unpadded`, in the shape of `values`."""
        real = self.unpadded(values, batch)
        if real is None:
            return torch.ones_like(values, dtype=torch.bool)
        return real.reshape(*real.shape, *[1] * (values.ndim - 2)).expand_as(values)

    def values(self, outputs: Outputs, batch: FeedBatch) -> Tensor:
        # In train mode a model may add outputs, which renames the first.
        output = outputs.get(self.output, next(iter(outputs.values())))
        return self.layout.rows_first(output, len(batch))

    def targets_of(self, batch: FeedBatch) -> Tensor | None:
        if batch.labels is None or not self.reads_labels:
            return None
        return self.targets(self.layout.rows_first(batch.labels, len(batch)), batch.rows)

    def label_loss(self, outputs: Outputs, batch: FeedBatch) -> Tensor:
        """The loss of the main output on the batch's labels."""
        targets = self.targets_of(batch)
        assert targets is not None
        return self.loss(self.values(outputs, batch), targets, batch)

    def distillation_loss(
        self, student: Outputs, teacher: Outputs, batch: FeedBatch, temperature: float = 1.0
    ) -> Tensor:
        """The differentiable distance between all outputs of two models, without the padding."""
        compared = list(self.compared(student, teacher, batch))
        terms = [
            task.weight * task.distance(values, expected, batch, temperature)
            for task, values, expected in compared
        ]
        teacher_values = {task.output: expected for task, _, expected in compared}
        for foreground in self.foregrounds:
            if foreground.output in teacher_values:
                marked = foreground.marks(teacher_values[foreground.output]) >= 0
                for _, *pair in compared if marked.any() else ():
                    values, expected = (at_positions(x, marked) for x in pair)
                    if values is not None and expected is not None:
                        terms.append(relative_error(values[marked], expected[marked]))
        return torch.stack(terms).sum()

    def compared(
        self, student: Outputs, teacher: Outputs, batch: FeedBatch
    ) -> Iterator[tuple["Task", Tensor, Tensor]]:
        """Each output's task, with the student's values and the teacher's."""
        yield self, self.values(student, batch), self.values(teacher, batch)
        for task in self.others:
            if task.output in student and task.output in teacher and not task.why_idle:
                values, expected = task.values(student, batch), task.values(teacher, batch)
                if values.shape == expected.shape:
                    yield task, values, expected
