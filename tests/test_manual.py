"""The manual's examples run as they are written."""

import copy
import doctest
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from torch import nn

import quantize_tool as qt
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
@pytest.mark.slow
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
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_flags_that_exist(page):
    commands = typer.main.get_command(app).commands
    text = page.read_text("utf-8").replace("\\\n", " ")
    for name, line in re.findall(r"^ *quantize-tool (\w+) ([^#\n]*)", text, re.M):
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"(?<=\s)--?[a-z][a-z-]*", f" {line}")) <= known


@pytest.fixture(scope="module")
def docstring_names(tmp_path_factory):
    """What the examples take as given, beside a file model.onnx."""
    torch.manual_seed(0)
    layers = nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    model, x = nn.Sequential(*layers).eval(), torch.randn(512, 16)
    qmodel, path = qt.convert(model, (x,)), tmp_path_factory.mktemp("manual") / "model.onnx"
    qt.export(qmodel, (x,), path)
    return path, {"qt": qt, "torch": torch, "nn": nn, "model": model, "x": x, "qmodel": qmodel}


PUBLIC = {name: getattr(qt, name) for name in qt.__all__} | {
    f"nn.{name}": getattr(qt.nn, name) for name in qt.nn.__all__
}


@pytest.mark.parametrize(
    "name", [name for name, found in PUBLIC.items() if callable(found) and "Error" not in name]
)
@pytest.mark.slow
def test_docstrings_give_each_argument_and_an_example_that_runs(
    name, docstring_names, tmp_path, monkeypatch
):
    (path, names), text = docstring_names, inspect.getdoc(PUBLIC[name])
    if "transformers" in text.partition("Example:")[2]:
        pytest.importorskip("transformers")
    if inspect.isfunction(PUBLIC[name]):
        arguments = inspect.signature(PUBLIC[name]).parameters
        assert [argument for argument in arguments if f"    {argument}:" not in text] == []
    shutil.copy(path, tmp_path)
    monkeypatch.chdir(tmp_path)
    names = names | {"qmodel": copy.deepcopy(names["qmodel"])}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
