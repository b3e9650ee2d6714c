import json
from pathlib import Path

import pytest

from quantize_tool.outputs.source_paths import located_source, relative_source


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path.resolve() / "ada" / "models").mkdir(parents=True)
    for name in ("net.pt", "net.py", "net.yaml"):
        (folder / name).touch()
    arguments = {"config": [f"{folder}/net.yaml"], "hub": f"hf:{folder}", "mode": "a/b", "n": 3}
    return {
        "path": f"{folder}/net.pt",
        "definition": f"{folder}/net.py:Net",
        "arguments": arguments,
    }


def test_paths_are_stored_from_the_checkpoints_folder(source, tmp_path):
    (folder := tmp_path / "ada" / "out").mkdir()
    stored = relative_source(source, folder)
    assert (stored["path"], stored["definition"]) == (
        "./../models/net.pt",
        "./../models/net.py:Net",
    )
    assert "ada" not in json.dumps(stored) and located_source(stored, folder) == source


def test_a_path_from_far_away_names_no_folder_and_is_still_found(source):
    far = Path(Path.cwd().anchor)
    stored = relative_source(source, far)
    assert "ada" not in json.dumps(stored) and located_source(stored, far) == source


def test_a_checkpoint_that_was_moved_alone_finds_its_model_from_the_current_folder(
    source, tmp_path, monkeypatch
):
    stored = relative_source(source, tmp_path)
    (elsewhere := tmp_path / "x" / "y").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "ada")
    assert located_source(stored, elsewhere) == source
