"""A score for each passage, of which the order within a query is what counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks import ranking_measures as of_a_query
from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.labels import bad_shape, refuse_labels
from quantize_tool.tasks.losses import (
    LOWEST_LOGIT,
    divergences,
    log_odds,
    masked_mean,
    squared_error,
)
from quantize_tool.tasks.measures import Measure, Statistics, case_sums, percent, points
from quantize_tool.tasks.r_squared import r_squared_sums
from quantize_tool.tasks.regression import R_SQUARED_AGREEMENT
from quantize_tool.tasks.task import Shown, Task, shortened

NDCG = Measure(f"nDCG@{of_a_query.DEPTH}", percent, unit="", is_coarse=True, counts_cases=True)
MRR = replace(NDCG, name="MRR")
TOP_KEPT = Measure("top passage kept", percent, points(10, 40), is_coarse=True, counts_cases=True)
RANK_CORRELATION = Measure("rank correlation", percent, points(10, 40), "")
_SCORE_AGREEMENT = replace(R_SQUARED_AGREEMENT, name="agreement of the scores", limits=None)

#: The weight of each score's own error, which holds the lower places and a user's threshold.
_SCORE_WEIGHT = 0.05
_SHOWN_PASSAGES, _SHOWN_CHARACTERS = 3, 70


@dataclass(frozen=True, kw_only=True)
class Ranking(Task):
    """One score a row, or the logits of (irrelevant, relevant). A label is the relevance."""

    name = "ranking"
    scores_groups = True
    case_names = ("query", "queries")
    harmless_distance = 0.002

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        return 0  # A score looks like any other. The reader sees that the queries repeat.

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        if clues.values[0].numel() > 2 or clues.values.ndim > 2:
            raise InputError(
                "A reranker gives one score or two logits for a pair, but this output's shape is "
                f"{list(clues.values.shape)}."
            )
        if clues.labels is not None and not clues.batch.origins:
            raise InputError(
                "The rows do not say which belong to one query. Give a table with the columns "
                "query, passage and relevance."
            )
        return cls(output=clues.name, gives_probabilities=clues.gives_probabilities)

    def scores(self, values: Tensor) -> Tensor:
        """Each row's score, as a logit."""
        values = values.float().reshape(len(values), -1)
        if self.gives_probabilities:
            return log_odds(values[:, -1])
        return values[:, 0] if values.shape[1] == 1 else values[:, 1] - values[:, 0]

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        if labels.numel() != len(labels):
            raise bad_shape(labels.shape[1:], (1,), "one relevance for each passage")
        refuse_labels(labels, labels < 0, rows, "a relevance is 0 or more.")
        return labels.flatten().float()

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        """The cross-entropy from each query's shares of relevance to the softmax of its scores."""
        chances = self.by_case(self.scores(values), batch, LOWEST_LOGIT).log_softmax(1)
        relevance = self.by_case(targets, batch, 0)
        totals = relevance.sum(1)
        return masked_mean(-(relevance * chances).sum(1) / totals.clamp(min=1e-12), totals > 0)

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        found, wanted = self.scores(values), self.scores(expected)
        lists = [self.by_case(x, batch, LOWEST_LOGIT) for x in (found, wanted)]
        within_queries = divergences(lists[0], lists[1], temperature).mean()
        return within_queries + _SCORE_WEIGHT * squared_error(found, wanted)

    def _by_query(
        self,
        measure: Callable[[Tensor, Tensor], float | None],
        values: Tensor,
        others: Tensor,
        batch: FeedBatch,
    ) -> Tensor:
        """Each query's (figure, 1), or zeros for one that cannot be ranked."""
        scores, others = (x.nan_to_num().cpu().double() for x in (self.scores(values), others))
        queries = ((scores[rows], others[rows]) for rows in self.cases(batch))
        return case_sums(measure(*query) if len(query[0]) > 1 else None for query in queries)

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        return {
            NDCG: self._by_query(of_a_query.ndcg, values, targets, batch),
            MRR: self._by_query(of_a_query.reciprocal_rank, values, targets, batch),
        }

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        found, wanted = self.scores(values), self.scores(expected)
        every = torch.ones_like(found, dtype=torch.bool)
        return {
            TOP_KEPT: self._by_query(of_a_query.top_kept, values, wanted, batch),
            RANK_CORRELATION: self._by_query(of_a_query.rank_correlation, values, wanted, batch),
            _SCORE_AGREEMENT: r_squared_sums(found, wanted, every, 1),
        }

    def remark(self, case_sizes: Sequence[int]) -> str:
        if not (alone := case_sizes.count(1)):
            return ""
        return f"{alone:,} of the {len(case_sizes):,} queries have one passage, and are not ranked."

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        """The float model's score that is lost at each of the places that are shown."""

        def lost(scores: Tensor, wanted: Tensor) -> float:
            order = scores.argsort(descending=True)[:_SHOWN_PASSAGES]
            gaps = wanted.topk(len(order)).values - wanted[order]
            return float((gaps.abs() / torch.arange(1, len(order) + 1).square()).sum())

        return self._by_query(lost, values, self.scores(expected), batch)[:, 0]

    def shown_input(self, batch: FeedBatch) -> str | None:
        return batch.origins[0].question if batch.origins else None

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        def best(scores: Tensor) -> str:
            rows = scores.argsort(descending=True)[:_SHOWN_PASSAGES].tolist()
            texts = (shortened(batch.origins[row].text, _SHOWN_CHARACTERS) for row in rows)
            return "\n".join(
                f"{place}. {text} ({scores[row]:.2f})"
                for place, (row, text) in enumerate(zip(rows, texts, strict=True), 1)
            )

        return best(self.scores(values)), best(self.scores(expected))
