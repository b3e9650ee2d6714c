"""The `generate` command."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantize_tool.support.plain_text import escaped


def generate(
    folder: Annotated[Path, Argument(help="The folder that --save-pretrained wrote.")],
    prompt: Annotated[str, Argument(help="A text, or a recording for a model of speech.")],
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens to write. By default 256 in a chat.")
    ] = None,
    chat: Annotated[
        bool, Option(help="Put the text into the model's chat template, if it has one.")
    ] = True,
) -> None:
    """Try a saved model that generates: print its answer."""
    from quantize_tool.api import generating

    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", module=__name__)
        text = generating.generate(folder, prompt, max_tokens=max_tokens, chat=chat)
    print("\n".join(map(escaped, text.split("\n"))))
    for warning in told:
        print(f"Note: {warning.message}", file=sys.stderr)
