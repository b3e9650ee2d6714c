"""The model files that speed.py times. Weights are random, which does not change the speed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import quantize_tool as qt
from benchmarks.speed_peers import write_int8_forms, write_once
from quantize_tool.lowering.passes.softmax_guards import simplify_softmax_guards

#: Our files by name: the scheme of the weights, and the activations.
SCHEMES = {
    "ttq": ("ttq", "float"),
    "ternary-int8": ("twn", "int8"),
    "ternary-int6": ("twn", "int6"),
    "int4-int6": ("int4", "int6"),
    "bitnet": ("bitnet", "int8"),
    "xnor": ("xnor", "binary"),
}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


def text_model(name: str) -> tuple[nn.Module, Tensor]:
    import transformers

    if name == "distilbert":
        model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    else:
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    return FirstOutput(model), torch.randint(1000, 30000, (1, 128))


def dinov2_small() -> tuple[nn.Module, Tensor]:
    import transformers

    sizes = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 518}
    config = transformers.Dinov2Config(**sizes)
    return FirstOutput(transformers.Dinov2Model(config)), torch.randn(1, 3, 224, 224)


def image_model(name: str) -> tuple[nn.Module, Tensor]:
    import torchvision

    model, x = torchvision.models.get_model(name), torch.randn(2, 3, 224, 224)
    # With BatchNorm's first statistics, values fade to nothing on the way through.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(x)
    return model, x[:1]


def deep_mlp() -> nn.Module:
    hidden = [layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), *hidden, nn.Linear(1024, 10))


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "linear-1": lambda: (nn.Sequential(nn.Linear(4096, 4096)), torch.randn(1, 1, 4096)),
    "mlp": lambda: (deep_mlp(), torch.randn(1, 100, 784)),
    "distilbert": partial(text_model, "distilbert"),
    "minilm": partial(text_model, "minilm"),
    "dinov2": dinov2_small,
}


def build(name: str, schemes: list[str], folder: Path) -> None:
    """Write the files of one model that `folder` lacks. Any other name is torchvision's."""
    torch.manual_seed(0)
    model, x = MODELS.get(name, partial(image_model, name))()
    model.eval()
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "input.npy", x.numpy())

    def export_float(path: Path) -> None:
        exported = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
        simplify_softmax_guards(exported.model.graph)  # As in our files, for a fair comparison.
        exported.optimize()
        exported.save(path, external_data=False)

    write_once(folder / "float.onnx", export_float)
    write_int8_forms(folder)
    for scheme in schemes:
        if not (folder / f"{scheme}.onnx").exists():
            weights, activations = SCHEMES[scheme]
            recipe = qt.Recipe(weights, activations, quantize_all=name == "linear-1")
            qt.export(qt.convert(model, (x,), recipe=recipe), (x,), folder / f"{scheme}.onnx")
