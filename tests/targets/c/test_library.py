import re
import subprocess

from quantize_tool.targets.c import library
from tests.c_programs import WARNINGS


def test_the_operators_compile_whole_and_each_can_be_cut_out(tmp_path):
    flags = [*WARNINGS, "-Wno-unused-function", "-c", "-o", tmp_path / "operators.o"]
    subprocess.run(["cc", *flags, library.MAIN_FILE], check=True)
    texts = (file.read_text() for file in library.MAIN_FILE.parent.glob("*.c"))
    names = {name for text in texts for name in re.findall(r"\bqt_\w+", text)}
    assert library.definitions_for(names).keys() == names
    assert list(library.definitions_for({"qt_silu"})) == ["qt_sigmoid", "qt_silu"]
