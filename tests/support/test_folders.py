import json
from pathlib import Path

import pytest

from quantize_tool.support.errors import InputError, QuantizeError
from quantize_tool.support.folders import CHECKSUMS, check_folder, write_folder

FIRST = {"config.json": b"1", "onnx/model.onnx": b"1", "tokenizer.json": b"1"}
SECOND = {"config.json": b"2", "onnx/model.onnx": b"2", "pooling/config.json": b"2"}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != CHECKSUMS)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_a_second_run_replaces_the_first_and_leaves_the_users_files(tmp_path):
    folder = tmp_path / "public" / "model"
    write_folder(folder, FIRST)
    (folder / "README.md").write_bytes(b"mine")
    write_folder(folder, SECOND)
    assert contents(folder) == SECOND | {"README.md": b"mine"}


@pytest.mark.parametrize("was_ours", [False, True])
def test_a_file_of_the_users_or_one_that_they_edited_is_not_replaced(tmp_path, was_ours):
    if was_ours:
        write_folder(tmp_path, FIRST)
    (tmp_path / "config.json").write_bytes(b"mine")
    before = contents(tmp_path)
    for attempt in (check_folder, write_folder):
        with pytest.raises(InputError, match=r"config\.json was not written by quantize-tool"):
            attempt(tmp_path, SECOND)
    assert contents(tmp_path) == before


def test_an_edited_file_that_is_no_longer_needed_stays(tmp_path):
    write_folder(tmp_path, FIRST)
    (tmp_path / "tokenizer.json").write_bytes(b"mine")
    write_folder(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND | {"tokenizer.json": b"mine"}


def test_the_users_file_with_the_same_content_never_becomes_ours(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(FIRST["tokenizer.json"])
    write_folder(tmp_path, FIRST)
    write_folder(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND | {"tokenizer.json": FIRST["tokenizer.json"]}


def test_a_subfolder_that_is_a_link_is_written_twice(tmp_path):
    for name in ("model", "large-files"):
        (tmp_path / name).mkdir()
    (tmp_path / "model" / "onnx").symlink_to(tmp_path / "large-files")
    for files in (FIRST, SECOND):
        write_folder(tmp_path / "model", files)
    assert contents(tmp_path / "large-files") == {"model.onnx": b"2"}


@pytest.mark.parametrize("is_new", [True, False])
def test_a_failure_midway_leaves_all_as_it_was(tmp_path, monkeypatch, is_new):
    folder, replace = tmp_path / "public" / "model", Path.replace
    if not is_new:
        write_folder(folder, FIRST)
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))

    def failing(source, destination):
        if destination.parent.name == "pooling":
            raise OSError(28, "No space left on device")
        return replace(source, destination)

    with monkeypatch.context() as patch, pytest.raises(QuantizeError, match="No space"):
        patch.setattr(Path, "replace", failing)
        write_folder(folder, SECOND)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
    write_folder(folder, SECOND)


def test_the_list_cannot_have_a_file_outside_the_folder_removed(tmp_path):
    write_folder(tmp_path / "model", FIRST)
    outside, listing = tmp_path / "notes", tmp_path / "model" / CHECKSUMS
    outside.write_bytes(FIRST["config.json"])
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    listed = json.loads(listing.read_text())["sha256"]
    listed |= dict.fromkeys(["../notes", str(outside), "up/notes"], listed["config.json"])
    listing.write_text(json.dumps({"sha256": listed}))
    write_folder(tmp_path / "model", SECOND)
    assert outside.exists()


@pytest.mark.parametrize(
    ("file", "message"),
    [("model", "is no folder"), ("model/onnx", "is no folder"), (f"model/{CHECKSUMS}", "damaged")],
)
def test_a_file_in_the_way(tmp_path, file, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("[")
    with pytest.raises(InputError, match=message):
        check_folder(tmp_path / "model", FIRST)
