"""What a model's main output means, and so how to train it and score it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize_tool.capture.nodes import op_name
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.support.batches import IGNORED_LABEL
from quantize_tool.support.errors import InputError


def main_output_name(outputs: Mapping[str, Tensor]) -> str | None:
    floats = [name for name, output in outputs.items() if output.is_floating_point()]
    return "logits" if "logits" in floats else next(iter(floats), None)


@dataclass(frozen=True)
class Task:
    """`classes`: one of several; `flags`: a yes or no for each output; `values`: regression."""

    output: str
    kind: Literal["classes", "flags", "values"]
    #: False if the kind was guessed from the output's shape alone.
    is_certain: bool = True
    class_axis: int = -1
    #: True if the model ends in softmax or sigmoid.
    gives_probabilities: bool = False

    @classmethod
    def of(
        cls, model: QuantizedModel, outputs: Mapping[str, Tensor], labels: Tensor | None
    ) -> "Task":
        name = main_output_name(outputs)
        if name is None:
            raise InputError(
                "The model has no floating-point output to train on. Return its scores too, or "
                "use --plain-rounding."
            )
        output, mode = outputs[name], model.quantization.capture.evaluation
        results: Any = mode.trace.module.graph.output_node().args[0]
        last_step = op_name(dict(zip(mode.output_names, results, strict=True)).get(name))
        is_softmax, is_sigmoid = last_step == "softmax", last_step == "sigmoid"
        has_choices = output.ndim >= 2 and output.shape[-1] > 1
        if labels is None:
            is_certain = name == "logits" or last_step in ("softmax", "log_softmax")
            if has_choices and (is_certain or (output.ndim == 2 and not is_sigmoid)):
                return cls(name, "classes", is_certain, -1, is_softmax)
            return cls(name, "values", is_certain=False)
        if labels.numel() == output.numel():
            # 0/1 labels suit both a logit and a regression; a logit strays far from them.
            is_logit = bool((output < -0.5).any() or (output > 1.5).any())
            is_binary = bool(((labels == 0) | (labels == 1)).all()) and not is_softmax
            if is_binary and (is_sigmoid or is_logit or not labels.is_floating_point()):
                return cls(name, "flags", gives_probabilities=is_sigmoid)
            return cls(name, "values")
        for axis in (-1, 1) if output.ndim >= 2 and not labels.is_floating_point() else ():
            if output.movedim(axis, -1).shape[:-1].numel() == labels.numel():
                return cls(name, "classes", True, axis, is_softmax)
        raise InputError(
            f"Labels of shape {list(labels.shape)} and type {labels.dtype} do not fit the output "
            f"of shape {list(output.shape)}. Give class numbers, or targets like the output."
        )

    def main(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """The main output, as `[rows, classes]` of logits where there are classes."""
        # In train mode a model may add outputs, which renames the first.
        output = outputs.get(self.output, next(iter(outputs.values()))).float()
        if self.kind == "flags":
            return output.logit(1e-6) if self.gives_probabilities else output
        if self.kind == "values":
            return output
        output = output.movedim(self.class_axis, -1)
        output = output.reshape(-1, output.shape[-1])
        return output.clamp(min=1e-12).log() if self.gives_probabilities else output

    def targets(self, labels: Tensor, main: Tensor) -> Tensor:
        if self.kind != "classes":
            return labels.reshape(main.shape).float()
        labels = labels.flatten().long()
        wrong = labels[((labels < 0) | (labels >= main.shape[1])) & (labels != IGNORED_LABEL)]
        if len(wrong):
            raise InputError(
                f"The label {int(wrong[0])} is not one of the model's {main.shape[1]} classes. "
                "Number the classes from 0."
            )
        return labels

    def label_loss(self, main: Tensor, labels: Tensor) -> Tensor:
        targets = self.targets(labels, main)
        if self.kind == "classes":
            return F.cross_entropy(main, targets, ignore_index=IGNORED_LABEL)
        if self.kind == "flags":
            return F.binary_cross_entropy_with_logits(main, targets)
        return relative_error(main, targets)

    def decisions(self, main: Tensor) -> Tensor:
        if self.kind == "values":
            return main
        return main.argmax(1) if self.kind == "classes" else (main > 0).float()


def relative_error(found: Tensor, expected: Tensor) -> Tensor:
    """The mean squared error over the variance, so that no output's unit matters."""
    found, expected = found.float(), expected.float()
    if not expected.isfinite().all():
        found, expected = found[expected.isfinite()], expected[expected.isfinite()]
    spread = expected.var(correction=0) + 1e-3 * expected.square().mean()
    return F.mse_loss(found, expected) / torch.clamp(spread, min=1e-12)
