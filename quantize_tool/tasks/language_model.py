"""The next token of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.classes import DIVERGENCE, Classes
from quantize_tool.tasks.clues import Clues, padding_mask
from quantize_tool.tasks.labels import bad_shape
from quantize_tool.tasks.losses import cross_entropies, divergences
from quantize_tool.tasks.measures import AGREEMENT, Measure, Statistics, mean_of, row_sums, shares
from quantize_tool.tasks.task import RowLayout


def _perplexity(statistics: Tensor) -> float:
    return float(torch.tensor(mean_of(statistics), dtype=torch.float64).exp())


PERPLEXITY = Measure("perplexity", _perplexity, shares(0.05, 1.0), "", lower_is_better=True)


@dataclass(frozen=True, kw_only=True)
class LanguageModel(Classes):
    """The next token. Labels are the tokens, as Hugging Face has them, or already the next ones."""

    name = "language-model"
    predicts_tokens = True

    #: The input that holds the tokens.
    tokens: str
    #: Softened over a whole vocabulary, the scores would spend bits on words that never come.
    temperature: float = 1.0

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        tokens = _token_input(clues)
        if tokens is None or clues.values.shape[-1] not in clues.table_sizes:
            return 0
        if clues.is_named("hidden", "embed") or not _is_causal(clues, tokens):
            return 0
        return 1.5 * (clues.labels is None or len(clues.label_shape) == 1)

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        tokens = _token_input(clues)
        if tokens is None or clues.inputs[tokens].max() >= clues.values.shape[-1]:
            raise InputError(
                "A language model takes tokens and gives [rows, tokens, vocabulary], but this "
                f"output's shape is {list(clues.values.shape)}."
            )
        if not _is_causal(clues, tokens):
            raise InputError("The model reads later tokens too, so it has no perplexity.")
        if clues.labels is not None and clues.label_shape != clues.row_shape[:1]:
            raise bad_shape(clues.label_shape, clues.row_shape, "a label for each token")
        return cls(
            output=clues.name,
            classes=clues.values.shape[-1],
            has_positions=True,
            gives_probabilities=clues.gives_probabilities,
            tokens=tokens,
        )

    @property
    def may_mark_positions(self) -> bool:
        return False

    def chance(self) -> None:
        return None

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        # nanoGPT and its kin mark what is ignored with -1.
        return super().targets(labels.long().where(labels != -1, IGNORED_LABEL), rows)

    def targets_of(self, batch: FeedBatch) -> Tensor | None:
        """For each position the token that follows it. Without labels, the text gives them."""
        if not self.reads_labels:
            return None
        tokens = RowLayout(int(self.layout.steps_first)).rows_first(
            batch.feed[self.tokens], len(batch)
        )
        labels = super().targets_of(batch)
        labels = tokens.long() if labels is None else labels
        if labels.shape != tokens.shape:
            raise bad_shape(labels.shape[1:], tokens.shape[1:], "a label for each token")
        real = self.unpadded(tokens, batch)
        labels = labels if real is None else labels.where(real, IGNORED_LABEL)
        if not ((labels == tokens) | (labels == IGNORED_LABEL)).all():
            return labels
        return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        logits, targets = self._aligned(values, targets, batch)
        return {PERPLEXITY: row_sums(cross_entropies(logits, targets), targets != IGNORED_LABEL)}

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        same = values.argmax(-1) == expected.argmax(-1)
        real, apart = (
            self.unpadded(values, batch),
            divergences(self.logits(values), self.logits(expected)),
        )
        return {AGREEMENT: row_sums(same, real), DIVERGENCE: row_sums(apart, real)}


def _token_input(clues: Clues) -> str | None:
    names = [
        name
        for name, x in clues.inputs.items()
        if clues.values.ndim == 3 and x.shape == clues.values.shape[:2]
        if not x.is_floating_point() and not any(w in name for w in ("mask", "type", "position"))
    ]
    return "decoder_input_ids" if "decoder_input_ids" in names else next(iter(names), None)


def _is_causal(clues: Clues, name: str) -> bool:
    """Whether the first half of the output is the same, whatever the later tokens are."""
    tokens = clues.inputs[name]
    half = tokens.shape[1] // 2
    other = torch.cat(
        [tokens[:, :half], torch.where(tokens[:, half:] > 0, tokens[:, half:] - 1, 1)], 1
    )
    change = (clues.run(clues.inputs | {name: other}) - clues.values).abs().nan_to_num(0).amax(-1)
    real = padding_mask(clues.batch)
    if real is not None and real.shape == change.shape:
        change = change * real
    return bool(half and change[:, :half].max() <= 1e-4 * change.max())
