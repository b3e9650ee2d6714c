"""An encoder and a decoder that answer a text with another."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from quantize_tool.decoding.greedy import continued
from quantize_tool.decoding.writer import Answer, Writer, padded
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.models.generating import context_length
from quantize_tool.runtime.steps import Steps
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

#: Where a text may be split, the best first: after a sentence, after a word, anywhere.
_BREAKS = (r"[.!?\u2026][\"'\u201d\u00bb)]*\s+|[\u3002\uff01\uff1f]", r"\s+", r".")
#: For a model whose positions are relative, and whose tokenizer states no limit.
_USUAL_CONTEXT = 512
#: An answer may be twice as long as its source, and this many tokens more.
_SPARE_TOKENS = 48


@dataclass(frozen=True)
class Translating(Writer[Sequence[int]]):
    """A piece is the encoder's tokens."""

    task = "translation"
    batch_size = 32

    @property
    def context(self) -> int:
        stated = self.tokenizer.model_max_length
        return context_length(self.config) or (stated if stated < 2**20 else _USUAL_CONTEXT)

    @property
    def _is_multilingual(self) -> bool:
        return hasattr(self.tokenizer, "src_lang")

    def check_languages(self) -> None:
        """Refuse a model of many languages that has not been told which one to write."""
        rules = self.generation_config
        starts_with_language = self._start not in (
            self.tokenizer.eos_token_id,
            self.tokenizer.bos_token_id,
        )
        if self._is_multilingual and rules.forced_bos_token_id is None and not starts_with_language:
            raise InputError(
                f"This {self.config.model_type} model writes many languages, and none is chosen. "
                "Save it with the target language's token as `forced_bos_token_id` in its "
                "generation config, and with the tokenizer's `src_lang`."
            )

    @property
    def prefixes(self) -> list[str]:
        """Those by which the config says that the model is told its task, as T5 is."""
        tasks = getattr(self.config, "task_specific_params", None) or {}
        return [task["prefix"] for task in tasks.values() if task.get("prefix")]

    def pieces(self, example: Example) -> list[Sequence[int]]:
        text = str(example.source)
        prefix = self.prompt or next(filter(text.startswith, self.prefixes), "")
        return self._split(prefix, text.removeprefix(prefix))

    def _split(self, prefix: str, text: str) -> list[Sequence[int]]:
        tokens = self.tokenizer(prefix + text, verbose=False)["input_ids"]
        if len(tokens) <= (limit := min(self.max_length or self.context, self.context)):
            return [tokens]
        for pattern in _BREAKS:
            if places := [m.end() for m in re.finditer(pattern, text) if m.end() < len(text)]:
                place = min(places, key=lambda place: abs(2 * place - len(text)))
                return self._split(prefix, text[:place].rstrip()) + self._split(
                    prefix, text[place:]
                )
        raise InputError(
            f"The prefix '{prefix}' leaves no room for text in {limit} tokens. Shorten it, or "
            f"raise {Option('max_length')}."
        )

    def reference_tokens(self, reference: str) -> list[int] | None:
        """As the decoder would have read them. None if they are too many, or need a language."""
        if self._is_multilingual:
            return None
        tokens = self.tokenizer(text_target=reference, verbose=False)["input_ids"]
        return [self._start, *tokens] if len(tokens) <= self.context else None

    @property
    def _start(self) -> int:
        configs = self.generation_config, self.config
        starts = [
            getattr(c, f"{n}_token_id", None) for n in ("decoder_start", "bos") for c in configs
        ]
        return next((token for token in starts if token is not None), 0)

    def batch(self, pieces: Sequence[Sequence[int]], tokens: Sequence[Sequence[int]]) -> Batch:
        ids, mask = padded(pieces, self.tokenizer.pad_token_id)
        read = padded([row[:-1] for row in tokens])[0]
        return Batch((), {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": read})

    def write(self, engine: Steps, pieces: Sequence[Sequence[int]]) -> list[Answer]:
        ids, mask = padded(pieces, self.tokenizer.pad_token_id)
        engine.start({"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
        most = self.max_new_tokens or 2 * ids.shape[1] + _SPARE_TOKENS
        prompts = [[self._start]] * len(pieces)
        new = continued(engine, prompts, self.generation_config, min(most, self.context - 1))
        return list(map(self._answer, prompts, new))
