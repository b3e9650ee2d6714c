import errno
import os
import stat

import pytest

from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.files import check_writable, replacing


def test_a_failure_keeps_the_earlier_file_and_leaves_nothing(tmp_path):
    (path := tmp_path / "out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        draft.with_name("companion").write_text("half")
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
    with pytest.raises(QuantizeError, match="No space left"), replacing(tmp_path / "out") as draft:
        draft.write_text("new")
        draft.with_name("companion").write_text("new")
    assert not list(tmp_path.iterdir())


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
