"""One architecture's way from float to a validated file."""

import json
import resource
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

import quantize_tool as qt
from benchmarks.zoo.architectures import Architecture
from quantize_tool.capture.structure import tensors_in

SCHEME = "ttq"
_ROWS = 4


def _call(model: nn.Module, example: Any) -> list[Tensor]:
    return tensors_in(model(**example) if isinstance(example, dict) else model(*example))


@torch.no_grad()
def enliven(model: nn.Module, example: Any) -> None:
    """Let the input reach the output through every layer, or validation would compare only biases.

    A new model has gains of zero, and BatchNorm statistics under which the signal dies away.
    """
    for name, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-4 and not name.endswith("bias"):
            parameter.normal_(0, 0.02 if parameter.squeeze().ndim > 1 else 0.3)
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in norms:
        norm.momentum = 1.0
    _call(model.train(), example)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    model.eval()


def _train_a_step(model: qt.QuantizedModel, example: Any) -> None:
    outputs = [output for output in _call(model.train(), example) if output.requires_grad]
    sum((output - torch.randn_like(output)).square().mean() for output in outputs).backward()
    for name in model.quantization.quantized_sites:
        gradient = model.get_parameter(model.quantization.sites[name].parameter).grad
        if gradient is None or not gradient.isfinite().all():
            raise AssertionError(f"No finite gradient reached {name}.")
    torch.optim.Adam(model.parameters(), 1e-5).step()
    model.zero_grad()


def measure(architecture: Architecture, path: Path, scheme: str = SCHEME) -> dict[str, Any]:
    torch.manual_seed(0)
    model = architecture.build()
    enliven(model, architecture.example(model, 4 * _ROWS))
    example = architecture.example(model, _ROWS)

    start = time.process_time()
    converted = qt.convert(model, example, scheme)
    _train_a_step(converted, example)
    validation = qt.export(converted, example, path)
    seconds = time.process_time() - start

    captured = converted.quantization.capture
    with torch.no_grad():
        output = _call(converted.eval(), example)[0]
    if (output[0] - output[1]).abs().max() < 10 * validation.tolerance * output.abs().max():
        raise AssertionError("The output hardly depends on the input, so validation says little.")
    weights: Counter[str] = Counter()
    for name, choice in converted.quantization.plan.items():
        weights[choice.scheme] += converted.quantization.sites[name].size
    trace = captured.evaluation.trace
    used = [n for node, n in trace.state_nodes.items() if node.users]
    shape = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    return {
        "parameters": sum(p.numel() for name, p in converted.named_parameters() if name in used),
        "ternary": weights[scheme],
        "int8": weights["int8"],
        "bytes": path.stat().st_size,
        "input": ["n" if size.dim_param else size.dim_value for size in shape],
        "cpu_seconds": seconds,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "largest_difference": validation.largest_difference,
        "notes": [*captured.notes, *validation.notes],
        "left_alone": captured.left_alone,
    }


def run(architecture: Architecture, folder: Path, scheme: str) -> None:
    """Write the result, or the failure, to the architecture's JSON file."""
    torch.set_num_threads(1)
    try:
        result = measure(architecture, folder / f"{architecture.key}.onnx", scheme)
    except Exception:
        result = {"error": traceback.format_exc()}
    (folder / f"{architecture.key}.json").write_text(json.dumps(result, indent=1))
