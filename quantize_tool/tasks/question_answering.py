"""The span of a context that answers a question."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.answers import best_answer, exact_match, origins_of_tokens, word_f1
from quantize_tool.tasks.classes import DIVERGENCE
from quantize_tool.tasks.clues import Clues, token_spans
from quantize_tool.tasks.labels import bad_shape, refuse_labels
from quantize_tool.tasks.losses import LOWEST_LOGIT, cross_entropies, divergences, masked_mean
from quantize_tool.tasks.measures import Measure, Statistics, case_sums, percent, points, row_sums
from quantize_tool.tasks.task import Outputs, Shown, Task

ANSWER_F1 = Measure("answer F1", percent, is_coarse=True)
EXACT_MATCH = Measure("exact match", percent, is_coarse=True)
FLOAT_SPAN_F1 = replace(ANSWER_F1, name="F1 on float's spans", limits=points(10, 40))
_SAME_ANSWER = replace(EXACT_MATCH, name="agreement on the answers", limits=None)

_START, _END = "start_logits", "end_logits"


@dataclass(frozen=True, kw_only=True)
class QuestionAnswering(Task):
    """Values are [rows, tokens, (start, end)]. A label is the answer's first and last token."""

    name = "question-answering"
    scores_groups = True
    further_outputs = (_END,)
    tolerates_bf16 = True
    harmless_distance = 0.002

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        return 0  # Token IDs do not say what the answer's text is. The config and the reader do.

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        if clues.name != _START or _END not in clues.output_names or clues.values.ndim != 2:
            raise InputError(
                f"A model that answers with a span gives {_START} and {_END}, each [rows, "
                f"tokens], but this one gives {', '.join(clues.output_names)}."
            )
        return cls(output=clues.name)

    def chance(self) -> float:
        return 0

    def values(self, outputs: Outputs, batch: FeedBatch) -> Tensor:
        return torch.stack([outputs[_START], outputs[_END]], -1).float()

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        if labels.shape[1:] != (2,):
            raise bad_shape(labels.shape[1:], ("tokens",), "an answer's first and last token")
        is_wrong = (labels != labels.long()) | (labels < 0) | (labels > labels[:, 1:])
        refuse_labels(labels, is_wrong, rows, "an answer is its first and its last token.")
        return labels.long()

    def _with_origins(self, batch: FeedBatch) -> FeedBatch:
        if batch.origins:
            return batch
        return replace(batch, origins=origins_of_tokens(batch, self.targets_of(batch)))

    def _choices(self, values: Tensor, batch: FeedBatch) -> Tensor:
        """The logits of the context, and of the first token, which stands for no answer."""
        is_choice = token_spans(self._with_origins(batch), values.shape[1]) >= 0
        is_choice[:, 0] = True
        return values.masked_fill(~is_choice.to(values.device), LOWEST_LOGIT)

    def _divergences(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float = 1.0
    ) -> Tensor:
        """[questions, (start, end)]. The windows of a question compete, as for its answer."""
        found, wanted = (
            self.by_case(self._choices(x, batch), batch, LOWEST_LOGIT).flatten(1, 2).mT
            for x in (values, expected)
        )
        return divergences(found, wanted, temperature)

    def _answers(self, values: Tensor, batch: FeedBatch) -> list[str]:
        batch, values = self._with_origins(batch), values.cpu()
        spans = token_spans(batch, values.shape[1])
        return [
            best_answer(values[rows], spans[rows], batch.origins[rows.start])
            for rows in self.cases(batch)
        ]

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        is_inside = targets < values.shape[1]
        logits = self._choices(values, batch).mT
        return masked_mean(
            cross_entropies(logits, targets.where(is_inside, IGNORED_LABEL)), is_inside
        )

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        return self._divergences(values, expected, batch, temperature).mean()

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        batch = self._with_origins(batch)
        right = [batch.origins[rows.start].answers or ("",) for rows in self.cases(batch)]
        pairs = list(zip(self._answers(values, batch), right, strict=True))
        return {
            measure: case_sums(max(match(found, x) for x in wanted) for found, wanted in pairs)
            for measure, match in ((ANSWER_F1, word_f1), (EXACT_MATCH, exact_match))
        }

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        found, wanted = self._answers(values, batch), self._answers(expected, batch)
        return {
            FLOAT_SPAN_F1: case_sums(map(word_f1, found, wanted)),
            _SAME_ANSWER: case_sums(map(exact_match, found, wanted)),
            DIVERGENCE: row_sums(self._divergences(values, expected, batch)),
        }

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        """Among answers that changed alike, those that the float model was surest of lead."""
        found = self.against_float(values, expected, batch)
        return (1 - found[FLOAT_SPAN_F1][:, 0]) * (1 + found[DIVERGENCE][:, 0])

    def shown_input(self, batch: FeedBatch) -> str | None:
        return f"{batch.origins[0].question}\n{batch.origins[0].text}" if batch.origins else None

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        (found,), (wanted,) = self._answers(values, batch), self._answers(expected, batch)
        kind = "" if batch.origins else "tokens "
        return kind + (found or "(no answer)"), kind + (wanted or "(no answer)")
