"""How good the order of one query's passages is. Equal scores never gain from the rows' order."""

import torch
from torch import Tensor

DEPTH = 10
#: Copies of a passage get scores this near, in batches of other shapes.
_SAME_SCORE = 1e-4


def _places(scores: Tensor) -> tuple[Tensor, Tensor]:
    """For each passage, how many score higher, and how many score at least as high."""
    falling = -scores.contiguous()
    ordered = falling.sort().values
    return torch.searchsorted(ordered, falling), torch.searchsorted(ordered, falling, right=True)


def ndcg(scores: Tensor, relevance: Tensor) -> float | None:
    """nDCG at `DEPTH`, with the relevance as the gain. Tied passages share their discounts."""
    if not relevance.any():
        return None
    discounts = 1 / torch.arange(2, len(scores) + 2, dtype=torch.float64).log2()
    discounts[DEPTH:] = 0
    totals = torch.cat([discounts.new_zeros(1), discounts.cumsum(0)])
    above, reached = _places(scores)
    gain = relevance @ ((totals[reached] - totals[above]) / (reached - above))
    return float(gain / (relevance.sort(descending=True).values @ discounts))


def reciprocal_rank(scores: Tensor, relevance: Tensor) -> float | None:
    """One over the place of the first relevant passage, which loses every tie."""
    if not relevance.any():
        return None
    return 1 / (1 + int((scores[relevance == 0] >= scores[relevance > 0].max()).sum()))


def top_kept(scores: Tensor, expected: Tensor) -> float:
    """1 if the best passage is the float model's best; a share where several tie for the top."""
    is_best = expected >= expected.max() - _SAME_SCORE
    return float(is_best[scores == scores.max()].double().mean())


def rank_correlation(scores: Tensor, expected: Tensor) -> float | None:
    """Spearman's. None where the float model has no order, and 0 where only the file has none."""
    if expected.max() - expected.min() <= _SAME_SCORE:
        return None
    ranks = torch.stack([torch.add(*_places(x)) for x in (scores, expected)])
    return float(ranks.double().corrcoef()[0, 1].nan_to_num(0))
