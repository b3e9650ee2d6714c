"""What every reader does to a text before the tokenizer gets it, and how much of it is read."""

import re
import unicodedata
from collections.abc import Iterable

from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.messages import Notify

#: A tokenizer without a limit states one that its own code cannot take.
NO_LIMIT = 2**31 - 1
TYPOGRAPHY = "[\u2018\u2019\u201c\u201d\u2013\u2014]"


def cleaned(text: str) -> str:
    """macOS stores an accent apart from its letter, and web pages leave no-break spaces.

    A tokenizer would take both for other text.
    """
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def model_limit(options: DataOptions) -> int:
    assert options.tokenizer is not None
    return int(min(options.token_limit or options.tokenizer.model_max_length, NO_LIMIT))


def reads_spans(options: DataOptions, task: str, notify: Notify) -> bool:
    """Whether this is the task, and the tokenizer tells which characters each token stands for."""
    if options.task != task or options.tokenizer is None:
        return False
    if not options.tokenizer.is_fast:
        notify(
            f"The tokenizer does not say where its tokens are in the text, which {task} needs. "
            "The rows are read as plain texts, and scored token by token."
        )
    return bool(options.tokenizer.is_fast)


def count_typography(texts: Iterable[str]) -> int:
    return sum(re.search(TYPOGRAPHY, text) is not None for text in texts)


def note_typography(count: int, source: str, notify: Notify) -> None:
    """Note curly quotes and long dashes. They stay, as the deployed model will meet them too."""
    if count:
        notify(
            f"{source}: {count} text(s) have curly quotes or long dashes, which the tokenizer "
            "gets as they are and may not read as the plain ones."
        )
