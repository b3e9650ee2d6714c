"""The main job, from each kind of install, in a folder outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.deployment

MODEL = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(),
            nn.Flatten(), nn.Linear(32 * 16, 64), nn.ReLU(), nn.Linear(64, 3),
        )
"""
WHERE = "import quantize_tool as qt; print(qt.runtime.library_path())"


def run_main_job(environment):
    import torch

    folder, definitions = environment.folder, {}
    exec(MODEL, definitions)
    (folder / "net.py").write_text(MODEL)
    torch.save(definitions["Net"]().state_dict(), folder / "model.pt")
    rng = np.random.default_rng(0)
    np.savez(folder / "rows.npz", x=rng.random((64, 1, 8, 8), "f"), y=rng.integers(3, size=64))
    job = "convert model.pt --model net.py:Net --scheme ttq --data rows.npz --epochs 1 --json"
    outcome = json.loads(environment.run("quantize-tool", *job.split()))
    assert outcome["validation"]["kernels_checked"]
    assert (folder / "model.ttq.onnx").stat().st_size < (folder / "model.pt").stat().st_size / 5
    library = Path(environment.run("python", "-c", WHERE).strip())
    assert library.is_relative_to(environment.packages)
    assert (environment.packages / "quantize_tool" / "py.typed").is_file()


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built from the source archive, which must therefore hold the kernels' sources.

    Without a patcher, auditwheel refuses a library that needs more than a manylinux system has.
    """
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(checkout, folder / "source")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder], cwd=source, check=True)
    (built,) = folder.glob("*.whl")
    repair = [sys.executable, "-m", "auditwheel", "repair", "--patcher", "none", built]
    subprocess.run([*repair, "--wheel-dir", folder / "fit"], check=True)
    (repaired,) = folder.glob("fit/*.whl")
    return repaired


def test_the_wheel_holds_the_package_alone(wheel):
    folders = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in folders if not name.endswith(".dist-info")} == {"quantize_tool"}


def test_the_wheel_is_for_any_python_3(wheel):
    assert re.fullmatch(r"quantize_tool-[\d.]+-py3-none-manylinux[\w.]+\.whl", wheel.name)


def test_the_wheel_holds_every_file_that_the_package_reads(wheel, checkout):
    package = checkout / "quantize_tool"
    files = (path for path in package.rglob("[!.]*") if path.is_file())
    wanted = {p for p in files if not p.is_relative_to(package / "runtime" / "kernels")}
    assert not wanted - {checkout / name for name in zipfile.ZipFile(wheel).namelist()}


def test_a_server_runs_files_without_torch(wheel, checkout, environment):
    environment.install("onnx", "onnxruntime")
    environment.install("--no-deps", wheel)
    environment.run("python", checkout / "tests" / "deployment" / "serve_without_torch.py")


def test_the_wheel_with_the_lowest_torch_allowed(wheel, checkout, environment):
    needs = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["dependencies"]
    (lowest,) = re.findall(r"\btorch>=([\d.]+)", " ".join(needs))
    lowest = ".".join([*lowest.split("."), "0"][:3])
    # The wheel's own list of dependencies must bring all the rest.
    environment.install(f"torch=={lowest}", wheel)
    version = environment.run("python", "-c", "import torch; print(torch.__version__)")
    assert version.startswith(lowest)
    run_main_job(environment)


def test_an_install_from_git(checkout, environment):
    environment.install("--no-deps", f"git+{checkout.as_uri()}")
    environment.borrow_packages()
    run_main_job(environment)


@pytest.mark.parametrize("platform", ["linux", "macos", "windows"])
def test_cibuildwheel_builds_one_wheel_for_each_platform(checkout, platform):
    line = [sys.executable, "-m", "cibuildwheel", "--platform", platform]
    found = subprocess.check_output([*line, "--print-build-identifiers"], cwd=checkout, text=True)
    assert len(found.split()) == 1
