"""Fashion-MNIST: python -m benchmarks.accuracy.fashion DATA RESULTS CASE...

DATA is written by `python -m sample_models.fashion_mnist DATA --idx FOLDER`. The `budget` case also
needs DATA/depthwise.pt, from `python -m sample_models.train depthwise DATA DATA/depthwise.pt
--epochs 6`. Each case prints its row of the table in docs/benchmarks.md.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.accuracy.runs import Result, convert, points, print_row, remembered, spread
from sample_models import train
from sample_models.cnn import DepthwiseCNN, ResidualCNN

SEEDS = (0, 1, 2)
EPOCHS = 2
PEER_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
CNN = ["sample_models/cnn.pt", "--model", "sample_models/cnn.py:ResidualCNN"]
SCHEMES = ("ttq", "binary", "tnn", "xnor")
PEERS = ("brevitas-ternary", "brevitas-binary", "float")


def report(case: str, results: list[Result]) -> None:
    cpu = sum(result["cpu_seconds"] for result in results) / len(results)
    ratio = results[0].get("size_ratio")
    print_row(
        case, spread([points(r) for r in results]), f"{ratio:.1f}x" if ratio else "", f"{cpu:.0f} s"
    )


def labelled(data: Path) -> list[object]:
    return ["--data", data / "train.npz", "--val-data", data / "val.npz"]


def report_peer(
    case: str,
    model: nn.Module,
    tune: Callable[[Tensor, Tensor, float, int], nn.Module],
    rates: Sequence[float],
    data: Path,
    folder: Path,
) -> None:
    """`tune` takes rows, labels, a rate and a seed.

    The rate is chosen on the validation rows, with the first seed.
    """
    rows, val, test = (train.read_split(data / f"{name}.npz") for name in ("train", "val", "test"))

    def run(rate: float, seed: int) -> Result:
        def measure() -> Result:
            tuned = tune(*rows, rate, seed)
            scores = {
                "quantized": train.accuracy(tuned, *test),
                "float_model": train.accuracy(model, *test),
            }
            return {"val": train.accuracy(tuned, *val), "quality": scores}

        return remembered(folder, f"{case}.{rate:g}.{seed}", measure)

    best = max(rates, key=lambda rate: run(rate, SEEDS[0])["val"])
    report(f"{case}, rate {best:g}", [run(best, seed) for seed in SEEDS])


def peer(case: str, data: Path, folder: Path) -> None:
    from benchmarks.accuracy import peers

    model = ResidualCNN().eval()
    model.load_state_dict(torch.load(CNN[0]))

    def tune(x: Tensor, y: Tensor, rate: float, seed: int) -> nn.Module:
        start = model if case == "float" else peers.with_brevitas(model, case.split("-")[1])
        return peers.tune(start, x, y, EPOCHS, rate, seed)

    report_peer(case, model, tune, PEER_RATES, data, folder)


def int8_size(weights: Path, data: Path, folder: Path) -> int:
    """The smaller of onnxruntime's two static int8 forms, from a file without exporter notes."""
    import onnx
    from onnxruntime import quantization

    from quantize_tool.capture.capture import capture
    from quantize_tool.graph.model import float_view
    from quantize_tool.outputs.exporting import export_float

    model, x = DepthwiseCNN().eval(), train.read_split(data / "val.npz")[0][:256]
    model.load_state_dict(torch.load(weights))
    export_float(float_view(*capture(model, (x[:2],))), {"x": x[:2]}, folder / "float.onnx")

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._batches = iter(x.split(32))

        def get_next(self) -> dict[str, object] | None:
            return next(({"x": batch.numpy()} for batch in self._batches), None)

    sizes = []
    for form in quantization.QuantFormat:
        quantization.quantize_static(
            folder / "float.onnx", folder / "int8.onnx", Reader(), form, per_channel=True
        )
        file = onnx.load(folder / "int8.onnx")
        del file.graph.value_info[:]
        sizes.append(file.ByteSize())
    return min(sizes)


def run_case(case: str, data: Path, folder: Path) -> None:
    scored = ["--eval-data", data / "test.npz"]
    if case in PEERS:
        peer(case, data, folder)
    elif case in SCHEMES:
        flags = [*CNN, *labelled(data), *scored, "--scheme", case, "--epochs", EPOCHS]
        report(
            case, [convert(folder, f"{case}.{seed}", [*flags, "--seed", seed]) for seed in SEEDS]
        )
    elif case == "no-data":
        report(case, [convert(folder, case, [*CNN, *scored, "--scheme", "ttq"])])
    elif case == "few":
        np.savez(folder / "few.npz", x=train.read_split(data / "train.npz")[0][:512].numpy())
        report(
            case,
            [
                convert(
                    folder, case, [*CNN, *scored, "--scheme", "ttq", "--data", folder / "few.npz"]
                )
            ],
        )
    else:
        model = [data / "depthwise.pt", "--model", "sample_models/cnn.py:DepthwiseCNN"]
        result = convert(folder, case, [*model, *labelled(data), *scored, "--max-drop", 1.0])
        report(case, [result])
        theirs, ours = int8_size(data / "depthwise.pt", data, folder), result["quantized_bytes"]
        print(f"onnxruntime int8: {theirs:,} bytes; ours {ours:,}, {theirs / ours:.2f}x smaller")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", nargs="+", choices=[*SCHEMES, *PEERS, "no-data", "few", "budget"])
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    for chosen in options.cases:
        run_case(chosen, options.data, options.results)
