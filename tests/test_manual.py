"""The manual's examples run as they are written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from quantize_tool.cli import app
from tests.trained_models import write_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
    else:
        assert program == "quantize-tool"
        assert not app(arguments, standalone_mode=False)


@pytest.mark.parametrize(
    ("page", "written"),
    [
        ("README.md", "model.ttq.onnx"),
        ("docs/getting-started.md", "build/cnn.onnx"),
        ("docs/library.md", "model.onnx"),
    ],
)
def test_examples(page, written, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_models", tmp_path / "sample_models")
    monkeypatch.chdir(tmp_path)
    if page == "README.md":
        write_files(tmp_path)
    namespace = {}
    for language, code in re.findall(
        r"```(bash|python)\n(.*?)```", (ROOT / page).read_text(), re.S
    ):
        if language == "python":
            exec(code, namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line)
    assert namespace["session"].get_inputs() and Path(written).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
