"""Text to fit a language model on, written by the model itself."""

from typing import Any

import torch
from torch import Tensor

from quantize_tool.capture.interface import ModelInterface
from quantize_tool.capture.signature import Feed
from quantize_tool.run.run import Run
from quantize_tool.support.batches import PADDING_MASK
from quantize_tool.support.modules import evaluating

_STAGE = "Writing text to fit on"
_BATCH, _TOKENS = 64, 128
#: For each batch: whether it starts with a text's opening token, and whether with a random one.
_STARTS = ((True, True), (True, False), (False, True), (True, True))


def can_write_own_text(model: Any, interface: ModelInterface) -> bool:
    """Whether it is a Hugging Face decoder, converted for tokens of any length and their mask."""
    specs = {spec.name: spec for spec in interface.inputs}
    is_decoder = hasattr(model, "can_generate") and not model.config.is_encoder_decoder
    takes_text = specs.keys() - {PADDING_MASK} == {"input_ids"} and 1 in specs["input_ids"].dynamic
    return is_decoder and takes_text and not interface.size_limits and bool(model.can_generate())


@torch.no_grad()
def own_text(model: Any, interface: ModelInterface, run: Run) -> Feed:
    """Rows sampled from the model's own distribution. Draws from torch's global generator.

    Some start as a text does, which makes chats of an instruction-tuned model. The others start
    with any token, which brings rarer subjects: most of them after the opening that Gemma needs.
    """
    config = model.config.get_text_config()
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    made = []
    for number, (is_opened, is_led) in enumerate(_STARTS):
        run.listener.progress(_STAGE, number / len(_STARTS), rows=_BATCH * bool(number))
        starts = torch.randint(config.vocab_size, (_BATCH, 1))
        if is_opened and getattr(config, "bos_token_id", None) in range(config.vocab_size):
            opening = torch.full_like(starts, config.bos_token_id)
            starts = torch.cat([opening, starts], 1) if is_led else opening
        made.append(_sampled(model, starts.to(model.device), length).cpu())
        if run.is_late:
            break
    run.listener.progress(_STAGE, 1)
    tokens = torch.cat(made)
    feed = {"input_ids": tokens, PADDING_MASK: torch.ones_like(tokens)}
    return {spec.name: feed[spec.name].to(getattr(torch, spec.dtype)) for spec in interface.inputs}


def _sampled(model: Any, starts: Tensor, length: int) -> Tensor:
    """With nothing cut from the distribution, and on past the end of a text."""
    plain = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}
    with evaluating(model):
        tokens: Tensor = model.generate(
            starts,
            attention_mask=torch.ones_like(starts),
            max_new_tokens=length - starts.shape[1],
            do_sample=True,
            num_beams=1,
            use_cache=True,
            eos_token_id=None,
            pad_token_id=0,
            **plain,
        )
    return tokens
