"""The model files that speed.py times. Weights are random, which does not change the speed."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torchvision
import transformers
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from torch import Tensor, nn

import quantize_tool as qt

#: Our files by name: the scheme of the weights, and the activations.
SCHEMES = {
    "ttq": ("ttq", "float"),
    "ternary-int8": ("twn", "int8"),
    "bitnet": ("bitnet", "int8"),
    "xnor": ("xnor", "binary"),
}


class DistilBertClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig()
        )

    def forward(self, x: Tensor) -> Any:
        return self.model(input_ids=x).logits


def deep_mlp() -> nn.Module:
    hidden = [layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), *hidden, nn.Linear(1024, 10))


# Rows come in a 3-D tensor, which exports as MatMul: the MatMulNBits quantizer skips Gemm.
MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "linear-128": lambda: (nn.Sequential(nn.Linear(768, 3072)), torch.randn(1, 128, 768)),
    "linear-1": lambda: (nn.Sequential(nn.Linear(4096, 4096)), torch.randn(1, 1, 4096)),
    "resnet18": lambda: (torchvision.models.resnet18(), torch.randn(1, 3, 224, 224)),
    "resnet34": lambda: (torchvision.models.resnet34(), torch.randn(1, 3, 224, 224)),
    "resnet50": lambda: (torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)),
    "mlp": lambda: (deep_mlp(), torch.randn(1, 100, 784)),
    "distilbert": lambda: (DistilBertClassifier(), torch.randint(1000, 30000, (1, 128))),
}


def build(name: str, schemes: list[str], folder: Path) -> None:
    """Write the files of one model that `folder` lacks."""
    torch.manual_seed(0)
    model, x = MODELS[name]()
    model.eval()
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "input.npy", x.numpy())
    source = folder / "float.onnx"

    def export_float(path: Path) -> None:
        torch.onnx.export(model, (x,), path, input_names=["x"], external_data=False, verbose=False)

    _write_once(source, export_float)
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        _write_once(folder / "ort-int8.onnx", lambda path: _static_int8(source, path, x))
    else:
        _write_once(folder / "ort-int8.onnx", lambda path: _dynamic_int8(source, path))
        _write_once(folder / "ort-4bit.onnx", lambda path: _matmul_nbits(source, path, 4))
        _write_once(folder / "ort-2bit.onnx", lambda path: _matmul_nbits(source, path, 2))
    for scheme in schemes:
        if not (folder / f"{scheme}.onnx").exists():
            weights, activations = SCHEMES[scheme]
            # A lone layer is also the first, which by default has 8-bit weights and a float input.
            lone = {"*": {"weights": weights, "activations": activations}}
            recipe = qt.Recipe(weights, activations, layers=lone if "linear" in name else {})
            converted = qt.convert(model, (x,), recipe=recipe)
            qt.export(converted, (x,), folder / f"{scheme}.onnx")


def _write_once(path: Path, write: Callable[[Path], None]) -> None:
    if not path.exists():
        draft = path.with_suffix(".draft.onnx")
        write(draft)
        shutil.move(draft, path)


def _without_shapes(source: Path) -> onnx.ModelProto:
    """The quantizers transpose weights, and then trip over the shapes recorded for them."""
    model = onnx.load(source)
    del model.graph.value_info[:]
    return model


def _dynamic_int8(source: Path, path: Path) -> None:
    quantization.quantize_dynamic(_without_shapes(source), path)


def _static_int8(source: Path, path: Path, x: Tensor) -> None:
    class OneBatch:
        feeds = iter([{"x": x.numpy()}])

        def get_next(self) -> dict[str, Any] | None:
            return next(self.feeds, None)

    quantization.quantize_static(
        _without_shapes(source), path, OneBatch(), activation_type=quantization.QuantType.QUInt8
    )


def _matmul_nbits(source: Path, path: Path, bits: int) -> None:
    settings = {"bits": bits, "block_size": 128, "is_symmetric": True, "accuracy_level": 4}
    config = nbits.DefaultWeightOnlyQuantConfig(**settings)
    quantizer = nbits.MatMulNBitsQuantizer(_without_shapes(source), algo_config=config, **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
