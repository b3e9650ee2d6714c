"""What kind of text a Hugging Face model writes, if any."""

from enum import Enum
from typing import Any

_SOUND_INPUTS = ("input_features", "input_values")


class Writes(Enum):
    CONTINUATION = "it continues a text"
    TRANSLATION = "its decoder answers a text"
    TRANSCRIPT = "its decoder answers a recording"
    LETTERS = "it gives a letter for each frame of a recording"

    @property
    def has_cache(self) -> bool:
        return self is not Writes.LETTERS

    @property
    def hears(self) -> bool:
        return self in (Writes.TRANSCRIPT, Writes.LETTERS)


def what_it_writes(model: Any) -> Writes | None:
    """None for any other module."""
    if not (hasattr(model, "can_generate") and hasattr(model, "main_input_name")):
        return None
    hears, reads = model.main_input_name in _SOUND_INPUTS, model.main_input_name == "input_ids"
    if type(model).__name__.endswith("ForCTC"):
        return Writes.LETTERS if hears else None
    if not model.can_generate():
        return None
    if model.config.is_encoder_decoder:
        return Writes.TRANSCRIPT if hears else Writes.TRANSLATION if reads else None
    return Writes.CONTINUATION if reads else None


def context_length(config: Any) -> int | None:
    """The most tokens that the decoder takes. None if its positions are relative."""
    decoder = config.get_text_config(decoder=True)
    lengths = (
        getattr(decoder, n, None) for n in ("max_target_positions", "max_position_embeddings")
    )
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
