"""Write an output whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantize_tool.errors import InputError, QuantizeError


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after hours of training, if `path` cannot or must not be written."""
    if path.is_dir():
        raise InputError(f"The output {path} is a folder. Name a file.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"The output {path} is also an input. Choose another name with -o.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a draft path, and move it to `path` if the block succeeds.

    Files written beside the draft move too, before it, so `path` never points at a missing one.
    """
    target = Path(path)
    check_writable(target)
    try:
        with tempfile.TemporaryDirectory(prefix=".quantize-tool-", dir=target.parent) as folder:
            draft = Path(folder, f"{target.name}.partial")
            yield draft
            for companion in sorted(set(Path(folder).iterdir()) - {draft}):
                _publish(companion, target.with_name(companion.name))
            _publish(draft, target)
    except OSError as error:
        raise QuantizeError(
            f"Could not write {target}: {error.strerror or error}. Any earlier file is untouched; "
            "free some space or choose another folder."
        ) from error


def _publish(draft: Path, target: Path) -> None:
    with draft.open("rb+") as stream:
        os.fsync(stream.fileno())
    draft.replace(target)
