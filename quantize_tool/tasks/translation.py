"""A text for a text: translations, summaries and the like."""

from dataclasses import dataclass

from quantize_tool.tasks.generated import Generated


@dataclass(frozen=True, kw_only=True)
class Translation(Generated):
    name = "translation"
