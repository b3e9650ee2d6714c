"""The words of a recording."""

from dataclasses import dataclass

from quantize_tool.tasks.generated import Generated


@dataclass(frozen=True, kw_only=True)
class Transcription(Generated):
    name = "transcription"
