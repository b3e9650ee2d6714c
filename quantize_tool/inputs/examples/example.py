"""What a model that generates is given, before any tokenizer has seen it."""

from dataclasses import dataclass

from quantize_tool.inputs.datasets.sample_files import File

#: Messages, each with a `role` and a `content`.
Chat = tuple[dict[str, str], ...]


@dataclass(frozen=True)
class Example:
    #: A text, a chat or a recording.
    source: str | Chat | File
    #: The right answer, if the data has one.
    reference: str | None = None
    #: Where it stands in the data, for messages.
    place: str = ""
