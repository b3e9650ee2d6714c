"""Write outputs whole or not at all, and clear away the drafts of runs that were killed."""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.options import Option

_SCRATCH_PREFIX = ".quantize-tool-"
#: In a scratch folder: the lock that its process holds, and a mark that is made once it does.
_LOCK, _WAS_LOCKED = ".lock", ".quantize-tool-scratch"
_NOTHING = ".nothing"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
#: All that NumPy says of a full disk.
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")


class Move(NamedTuple):
    #: In a scratch folder on the destination's disk.
    draft: Path
    destination: Path

    @classmethod
    def removal(cls, file: Path, scratch: Path) -> "Move":
        return cls(scratch / _NOTHING, file)


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after hours of training, if `path` cannot or must not be written."""
    try:
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise InputError(f"The output {path} is a device or a pipe. Name an ordinary file.")
        if is_among(path, inputs):
            raise InputError(
                f"The output {path} is also an input. Choose another name with {Option('output')}."
            )
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from error


def is_among(path: Path, files: Iterable[Path]) -> bool:
    return path.exists() and any(file.exists() and path.samefile(file) for file in files)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a draft path, and move it to `path` if the block succeeds."""
    target = Path(path)
    check_writable(target)
    with scratch_folder(target.parent) as folder:
        draft = folder / "draft"
        yield draft
        move_together([Move(draft, target)])


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty private folder for the block, by default in the system's temporary folder.

    Those that killed processes left in `parent` are removed. A full disk is explained.
    """
    with explaining_full_disk(parent):
        try:
            top = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
        except OSError as error:
            raise write_failure(parent, error) from error
        try:
            with filelock.FileLock(top / _LOCK):
                (top / _WAS_LOCKED).touch()
                remove_abandoned(top.parent)
                (folder := top / "files").mkdir()
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
        finally:
            shutil.rmtree(top, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Remove this user's scratch folders whose process has ended."""
    for mark in parent.glob(f"{_SCRATCH_PREFIX}*/{_WAS_LOCKED}"):
        with suppress(OSError):  # Among them the timeout on a lock that is held.
            if not hasattr(os, "getuid") or mark.parent.lstat().st_uid == os.getuid():
                with filelock.FileLock(mark.with_name(_LOCK), timeout=0):
                    pass
                shutil.rmtree(mark.parent)


def move_together(moves: Sequence[Move]) -> None:
    """Make all the moves in order, or on any exception none. Missing folders are created."""
    try:
        # A full disk may show only when flushing, so nothing moves until all is flushed.
        for draft, failed in moves:
            if draft.name != _NOTHING:
                _finish(draft, failed)
        with ExitStack() as undo:
            for number, (draft, failed) in enumerate(moves):
                _move(draft, failed, draft.with_name(f".earlier-{number}"), undo)
            undo.pop_all()
    except OSError as error:
        raise write_failure(failed.parent, error) from error


def _finish(draft: Path, destination: Path) -> None:
    with draft.open("rb+") as stream:
        os.fsync(stream.fileno())
    # Some writers use 0600. Reading the umask itself would change it for every thread.
    (ordinary := draft.with_name(".ordinary")).touch()
    mode = stat.S_IMODE((destination if destination.exists() else ordinary).stat().st_mode)
    if stat.S_IMODE(draft.stat().st_mode) != mode:
        draft.chmod(mode)


def _move(draft: Path, destination: Path, earlier: Path, undo: ExitStack) -> None:
    """Move one draft. Each undoing is registered before its step, as Ctrl-C can come between."""
    for folder in reversed(destination.parents):
        if not folder.exists():
            undo.callback(_remove_folder, folder)
            folder.mkdir()
    if not os.path.lexists(destination):
        undo.callback(destination.unlink, missing_ok=True)
    else:
        undo.callback(_restore, earlier, destination)
        if draft.name == _NOTHING or not _linked(destination, earlier):
            destination.replace(earlier)
    if draft.name != _NOTHING:
        draft.replace(destination)


def _linked(file: Path, second_name: Path) -> bool:
    """Give a file a second name if possible, so that its first is never without a file."""
    try:
        os.link(file, second_name, follow_symlinks=False)
    except (OSError, NotImplementedError):
        return False
    return True


def _restore(earlier: Path, destination: Path) -> None:
    if os.path.lexists(earlier):
        earlier.replace(destination)


def _remove_folder(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def explaining_full_disk(folder: Path | None = None) -> Iterator[None]:
    """Report a write that found no room as that. None stands for the temporary folder."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, WriteError):
            # Libraries in C++ and Rust pass on only the system's words.
            if found := [code for code in _NO_ROOM if os.strerror(code) in str(cause)]:
                raise write_failure(folder, os.strerror(found[0])) from error
            if isinstance(cause, OSError) and _SHORT_WRITE.search(str(cause)):
                raise write_failure(folder, cause) from error
            cause = cause.__cause__
        raise


class WriteError(QuantizeError):
    """A file could not be written."""


def write_failure(folder: Path | None, cause: Exception | str) -> WriteError:
    """The error for a failed write. None stands for the temporary folder."""
    words = getattr(cause, "strerror", None) or str(cause)
    if folder is None:
        return WriteError(
            f"Could not write in the temporary folder {tempfile.tempdir or ''}: {words}. Free "
            "some space there, or set TMPDIR to another folder."
        )
    return WriteError(
        f"Could not write in {folder.absolute()}: {words}. Any earlier file is untouched; free "
        "some space there, or choose another folder."
    )
