"""`finetune`."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.graph.loaders import LoaderRows
from quantize_tool.graph.model import QuantizedModel, device_of
from quantize_tool.run.run import Run
from quantize_tool.support.batches import Data
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.plain_text import escaped
from quantize_tool.training.loop import History
from quantize_tool.training.settings import Settings
from quantize_tool.training.tuning import Tuner


class _Warnings(Listener):
    def note(self, message: str) -> None:
        warnings.warn(escaped(message), stacklevel=2)


@torch.inference_mode(False)
def finetune(
    model: QuantizedModel,
    data: Data | None = None,
    teacher: nn.Module | None = None,
    epochs: int | None = None,
    *,
    val_data: Data | None = None,
    lr: float | None = None,
    seed: int = 0,
    loss: Callable[[Any, Tensor], Tensor] | None = None,
    metric: Callable[[Any, Tensor], float | Tensor] | None = None,
    precision: str = "auto",
    accumulate: int = 1,
    time_limit: float | None = None,
    task: str | None = None,
) -> History:
    """Calibrate and fine-tune a converted model in place, on its device. It ends in eval mode.

    Args:
        model: The result of `convert`.
        data: A DataLoader or list of batches: inputs, (inputs, labels) or a dict by argument name.
            Without data, inputs are synthesised from the float model.
        teacher: The float model to distil from. It is not changed.
        epochs: 0 only calibrates. By default 2, or more where the rows are few.
        val_data: Batches on which to choose the best epoch. By default some are held out from
            a plain DataLoader or a list; other data is judged on its own first rows.
        lr: The peak learning rate. By default it follows from the size of the weights.
        seed: Makes a run on the CPU repeatable.
        loss: `loss(outputs, labels)`, in place of cross-entropy or the squared error.
        metric: `metric(outputs, labels)`, a batch's mean with higher being better.
        precision: fp32, or bf16 or fp16 for autocast; auto takes bf16 where it is faster.
            The weights stay in fp32.
        accumulate: The number of batches for each optimiser step.
        time_limit: Seconds into which the schedule is fitted.
        task: What the output means, such as "segmentation". By default it is guessed.

    Example:
        >>> qt.finetune(qmodel, list(x.split(64)), teacher=model, epochs=0).kept_step
        0
    """
    if not isinstance(model, QuantizedModel):
        raise InputError("Only a converted model can be fine-tuned. Call convert first.")
    batch_size = getattr(data, "batch_size", None)
    if LoaderRows.fits(data):
        data = LoaderRows(data, len(model.quantization.interface.inputs))  # type: ignore[arg-type]
    deadline = math.inf if time_limit is None else time.monotonic() + time_limit
    settings = Settings(epochs, lr, batch_size, seed, precision, accumulate, loss, metric)
    run = Run(_Warnings(), deadline=deadline)
    # The fit needs full precision, and the training loop has an autocast of its own.
    with torch.autocast(device_of(model).type, enabled=False):
        tuner = Tuner.prepare(model, teacher, data, val_data, settings, run, task)
        return tuner.tune(model)
