import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.files import (
    Move,
    check_writable,
    move_together,
    replacing,
    scratch_folder,
)


def test_a_failure_keeps_the_earlier_file_and_leaves_nothing(tmp_path):
    (path := tmp_path / "out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_a_disk_that_fills_at_the_last_flush_publishes_nothing(tmp_path, monkeypatch):
    flushed = []

    def fsync(descriptor):
        flushed.append(descriptor)
        if len(flushed) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(QuantizeError, match="No space left"), scratch_folder(tmp_path) as scratch:
        move_together([drafted(scratch, tmp_path / name) for name in "ab"])
    assert not list(tmp_path.iterdir())


def drafted(scratch, destination):
    (draft := scratch / destination.name).write_text("new")
    return Move(draft, destination)


def test_a_stop_among_the_moves_undoes_them_all(tmp_path, monkeypatch):
    earlier = {tmp_path / name: name for name in ("replaced", "removed", "last")}
    for path, text in earlier.items():
        path.write_text(text)
    replace = Path.replace

    def stop_at_the_last(draft, destination):
        if draft.name == "last":
            raise KeyboardInterrupt
        return replace(draft, destination)

    monkeypatch.setattr(Path, "replace", stop_at_the_last)
    with pytest.raises(KeyboardInterrupt), scratch_folder(tmp_path) as scratch:
        moves = [drafted(scratch, tmp_path / name) for name in ("replaced", "new/file", "last")]
        move_together([Move.removal(tmp_path / "removed", scratch), *moves])
    assert {path: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_only_the_scratch_folders_of_killed_processes_are_cleared(tmp_path):
    program = f"""
import os, pathlib
from quantize_tool.support.files import scratch_folder
with scratch_folder(pathlib.Path({str(tmp_path)!r})):
    os.kill(os.getpid(), {int(signal.SIGKILL)})"""
    (mine := tmp_path / ".quantize-tool-mine").mkdir()
    with scratch_folder(tmp_path) as living:
        subprocess.run([sys.executable, "-c", program], check=False)
        assert living.exists() and len(list(tmp_path.iterdir())) == 3
    with scratch_folder(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [mine]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError(f"in C++: {os.strerror(errno.EFBIG)}"),
    ],
)
def test_a_full_temporary_folder_is_named_with_the_fix(error):
    with (
        pytest.raises(QuantizeError, match=f"{tempfile.gettempdir()}: .*set TMPDIR"),
        scratch_folder(),
    ):
        raise error


def test_permissions_are_a_new_files_or_the_earlier_files(tmp_path):
    def write(path):
        with replacing(path) as draft:
            draft.touch(0o600)
        return stat.S_IMODE(path.stat().st_mode)

    (ordinary := tmp_path / "ordinary").touch()
    assert write(tmp_path / "new") == stat.S_IMODE(ordinary.stat().st_mode)
    ordinary.chmod(0o640)
    assert write(ordinary) == 0o640


def test_outputs_that_must_not_be_written(tmp_path):
    (source := tmp_path / "model.pt").touch()
    (link := tmp_path / "link").symlink_to(source)
    os.mkfifo(pipe := tmp_path / "pipe")
    causes = {
        tmp_path: "is a folder",
        link: "also an input",
        pipe: "a pipe",
        tmp_path / "absent" / "out": "No such file",
        tmp_path / ("n" * 300): "too long",
    }
    for path, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            check_writable(path, [source])
