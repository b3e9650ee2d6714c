"""Write an output whole or not at all."""

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantize_tool.support.errors import InputError, QuantizeError


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after hours of training, if `path` cannot or must not be written."""
    try:
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise InputError(f"The output {path} is a device or a pipe. Name an ordinary file.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise InputError(f"The output {path} is also an input. Choose another name with -o.")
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
            draft = Path(folder, "draft.partial")
            mode = _mode_for(target, draft)
            yield draft
            moves = {file: target.with_name(file.name) for file in Path(folder).iterdir()}
            moves.pop(draft, None)
            moves[draft] = target
            # A full disk may show only when flushing, so nothing moves until all is flushed.
            for file in moves:
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
                if stat.S_IMODE(file.stat().st_mode) != mode:
                    file.chmod(mode)
            for file, destination in moves.items():
                file.replace(destination)
    except OSError as error:
        raise write_failure(target, error.strerror or str(error)) from error


def write_failure(path: str | os.PathLike[str], cause: str) -> QuantizeError:
    return QuantizeError(
        f"Could not write {path}: {cause}. Any earlier file is untouched; "
        "free some space or choose another folder."
    )


def _mode_for(target: Path, unused: Path) -> int:
    """The permissions of the file being replaced, else a new file's. Some writers use 0600."""
    if target.exists():
        return stat.S_IMODE(target.stat().st_mode)
    unused.touch()  # Reading the umask itself would change it for every thread.
    mode = stat.S_IMODE(unused.stat().st_mode)
    unused.unlink()
    return mode
