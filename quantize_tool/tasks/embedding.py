"""One vector for each row, to be compared with others by its cosine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.clues import Clues
from quantize_tool.tasks.losses import squared_error
from quantize_tool.tasks.measures import Measure, Statistics, percent, points, row_sums
from quantize_tool.tasks.task import Shown, Task

NEIGHBOURS = 10
#: Among fewer rows, chance alone would keep a third of the neighbours.
_FEWEST_ROWS = 3 * NEIGHBOURS
_MOST_ROWS = 10_000
_FEWEST_PAIRS = 10
#: The token states are an output too, but it is the pooled vector that people use.
_TOKEN_WEIGHT = 0.1


def _kept_neighbours(vectors: Tensor) -> Tensor | None:
    """Each row's (neighbours kept, neighbours), from [rows, (quantized, float), width]."""
    if len(vectors) < _FEWEST_ROWS:
        return None
    vectors = vectors[:: -(-len(vectors) // _MOST_ROWS)]
    kept = []
    for rows in torch.arange(len(vectors)).split(1024):
        found, wanted = (vectors[rows, side] @ vectors[:, side].T for side in (0, 1))
        for cosines in (found, wanted):
            cosines[torch.arange(len(rows)), rows] = -torch.inf
        # By the cosine and not the row's number, as copies of one text tie.
        bar = wanted.topk(NEIGHBOURS).values[:, -1:] - 1e-6
        kept.append(wanted.gather(1, found.topk(NEIGHBOURS).indices) >= bar)
    return row_sums(torch.cat(kept))


def _scored_pairs(statistics: Tensor) -> Tensor | None:
    """Each whole pair's (cosine, score), from each row's (pair number, score, *vector)."""
    ordered = statistics[statistics[:, 0].argsort(stable=True)]
    whole = ordered[:-1, 0] == ordered[1:, 0]
    first, second = ordered[:-1][whole], ordered[1:][whole]
    pairs = torch.stack([(first[:, 2:] * second[:, 2:]).sum(1), first[:, 1]], 1)
    return pairs if len(pairs) >= _FEWEST_PAIRS else None


def _spearman(pairs: Tensor) -> float:
    columns = pairs.T.contiguous()
    ordered = columns.sort(1).values
    # Equal values share the mean of their ranks.
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    return 100 * float(ranks.double().corrcoef()[0, 1])


SPEARMAN = Measure("Spearman", _spearman, unit="", is_coarse=True, prepare=_scored_pairs)
NEIGHBOURS_KEPT = Measure(
    "neighbours kept", percent, points(20, 50), is_coarse=True, prepare=_kept_neighbours
)
COSINE = Measure("cosine", percent, points(10, 30), "", judges_one_row=True)


@dataclass(frozen=True, kw_only=True)
class Embedding(Task):
    """A vector a row. Labels are (pair number, score), the same for the two rows of a pair."""

    name = "embedding"
    trains_on_labels = False

    pooling: nn.Module | None = field(default=None, repr=False)

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        values = clues.values
        if values.ndim < 2 or values[0].numel() < 8:
            return 0
        is_named = clues.is_named("embed", "hidden_state", "pooler") or clues.pooling is not None
        if clues.labels is not None and clues.label_shape != (2,):
            return 1.3 * (is_named and not clues.label_shape)
        if is_named:
            return 1.3
        return 1.3 * (values.ndim == 2 and bool((values.norm(dim=1) - 1).abs().max() < 1e-3))

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        if clues.values.ndim < 2 or clues.values[0].numel() < 2:
            raise InputError("An embedding is a vector, but the model gives one number a row.")
        if clues.is_named("logits") and clues.values.shape[-1] in clues.table_sizes - {2}:
            raise InputError("The model gives scores for tokens, not their hidden states.")
        # Classes of the rows, as in a folder of images, say nothing about their vectors.
        has_pairs = clues.labels is None or clues.label_shape == (2,)
        return cls(output=clues.name, pooling=clues.pooling, reads_labels=has_pairs)

    @property
    def may_mark_positions(self) -> bool:
        return False

    def targets(self, labels: Tensor, rows: Sequence[int] = ()) -> Tensor:
        if self.reads_labels and labels.shape[1:] != (2,):
            raise InputError("An embedding model is scored on pairs of texts, each with a score.")
        return labels

    def vectors(self, values: Tensor, batch: FeedBatch) -> Tensor:
        """One vector a row: by the model's own pooling, or else the mean over its positions."""
        values = values.float()
        if values.ndim != 3:
            return values if values.ndim == 2 else values.flatten(2).mean(2)
        real = self.unpadded(values, batch)
        real = values.new_ones(values.shape[:2], dtype=torch.bool) if real is None else real
        if self.pooling is not None:
            pooled: Tensor = self.pooling.to(values.device)(values, real.long())
            return pooled.float()
        return values.where(real[..., None], 0).sum(1) / real.sum(1, keepdim=True).clamp(min=1)

    def loss(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Tensor:
        raise NotImplementedError("Scored pairs are for scoring alone.")

    def distance(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, temperature: float
    ) -> Tensor:
        found, wanted = self.vectors(values, batch), self.vectors(expected, batch)
        # Vectors share a large mean, and only what sets them apart decides their neighbours.
        variance = wanted.var(0, correction=0).mean() + 0.05 * wanted.square().mean()
        error = squared_error(found, wanted) / variance.clamp(min=1e-12)
        if values.ndim == 2:
            return error
        return error + _TOKEN_WEIGHT * super().distance(values, expected, batch, temperature)

    def _directions(self, values: Tensor, batch: FeedBatch) -> Tensor:
        return F.normalize(self.vectors(values, batch)).cpu()

    def against_labels(self, values: Tensor, targets: Tensor, batch: FeedBatch) -> Statistics:
        return {SPEARMAN: torch.cat([targets.cpu().float(), self._directions(values, batch)], 1)}

    def against_float(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Statistics:
        found, wanted = self._directions(values, batch), self._directions(expected, batch)
        return {
            NEIGHBOURS_KEPT: torch.stack([found, wanted], 1),
            COSINE: row_sums((found * wanted).sum(1)),
        }

    def shown(
        self, values: Tensor, expected: Tensor, batch: FeedBatch, name_of: Callable[[int], str]
    ) -> tuple[Shown, Shown]:
        return f"cosine {1 - float(self.changes(values, expected, batch)):.3f} with float", ""

    def changes(self, values: Tensor, expected: Tensor, batch: FeedBatch) -> Tensor:
        return 1 - (self._directions(values, batch) * self._directions(expected, batch)).sum(1)
