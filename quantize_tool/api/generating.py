"""`generate`."""

import warnings
from dataclasses import replace
from pathlib import Path

from quantize_tool.decoding.continuing import Continuing
from quantize_tool.decoding.transcribing import Hearing
from quantize_tool.decoding.writers import writer_in
from quantize_tool.formats.archives import StrPath
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.tables.tokenizing import cleaned
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_NEW_TOKENS = 256


def generate(
    folder: StrPath, prompt: StrPath, *, max_tokens: int | None = None, chat: bool = True
) -> str:
    """Let a saved model answer, with the likeliest token at each step.

    Args:
        folder: One that `save_pretrained` wrote for a model that generates.
        prompt: A text, or the path of a recording for a model of speech.
        max_tokens: The most tokens to write. By default 256, or as many as the source calls for.
        chat: False gives a language model the text as it is, without its chat template.

    Returns:
        The new text. A warning says if it was stopped before its end.

    Example:
        >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
        >>> gpt = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_embd=16, n_layer=1, n_head=2))
        >>> small = qt.convert(gpt, torch.arange(8).view(2, 4))
        >>> qt.save_pretrained(small, gpt, "tiny", processor=ByT5Tokenizer())
        >>> text = qt.generate("tiny", "Why is the sky blue?", max_tokens=4)
    """
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"{Option('max_tokens')} must be 1 or more, not {max_tokens}.")
    writer, text = writer_in(Path(folder)), cleaned(str(prompt))
    example = Example(text, place="The prompt")
    if isinstance(writer, Hearing):
        if not Path(prompt).is_file():
            raise InputError(f"The model takes a recording, and {prompt} is no file. Give a path.")
        example = Example(Path(prompt))
    elif not text.strip():
        raise InputError("The prompt is empty. Give some text.")
    elif isinstance(writer, Continuing):
        max_tokens = max_tokens or _NEW_TOKENS
        if chat and writer.tokenizer.chat_template:
            example = replace(example, source=({"role": "user", "content": text},))
    writer = replace(writer, max_new_tokens=max_tokens)
    answers = writer.write_all(writer.saved_engine(Path(folder)), writer.pieces(example))
    if cut := [answer for answer in answers if not answer.is_finished]:
        warnings.warn(
            f"The text was stopped after {cut[0].written} tokens. {Option('max_tokens')} allows "
            "more, as far as the model's context does.",
            stacklevel=2,
        )
    if isinstance(writer, Continuing):
        return answers[0].text
    return " ".join(answer.text.strip() for answer in answers)
