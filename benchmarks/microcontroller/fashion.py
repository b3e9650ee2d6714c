"""The sample CNN as C, built strictly and run under the sanitizers, against its ONNX file.

python -m benchmarks.microcontroller.fashion CHECKPOINT TEST.npz

CHECKPOINT is from `convert` on sample_models/cnn.pt. TEST.npz holds the images `x` and labels `y`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import quantize_tool as qt
from benchmarks.accuracy.runs import print_row
from quantize_tool.runtime.session import create_session
from quantize_tool.targets.c.interface import CInterface, Port
from quantize_tool.targets.c.validation import CompiledSource
from sample_models.cnn import ResidualCNN

_COMPILER = [
    *("cc", "-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-pedantic"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
]
_INTERFACE = CInterface("net_run", [Port("x", "input", (1, 28, 28))], [Port("y", "output", (10,))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    data, model = np.load(options.data), qt.load(options.checkpoint, ResidualCNN())
    images, labels = torch.from_numpy(data["x"]), data["y"]
    with tempfile.TemporaryDirectory() as name:
        source, file = Path(name, "net.c"), Path(name, "net.onnx")
        sizes = qt.export(model, (images[:8],), source, target="c")
        qt.export(model, (images[:8],), file)
        session = create_session(file, threads=1)
        batches = [session.run(None, {"x": batch.numpy()})[0] for batch in images.split(100)]
        program = CompiledSource(source, _INTERFACE, _COMPILER, Path(name))
        results = program.run([{"x": image} for image in images])
    in_onnx = np.concatenate(batches).argmax(1)
    in_c = np.array([int(result["y"].argmax()) for result in results])
    print_row("Images", "ONNX", "C", "Equal predictions", "Constants", "Arena")
    print_row(
        f"{len(labels):,}",
        *(f"{100 * np.mean(found == labels):.2f}" for found in (in_onnx, in_c)),
        *(f"{n:,}" for n in (np.sum(in_onnx == in_c), sizes.flash_bytes, sizes.ram_bytes)),
    )


if __name__ == "__main__":
    main()
