import subprocess
import sys

import quantize_tool as qt


def test_the_public_names_are_these_and_all_resolve():
    assert set(qt.__all__) == {
        *("quantize", "Outcome", "Listener"),
        *("convert", "finetune", "export", "validate", "summary", "save", "load"),
        *("save_pretrained", "generate"),
        *("open_session", "read_layers", "runtime", "nn", "check_gradients"),
        *("QuantizedModel", "Recipe", "Scheme", "WeightQuantizer"),
        *("InputError", "QuantizeError", "ValidationError"),
    }
    for name in qt.__all__:
        assert callable(getattr(qt, name)) == (name not in ("nn", "runtime"))


def test_import_help_and_sessions_load_no_torch():
    program = """
import sys, quantize_tool as qt
from quantize_tool.cli import app
qt.open_session, qt.read_layers, qt.runtime.library_path
for command in ([], ["convert"], ["bench"]):
    app([*command, "--help"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--scheme" in done.stdout
