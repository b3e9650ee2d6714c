"""Conversations, as OpenAI's and ShareGPT's files have them."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantize_tool.inputs.examples.example import Chat
from quantize_tool.inputs.tables.tokenizing import cleaned
from quantize_tool.support.errors import InputError

CHAT_NAMES = ("messages", "conversations", "conversation", "chat")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def read_chat(messages: Any, place: str) -> Chat:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f"{place} holds no messages. Fill or remove it.")
    return tuple(_message(each, place, number) for number, each in enumerate(messages, 1))


def _message(message: Any, place: str, number: int) -> dict[str, str]:
    fields = message if isinstance(message, Mapping) else {}
    role, content = fields.get("role") or fields.get("from"), fields.get("content")
    content = fields.get("value") if content is None else content
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(
            f"{place} has a message, number {number}, without a role or without text. Write each "
            'as {"role": "user", "content": "..."}.'
        )
    role = role.strip().casefold()
    return {"role": _ROLES.get(role, role), "content": cleaned(content)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
