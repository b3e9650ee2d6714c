"""What a sentence encoder does after its transformer: pooling, dense layers and normalisation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from quantize_tool.support.errors import InputError


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _token_at(tokens: Tensor, mask: Tensor, position: Tensor | int) -> Tensor:
    """The token at a position counted from 1, on whichever side the padding is."""
    return (tokens * mask * (mask.cumsum(1) == position)).sum(1)


#: By sentence-transformers' names. Each takes (rows, tokens, width), a mask (rows, tokens, 1), and
#: the number of tokens of a prompt that the mask leaves out.
POOLINGS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "cls": lambda x, mask, _: _token_at(x, mask, 1),
    "max": lambda x, mask, _: x.masked_fill(mask == 0, -1e9).amax(1),
    "mean": lambda x, mask, _: _weighted_mean(x, mask),
    "mean_sqrt_len_tokens": lambda x, mask, _: _weighted_mean(x, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda x, mask, skipped: _weighted_mean(x, mask * (mask.cumsum(1) + skipped)),
    "lasttoken": lambda x, mask, _: _token_at(x, mask, mask.sum(1, keepdim=True)),
}
ACTIVATIONS: dict[str, type[nn.Module]] = {
    layer.__name__: layer for layer in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}


class SentenceHead(nn.Module):
    """Token embeddings and their attention mask in, one vector for each sentence out.

    The first `skipped` tokens are not pooled, and only the first `width` values are kept.
    """

    def __init__(
        self,
        poolings: Sequence[str] = ("mean",),
        layers: Sequence[nn.Module] = (),
        skipped: int = 0,
        width: int | None = None,
    ) -> None:
        super().__init__()
        self.poolings, self.skipped, self.width = tuple(poolings), skipped, width
        self.layers = nn.Sequential(*layers)

    def forward(self, token_embeddings: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).to(token_embeddings.dtype)
        if self.skipped:
            mask = mask * (mask.cumsum(1) > self.skipped)
        pooled = [POOLINGS[name](token_embeddings, mask, self.skipped) for name in self.poolings]
        embedding: Tensor = self.layers(torch.cat(pooled, -1))
        return embedding if self.width is None else embedding[:, : self.width]

    def as_json(self) -> dict[str, Any]:
        """The architecture, for a checkpoint's metadata. The weights are saved with the model's."""

        def layer(module: nn.Module) -> Any:
            if isinstance(module, HeadNorm):
                return module.norm.normalized_shape[0]
            if not isinstance(module, Dense):
                return type(module).__name__
            linear, has_bias = module.linear, module.linear.bias is not None
            return [linear.in_features, linear.out_features, has_bias, layer(module.activation)]

        stored = {"poolings": list(self.poolings), "layers": list(map(layer, self.layers))}
        return stored | {key: size for key in ("skipped", "width") if (size := getattr(self, key))}

    @classmethod
    def from_json(cls, stored: Any) -> "SentenceHead":
        def layer(entry: Any) -> nn.Module:
            if isinstance(entry, str):
                return Normalize() if entry == Normalize.__name__ else ACTIVATIONS[entry]()
            if isinstance(entry, int):
                return HeadNorm(entry)
            inputs, outputs, has_bias, activation = entry
            return Dense(nn.Linear(inputs, outputs, has_bias), layer(activation))

        try:
            if not set(stored["poolings"]) <= POOLINGS.keys():
                raise KeyError(stored["poolings"])
            sizes = {key: int(stored[key]) for key in ("skipped", "width") if key in stored}
            return cls(stored["poolings"], list(map(layer, stored["layers"])), **sizes)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError("The checkpoint's sentence head is damaged. Convert again.") from error


class Dense(nn.Module):
    def __init__(self, linear: nn.Linear, activation: nn.Module) -> None:
        super().__init__()
        self.linear, self.activation = linear, activation

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.activation(self.linear(x))
        return activated


class HeadNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        normalised: Tensor = self.norm(x)
        return normalised


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1)
