"""A small causal language model."""

import torch
from torch import Tensor, nn


class Transformer(nn.Module):
    """Token ids `[batch, length]` to next-token logits. The head is tied to the token table."""

    def __init__(
        self, vocabulary: int = 256, width: int = 64, depth: int = 2, longest: int = 128
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(longest, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, activation="gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        steps = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.tokens(ids) + self.positions(steps)
        for block in self.blocks:
            hidden = block(hidden, src_mask=steps[None] > steps[:, None])
        logits: Tensor = self.head(self.norm(hidden))
        return logits
