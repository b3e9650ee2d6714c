"""File size, latency without the kernels, and the cost of a training step, against float.

python -m benchmarks.main_job      (downloads timm's resnet18.a1_in1k; run nothing else meanwhile)
"""

import copy
import statistics
import tempfile
import time
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

import quantize_tool as qt
from benchmarks.accuracy.runs import print_row
from quantize_tool.capture.capture import capture
from quantize_tool.graph.model import float_view
from quantize_tool.outputs.exporting import export_float
from quantize_tool.runtime.session import create_session
from quantize_tool.runtime.timing import latencies
from sample_models.cnn import ResidualCNN

SCHEMES = ("ttq", "binary")


def step_costs(models: dict[str, nn.Module], x: Tensor, turns: int) -> dict[str, float]:
    """Median seconds of forward, backward and Adam in a plain loop, the models taking turns."""
    optimizers = {name: torch.optim.Adam(m.parameters(), 1e-6) for name, m in models.items()}
    labels = torch.randint(10, (len(x),))
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(turns + 1):
        for name, model in models.items():
            started = time.perf_counter()
            optimizers[name].zero_grad()
            nn.functional.cross_entropy(model.train()(x), labels).backward()
            optimizers[name].step()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def measure(name: str, model: nn.Module, batch: Tensor, turns: int, folder: Path) -> None:
    example = (batch[:2],)
    models = {scheme: qt.convert(model, example, scheme) for scheme in SCHEMES}
    files = {key: folder / f"{key}.onnx" for key in ("float", *SCHEMES)}
    export_float(float_view(*capture(model, example)), {"x": example[0]}, files["float"])
    for scheme in SCHEMES:
        qt.export(models[scheme], example, files[scheme])
    sessions = {key: create_session(file, threads=1) for key, file in files.items()}
    latency = latencies(sessions, {"x": batch[:1].numpy()}, seconds=4)
    cost = step_costs({"float": copy.deepcopy(model), **models}, batch, turns)
    size = {key: file.stat().st_size for key, file in files.items()}
    for scheme in SCHEMES:
        ratios = [f"{table[scheme] / table['float']:.2f}x" for table in (latency, cost)]
        print_row(
            name, scheme, f"{size[scheme]:,}", f"{size['float'] / size[scheme]:.1f}x", *ratios
        )


if __name__ == "__main__":
    cnn = ResidualCNN().eval()
    cnn.load_state_dict(torch.load("sample_models/cnn.pt"))
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    print_row("Model", "Scheme", "Bytes", "Smaller", "Latency", "Training step")
    print_row(*["---"] * 6)
    with tempfile.TemporaryDirectory() as scratch:
        measure("residual CNN", cnn, torch.randn(64, 1, 28, 28), 200, Path(scratch))
        measure("ResNet-18", resnet, torch.randn(32, 3, 224, 224), 3, Path(scratch))
