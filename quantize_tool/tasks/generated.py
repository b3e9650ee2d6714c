"""What translation and transcription share: the float model's choice at each step of an answer."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.classes import Classes
from quantize_tool.tasks.clues import Clues

_DECODER_TOKENS = "decoder_input_ids"
_TEMPERATURES = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
#: The mean chance that a frame's likeliest letter keeps once the scores are softened.
_LEAST_CONFIDENCE = 0.5


@dataclass(frozen=True, kw_only=True)
class Generated(Classes):
    """Batches steer the fit. The verdict needs real decoding, which `generated_text` scores."""

    predicts_tokens = True
    trains_on_labels = False

    @classmethod
    def likelihood(cls, clues: Clues) -> float:
        """Only texts and recordings can be decoded, and their readers name the task."""
        return 0

    @classmethod
    def for_output(cls, clues: Clues) -> Self:
        if clues.values.ndim != 3:
            raise InputError(
                f"It needs [rows, steps, vocabulary], but got {list(clues.values.shape)}."
            )
        return cls(
            output=clues.name,
            classes=clues.values.shape[-1],
            has_positions=True,
            temperature=1.0 if _DECODER_TOKENS in clues.inputs else _for_frames(clues.values),
        )

    @property
    def may_mark_positions(self) -> bool:
        return False

    def chance(self) -> None:
        return None

    def unpadded(self, values: Tensor, batch: FeedBatch) -> Tensor | None:
        """A decoder's tokens are padded with the one that they start with."""
        if (tokens := batch.feed.get(_DECODER_TOKENS)) is None or tokens.shape != values.shape[:2]:
            return None
        return (tokens != tokens[:, :1]) | (torch.arange(tokens.shape[1]).to(tokens) == 0)


def _for_frames(logits: Tensor) -> float:
    """A CTC model is sure of nearly every frame. Unsoftened, the few others would decide."""
    return max(
        (t for t in _TEMPERATURES if (logits / t).softmax(2).amax(2).mean() >= _LEAST_CONFIDENCE),
        default=1.0,
    )
