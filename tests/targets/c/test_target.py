import re
import subprocess

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.support.errors import InputError, QuantizeError, ValidationError
from quantize_tool.targets.c import target as c_source
from quantize_tool.targets.target import Draft
from quantize_tool.training.tuning import Tuner
from tests.c_programs import WARNINGS

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
HOSTILE = 'a*/ #error "??/\\\n/*é'


@pytest.fixture(scope="module")
def model():
    layers = nn.Sequential(nn.Linear(6, 8), nn.ReLU())
    layers.add_module(HOSTILE, nn.Linear(8, 2))
    quantized = qt.convert(layers.eval(), (X,), "bitnet", quantize_all=True).eval()
    quantized.quantization.metadata = {"class_names": [HOSTILE, "7"], "audio": {HOSTILE: 1}}
    return quantized


@pytest.fixture(scope="module")
def code(model, tmp_path_factory):
    return c_source.generate(
        model, {"input": X}, Draft(tmp_path_factory.getbasetemp() / "2 nets.v1.c")
    )


@pytest.fixture
def path(code, tmp_path, monkeypatch):
    """Where `code` goes. It is translated only once."""
    monkeypatch.setattr(c_source, "generate", lambda *_: code)
    return tmp_path / "2 nets.v1.c"


def test_a_program_of_the_user_builds_with_it_and_names_stay_text(model, path):
    found = qt.export(model, (X,), path, target="c")
    assert sorted(path.parent.iterdir()) == [path, path.with_suffix(".h")]
    assert found.batch_sizes == (1,) and found.input_shapes == {"input": [1, 6]}
    main = f"""#include <stdio.h>
        #include "2 nets.v1.h"
        int main(void) {{
          const char *names[] = NET_2_NETS_V1_CLASS_NAMES;
          const float x[NET_2_NETS_V1_INPUT_SIZE] = {{{", ".join(f"{v}f" for v in X[0].tolist())}}};
          float y[NET_2_NETS_V1_OUTPUT_SIZE];
          net_2_nets_v1_run(x, y);
          printf("%s|%f|%d", names[0], (double)y[1], NET_2_NETS_V1_ARENA_BYTES);
        }}\n"""
    (path.parent / "main.c").write_text(main)
    subprocess.run(["cc", *WARNINGS, "-O2", "main.c", path, "-lm"], cwd=path.parent, check=True)
    name, score, arena = subprocess.check_output([path.parent / "a.out"]).decode().split("|")
    assert (name, int(arena)) == (HOSTILE, found.ram_bytes)
    assert float(score) == pytest.approx(model(X)[0, 1].item(), abs=1e-4)


def test_a_changed_source_fails_validation(model, path):
    qt.export(model, (X,), path, target="c")
    assert qt.validate(model, (X,), path).compiler
    source = path.read_text()
    path.write_text(source.replace(".activation = qt_relu,", ""))
    with pytest.raises(ValidationError, match="differs between the C source and PyTorch"):
        qt.validate(model, (X,), path)
    path.write_text(source[:-10])
    with pytest.raises(ValidationError, match="does not compile"):
        qt.validate(model, (X,), path)


@pytest.mark.parametrize("variable", ["PATH", "CC"])
def test_without_a_compiler_it_says_so(model, path, monkeypatch, variable):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, str(path.parent / "none"))
    with pytest.warns(UserWarning, match="not compiled or run"):
        found = qt.export(model, (X,), path, target="c")
    assert (found.compiler, found.batch_sizes, path.exists()) == (None, (), True)
    with pytest.raises(InputError, match="takes a C compiler"):
        qt.validate(model, (X,), path)


@pytest.mark.slow
def test_a_header_of_the_users_stays_and_the_source_includes_another(model, tmp_path):
    path = tmp_path / "net.c"
    (header := path.with_suffix(".h")).write_text("int mine;")
    with pytest.warns(UserWarning, match=re.escape(f"The new file is {path}.h")):
        qt.export(model, (X,), path, target="c")
    assert header.read_text() == "int mine;" and f'#include "{path.name}.h"' in path.read_text()
    assert qt.validate(model, (X,), path).compiler
    header.unlink()
    qt.export(model, (X,), path, target="c")
    assert set(path.parent.iterdir()) == {path, header}


def test_a_source_over_its_size_is_refused(model, code, path):
    with pytest.raises(QuantizeError, match="max_size"):
        c_source.TARGET.export(model, {"input": X}, Draft(path, code.flash_bytes - 1))


@pytest.mark.parametrize("name", ["net.onnx", "net.h", 'a"b.c', "a??-.c", "a\nb.c"])
def test_names_that_c_cannot_use_are_refused(tmp_path, name):
    with pytest.raises(InputError, match=r"ends in \.c|cannot include"):
        c_source.TARGET.check_name(tmp_path / name)


def test_a_missing_operator_is_refused_with_its_layer_before_fitting(tmp_path, monkeypatch):
    monkeypatch.delattr(Tuner, "prepare")
    layers = nn.Sequential(nn.Linear(6, 8), nn.Unflatten(1, (1, 2, 2, 2)), nn.MaxPool3d(2))
    with pytest.raises(InputError, match=r"cannot hold layer 2 \(max_pool3d at .*over 3 axes"):
        qt.quantize(layers.eval(), X, target="c", output=tmp_path / "net.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_max_size_bounds_the_flash(tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(6, 48), nn.Linear(48, 48, bias=False), nn.Linear(48, 2))
    output, x = tmp_path / "net.c", torch.randn(64, 6)
    result = qt.quantize(layers.eval(), x, max_size=2700, epochs=0, target="c", output=output)
    assert 2000 < result.validation.flash_bytes <= 2700
    assert (
        f"NET_CONSTANT_BYTES {result.validation.flash_bytes}"
        in output.with_suffix(".h").read_text()
    )
