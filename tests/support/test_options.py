import ast
import re
from pathlib import Path

import pytest

import quantize_tool as qt
from quantize_tool.cli.flags import as_flag
from quantize_tool.support.options import Option, spelled_by

PACKAGE = Path(qt.__file__).parent


@pytest.mark.parametrize(
    ("option", "flag", "keyword"),
    [
        (Option("trust", True), "--trust", "trust=True"),
        (Option("max_drop"), "--max-drop", "`max_drop`"),
        (Option("epochs", 0), "--epochs 0", "epochs=0"),
        (Option("data", "my --odd.npz"), "--data 'my --odd.npz'", "data='my --odd.npz'"),
        (Option("output"), "-o", "`output`"),
    ],
)
def test_an_option_is_a_keyword_unless_the_command_spells_it(option, flag, keyword):
    with spelled_by(as_flag):
        assert f"{option}" == flag
    assert f"{option}" == keyword


def test_only_the_command_knows_flags_and_no_option_is_spelled_at_import():
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("cli/*.py")):
        source = path.read_text("utf-8")
        assert not re.findall(r"(?<![\w-])--[a-z][a-z-]+", source), path
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                assert "{Option(" not in ast.unparse(statement), path
