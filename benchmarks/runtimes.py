"""The `standard` target in plain onnxruntime and in OpenVINO, as Markdown.

python -m benchmarks.runtimes build FOLDER             # writes the missing files
python -m benchmarks.runtimes time FOLDER              # about a minute; wants a quiet machine
python -m benchmarks.runtimes agree CHECKPOINT PHOTOS  # of timm's resnet18.a1_in1k
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

from benchmarks.speed import CASES, fastest, plain_run, print_table, processor
from quantize_tool.runtime.session import create_session
from quantize_tool.runtime.timing import median_times

NAMES = ("resnet18", "mobilenet_v2", "minilm")


def in_openvino(path: Path, shape: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    """On one thread and with fixed sizes, as the int8 files have them."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x])[0]


def openvino_run(path: Path, threads: int) -> Callable[[], object]:
    x = np.load(path.parent / "input.npy")
    return partial(in_openvino(path, x.shape), x)


def build(folder: Path) -> None:
    """Ternary weights and int8 activations. The weights are random, which changes no speed."""
    import torch

    import quantize_tool as qt
    from benchmarks import speed_models

    speed_models.build(folder.name, [], folder)
    if not (path := folder / "standard.onnx").exists():
        torch.manual_seed(0)
        make = speed_models.MODELS.get(folder.name, partial(speed_models.image_model, folder.name))
        model, x = make()
        qt.export(qt.convert(model, (x,), "twn", activations="int8"), (x,), path, target="standard")


def speed_rows(folder: Path, seconds: float) -> Iterable[list[str]]:
    ours, peers = folder / "standard.onnx", sorted(folder.glob("int8-*.onnx"))
    for runtime, run in {"onnxruntime": plain_run, "OpenVINO": openvino_run}.items():
        files = {path.stem.removeprefix("int8-"): path for path in peers}
        setups = {form: partial(run, path) for form, path in files.items()}
        if run is plain_run and "dynamic" in files:
            # On some processors this fusion slows a transformer down.
            files["dynamic, unfused"], skipped = files["dynamic"], ["SkipLayerNormFusion"]
            setups["dynamic, unfused"] = partial(run, files["dynamic"], skipped=skipped)
        form, int8 = fastest(setups)
        calls = [int8(1), run(ours, 1), run(folder / "float.onnx", 1)]
        peer, *others = median_times(calls, seconds, threads=1)
        sizes = f"{ours.stat().st_size / 1e6:.2f} / {files[form].stat().st_size / 1e6:.2f}"
        speeds = (f"{peer / taken:.2f}x" for taken in others)
        yield [CASES[folder.name].title, runtime, f"{peer * 1e3:.2f} ({form})", *speeds, sizes]


def agreement_rows(checkpoint: Path, photos: Path) -> Iterable[list[str]]:
    import timm
    import torch
    from PIL import Image

    import quantize_tool as qt

    network = timm.create_model("resnet18.a1_in1k")
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    paths = sorted(path for path in photos.rglob("*") if path.is_file())
    images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
    model = qt.load(checkpoint, network)
    with torch.no_grad():
        expected = torch.cat([model(batch) for batch in images.split(8)]).numpy()
    with tempfile.TemporaryDirectory() as folder:
        standard, portable = (Path(folder, f"{name}.onnx") for name in ("standard", "portable"))
        for path in (standard, portable):
            qt.export(model, (images[:1],), path, target=path.stem)
        plain, kernels = create_session(standard), qt.open_session(portable)
        runs = {
            "`standard` in onnxruntime": lambda x: plain.run(None, {"x": x})[0],
            "`standard` in OpenVINO": in_openvino(standard, tuple(images[:1].shape)),
            "`portable`": lambda x: kernels.run(None, {"x": x})[0],
        }
        for title, run in runs.items():
            found = np.concatenate([run(x[None].numpy()) for x in images])
            same = int((found.argmax(1) == expected.argmax(1)).sum())
            error = (found - expected).std() / expected.std()
            gaps = expected.max(1) - np.take_along_axis(expected, found.argmax(1)[:, None], 1)[:, 0]
            yield [title, f"{same} of {len(images)}", f"{error:.1%}", f"{gaps.max():.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["build", "time", "agree"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--cases", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seconds", type=float, default=6, help="for each case and runtime")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # Each export notes what the target rounds.
    folders = [arguments.paths[0] / name for name in arguments.cases]
    if arguments.step == "build":
        for folder in folders:
            build(folder)
        return
    print(f"{processor()}, onnxruntime {onnxruntime.__version__}, OpenVINO {openvino.__version__}.")
    if arguments.step == "agree":
        header = ["File", "Same prediction as PyTorch", "Error in the logits", "Largest gap"]
        print_table(header, agreement_rows(*arguments.paths))
        return
    header = ["Case", "Runtime", "int8, ms", "`standard`", "Float", "MB, ours / int8"]
    print_table(header, (row for f in folders for row in speed_rows(f, arguments.seconds)))


if __name__ == "__main__":
    main()
