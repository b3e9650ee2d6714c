import os
import subprocess
import sys
import sysconfig
import venv
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "fixtures" / "version1"
#: By target. MatMulNBits and the int8 kernels round values that PyTorch does not.
TOLERANCES = {"portable": 1e-4, "ort": 3e-2, "standard": 3e-2}
#: A file's name is its target, and then its packing if it has one.
FILES = (*TOLERANCES, "portable-coded", "standard-coded")


def run(*command, cwd):
    """Run a program that cannot find the checkout through the environment; return its output."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A new virtual environment, and a folder outside the checkout to work in."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.scripts = folder / "venv" / "bin"
        (self.packages,) = (folder / "venv").glob("lib/*/site-packages")

    def run(self, program, *arguments):
        return run(self.scripts / program, *arguments, cwd=self.folder)

    def install(self, *arguments):
        pip = (sys.executable, "-m", "pip", "--python", self.scripts / "python")
        run(*pip, "install", "--quiet", "--no-compile", *arguments, cwd=self.folder)

    def borrow_packages(self):
        """See the test run's packages last. Its .pth files, and so the checkout, stay unseen."""
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="session")
def optimum(tmp_path_factory):
    """It needs an older transformers. pip sees the borrowed torch, and installs no other."""
    environment = Environment(tmp_path_factory.mktemp("optimum"))
    environment.borrow_packages()
    environment.install("optimum-onnx==0.1.0", "sentence-transformers<6")
    assert not (environment.packages / "torch").exists()
    return environment


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A repository of the working tree's files, without anything built."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-co", "--exclude-standard", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((ROOT / name).read_bytes())
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Copy")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Today's export of a model with every kind of node, and what PyTorch computes for it."""
    import torch

    import quantize_tool as qt
    from tests.fixtures.network import Network

    folder = tmp_path_factory.mktemp("exports")
    feed = dict(np.load(STORED / "expected.npz"))
    del feed["output"]
    inputs = {name: torch.from_numpy(array) for name, array in feed.items()}
    model = qt.load(STORED / "model.safetensors", Network())
    for name in FILES:
        target, _, packing = name.partition("-")
        with warnings.catch_warnings(action="ignore"):
            qt.export(
                model, inputs, folder / f"{name}.onnx", target=target, packing=packing or None
            )
    expected = model(**inputs).detach().numpy()

    def check(name, found):
        tolerance = TOLERANCES[name.partition("-")[0]] * np.abs(expected).max()
        np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=tolerance)

    return SimpleNamespace(folder=folder, feed=feed, check=check)
