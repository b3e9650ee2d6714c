"""What a sentence encoder does after its transformer: pooling, dense layers and normalisation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _token_at(tokens: Tensor, mask: Tensor, position: Tensor | int) -> Tensor:
    """The token at a position counted from 1, on whichever side the padding is."""
    return (tokens * mask * (mask.cumsum(1) == position)).sum(1)


#: By sentence-transformers' names. Each takes (rows, tokens, width) and a mask (rows, tokens, 1).
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _token_at(tokens, mask, 1),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _weighted_mean(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _weighted_mean(tokens, mask * mask.cumsum(1)),
    "lasttoken": lambda tokens, mask: _token_at(tokens, mask, mask.sum(1, keepdim=True)),
}


class SentenceHead(nn.Module):
    """Token embeddings and their attention mask in, one vector for each sentence out."""

    def __init__(self, poolings: Sequence[str] = ("mean",), layers: Sequence[nn.Module] = ()):
        super().__init__()
        self.poolings = tuple(poolings)
        self.layers = nn.Sequential(*layers)

    def forward(self, token_embeddings: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).to(token_embeddings.dtype)
        pooled = [POOLINGS[name](token_embeddings, mask) for name in self.poolings]
        embedding: Tensor = self.layers(torch.cat(pooled, -1))
        return embedding


class Dense(nn.Module):
    def __init__(self, linear: nn.Linear, activation: nn.Module) -> None:
        super().__init__()
        self.linear, self.activation = linear, activation

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.activation(self.linear(x))
        return activated


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1)
