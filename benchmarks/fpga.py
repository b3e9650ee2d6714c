"""The sample networks in qonnx's executor against PyTorch, as Markdown.

python -m benchmarks.fpga DATA FOLDER   # DATA as sample_models.fashion_mnist writes it
"""

import argparse
import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path

import hls4ml
import numpy as np
import torch
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.util.cleanup import cleanup_model

import quantize_tool as qt
import sample_models
from benchmarks.speed import print_table
from sample_models.train import MODELS, read_split, train

BATCH, FITTING_ROWS = 250, 1024


def trained(name: str, data: Path) -> torch.nn.Module:
    torch.manual_seed(0)
    network = MODELS[name]()
    if name == "cnn":
        network.load_state_dict(torch.load(Path(sample_models.__file__).with_name("cnn.pt")))
    else:
        train(network, *read_split(data / "train.npz"), epochs=1)
    return network.eval()


def executed(path: Path, images: torch.Tensor) -> np.ndarray:
    """The predictions of the file after the clean-up, which also gives it a larger batch."""
    cleaned = cleanup_model(ModelWrapper(str(path)), override_inpsize=BATCH)
    feeds = ({"global_in": batch.numpy()} for batch in images.split(BATCH))
    return np.concatenate([execute_onnx(cleaned, feed)["global_out"] for feed in feeds]).argmax(1)


def simulated(path: Path, inputs: np.ndarray, project: Path) -> np.ndarray:
    """The file's outputs in hls4ml's C simulation."""
    model = cleanup_model(ModelWrapper(str(path)))
    model = cleanup_model(model.transform(ConvertToChannelsLastAndClean()))
    with contextlib.redirect_stdout(sys.stderr):
        config = hls4ml.utils.config_from_onnx_model(
            model, granularity="name", backend="Vitis", default_precision="fixed<48,16>"
        )
        circuit = hls4ml.converters.convert_from_onnx_model(
            model, output_dir=str(project), backend="Vitis", hls_config=config
        )
        circuit.compile()
    return np.asarray(circuit.predict(np.ascontiguousarray(inputs))).reshape(len(inputs), -1)


def rows(data: Path, folder: Path, count: int, simulations: int) -> Iterable[list[str]]:
    fitting = read_split(data / "train.npz")[0][:FITTING_ROWS].split(128)
    images, labels = (part[:count] for part in read_split(data / "test.npz"))
    for name in ("mlp", "cnn"):
        network = trained(name, data)
        for scheme in ("xnor", "tnn"):
            path = folder / f"{name}-{scheme}.onnx"
            options = {"scheme": scheme, "epochs": 0, "target": "qonnx", "output": path}
            model = qt.quantize(network, list(fitting), **options).model
            with torch.no_grad():
                expected = torch.cat([model(x) for x in images.split(BATCH)]).argmax(1).numpy()
            found = executed(path, images)
            differing = np.flatnonzero(found != expected)
            # This raises unless the only differences are values on the edge of a level.
            for row in differing:
                qt.validate(model, (images[row : row + 1],), path)
            same = f"{count - len(differing):,} of {count:,}"
            row = [name.upper(), f"`{scheme}`", same, f"{np.mean(found == labels.numpy()):.1%}"]
            if simulations:
                scores = simulated(path, images[:simulations].numpy(), folder / path.stem)
                row.append(f"{np.sum(scores.argmax(1) == found[:simulations])} of {simulations}")
            yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=10_000, help=f"a multiple of {BATCH}")
    parser.add_argument("--simulate", type=int, default=0, help="rows to run in hls4ml too")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    header = ["Network", "Scheme", "Same prediction as PyTorch", "Accuracy"]
    header += ["Same in hls4ml"] * bool(arguments.simulate)
    print_table(header, rows(arguments.data, arguments.folder, arguments.rows, arguments.simulate))
