"""A tag for each word, scored by the entities that the tags mark."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.support.batches import IGNORED_LABEL, FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.classes import DIVERGENCE, Classes
from quantize_tool.tasks.clues import Clues, token_spans
from quantize_tool.tasks.entities import Entity, TagScheme
from quantize_tool.tasks.losses import divergences
from quantize_tool.tasks.measures import AGREEMENT, Measure, Statistics, percent, points, row_sums
from quantize_tool.tasks.rare import Hits, PartKind
from quantize_tool.tasks.task import Shown

ENTITY_F1 = Measure("entity F1", percent, is_coarse=True, counts_cases=True)
FLOAT_ENTITY_F1 = replace(ENTITY_F1, name="F1 on float's entities", limits=points(5, 30))
_WORD_AGREEMENT = replace(AGREEMENT, name="agreement on the words", limits=None)

#: A word's first token gives its tag, but the clients' pipelines show the later ones too.
_LATER_TOKEN_WEIGHT = 0.25


@dataclass(frozen=True, kw_only=True)
class Tagging(Classes):
    """Labels are a class for each token, of which all but a word's first are ignored."""

    name = "tagging"
    scores_groups = True

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        return 0  # Logits do not show where words start. The config and the reader do.

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        values = clues.values
        if values.ndim != 3 or values.shape[2] < 2 or values.shape[1] != clues.first_input.shape[1]:
            raise InputError(
                "A tagger gives [rows, tokens, tags], but this output's shape is "
                f"{list(values.shape)}."
            )
        return replace(super().for_output(clues), class_axis=-1, has_positions=True)

    @cached_property
    def _scheme(self) -> TagScheme:
        is_named = len(self.class_names) == self.classes
        names = self.class_names if is_named else list(map(str, range(self.classes)))
        return TagScheme(names, self.untagged)

    @property
    def may_mark_positions(self) -> bool:
        return False

    def chance(self) -> float:
        return 0

    def _tokens(self, values: Tensor, batch: FeedBatch) -> tuple[Tensor, Tensor]:
        """True at the tokens of words, and at the first of each word."""
        if batch.origins:
            starts = token_spans(batch, values.shape[1])[..., 0].to(values.device)
            return starts >= 0, (starts >= 0) & (starts != F.pad(starts, (1, -1), value=-1))
        real, targets = self.is_real(values, batch)[..., 0], self.targets_of(batch)
        return real, real if targets is None else real & (targets != IGNORED_LABEL)

    def _entities(self, tags: Tensor, words: Tensor) -> list[set[Entity]]:
        rows = zip(tags.cpu(), words.cpu(), strict=True)
        return [self._scheme.entities(row[is_word].tolist()) for row, is_word in rows]

    def _counts(self, values: Tensor, tags: Tensor, batch: FeedBatch) -> Tensor:
        """[texts, (entities that both mark, the two counts added), kinds], against these tags."""
        words = self._tokens(values, batch)[1] & (tags != IGNORED_LABEL)
        counts = torch.zeros(len(values), 2, len(self._scheme.kinds), dtype=torch.float64).numpy()
        sides = (self._entities(x, words) for x in (values.argmax(-1), tags))
        for row, (found, wanted) in enumerate(zip(*sides, strict=True)):
            for entity in (*found, *wanted):
                counts[row, :, entity.kind] += (entity in found and entity in wanted) / 2, 1
        return self.by_case(torch.from_numpy(counts), batch, 0).sum(1)

    def _f1_sums(self, values: Tensor, tags: Tensor, batch: FeedBatch) -> Tensor:
        return self._counts(values, tags, batch).sum(2) * torch.tensor([2, 1])

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        in_words, firsts = self._tokens(values, batch)
        weights = torch.where(firsts, 1, _LATER_TOKEN_WEIGHT * in_words)
        found = divergences(self.logits(values), self.logits(expected), temperature)
        return (found.where(in_words, 0) * weights).sum() / weights.sum().clamp(min=1)

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        return {ENTITY_F1: self._f1_sums(values, self._aligned(values, targets, batch)[1], batch)}

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        words, tags = self._tokens(values, batch)[1], expected.argmax(-1)
        return {
            FLOAT_ENTITY_F1: self._f1_sums(values, tags, batch),
            _WORD_AGREEMENT: row_sums(values.argmax(-1) == tags, words),
            DIVERGENCE: row_sums(divergences(self.logits(values), self.logits(expected)), words),
        }

    def hits(
        self, values: Tensor, expected: Tensor, targets: Tensor | None, batch: FeedBatch
    ) -> Hits:
        tags = expected.argmax(-1) if targets is None else self._aligned(values, targets, batch)[1]

        def overlaps(side: Tensor) -> Tensor:
            both, added = self._counts(side, tags, batch).unbind(1)
            return torch.stack([both, added - both], 1)

        kind = PartKind("entity class", "entity classes", self._scheme.kinds)
        return {kind: (overlaps(values), overlaps(expected))}

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        """The entities that only one of the models marks."""
        shared, added = self._f1_sums(values, expected.argmax(-1), batch).unbind(1)
        return added - shared

    def shown_input(self, batch: FeedBatch) -> str | None:
        return batch.origins[0].text if batch.origins else None

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        """For each model, the entities that the other does not mark."""
        if not batch.origins:
            return super().shown(values, expected, batch, name_of)
        words, spans = self._tokens(values, batch)[1].cpu(), token_spans(batch, values.shape[1])
        found, wanted = (self._entities(x.argmax(-1), words) for x in (values, expected))

        def only_in(own: list[set[Entity]], other: list[set[Entity]]) -> str:
            lines = []
            for row, origin in enumerate(batch.origins):
                places = spans[row, words[row]].tolist()
                for kind, first, last in sorted(own[row] - other[row], key=lambda x: x.first):
                    text = origin.text[places[first][0] : places[last][1]]
                    lines.append(f"{text} ({self._scheme.kinds[kind]})")
            return "\n".join(lines) or "(no other entity)"

        return only_in(found, wanted), only_in(wanted, found)
