"""A language model: it continues a text, or replies in a chat."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantize_tool.decoding.greedy import continued
from quantize_tool.decoding.writer import Answer, Writer, padded
from quantize_tool.inputs.examples.example import Chat, Example
from quantize_tool.inputs.messages import explained
from quantize_tool.inputs.models.generating import context_length
from quantize_tool.runtime.steps import Steps
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError

_NEW_TOKENS = 64


@dataclass(frozen=True)
class Continuing(Writer[Sequence[int]]):
    """A piece is a prompt."""

    task = "language-model"
    batch_size = 16

    @property
    def context(self) -> int:
        return int(context_length(self.config) or self.tokenizer.model_max_length)

    def pieces(self, example: Example) -> list[Sequence[int]]:
        """The whole text, or a chat up to where the assistant's last turn starts."""
        if isinstance(chat := self.as_chat(example), str):
            return [self.tokenizer(self._prompted(chat), verbose=False)["input_ids"]]
        has_reply = len(chat) > 1 and chat[-1]["role"] == "assistant"
        return [self._templated(chat[: len(chat) - has_reply], example, True)]

    def whole(self, example: Example) -> Sequence[int] | None:
        """The example's tokens with its reply. None for a chat that still waits for one."""
        if isinstance(chat := self.as_chat(example), str):
            gap = " " * (bool(example.reference) and not chat[-1:].isspace())
            text = self._prompted(chat) + gap + (example.reference or "")
            return list(self.tokenizer(text, verbose=False)["input_ids"])
        return self._templated(chat, example, False) if chat[-1]["role"] == "assistant" else None

    def as_chat(self, example: Example) -> Chat | str:
        """A prompt with a reply is a chat too, for a model that has a template."""
        source, has_template = example.source, bool(self.tokenizer.chat_template)
        if isinstance(source, tuple) and not has_template:
            raise InputError(
                f"{example.place} is a chat, but the model's tokenizer has no chat template. Give "
                "plain text, or use the model's instruction-tuned version."
            )
        if isinstance(source, tuple):
            return source
        if example.reference is None or not has_template:
            return str(source)
        turns = ("user", str(source)), ("assistant", example.reference)
        return tuple({"role": role, "content": content} for role, content in turns)

    def _prompted(self, text: str) -> str:
        return self.prompt + text.removeprefix(self.prompt)

    def _templated(self, chat: Chat, example: Example, is_open: bool) -> list[int]:
        with explained(f"{example.place} does not suit the model's chat template", "Correct it."):
            text = self.tokenizer.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=is_open
            )
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def batch(self, pieces: Sequence[Sequence[int]], tokens: Sequence[Sequence[int]]) -> Batch:
        ids, mask = padded(tokens)
        return Batch((), {"input_ids": ids, "attention_mask": mask})

    def write(self, engine: Steps, pieces: Sequence[Sequence[int]]) -> list[Answer]:
        if (room := self.context - max(map(len, pieces))) < 1:
            raise InputError(
                f"The prompt has {self.context - room:,} tokens, which leaves no room in the "
                f"model's context of {self.context:,}. Shorten it."
            )
        engine.start({})
        most = min(self.max_new_tokens or _NEW_TOKENS, room)
        return list(
            map(self._answer, pieces, continued(engine, pieces, self.generation_config, most))
        )

    def shown(self, example: Example, pieces: Sequence[Sequence[int]]) -> str:
        if isinstance(chat := self.as_chat(example), str):
            return str(self.tokenizer.decode(pieces[0], skip_special_tokens=True))
        return next((m["content"] for m in reversed(chat) if m["role"] != "assistant"), "")
