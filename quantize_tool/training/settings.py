"""What a fine-tuning run is told."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantize_tool.support.errors import InputError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Settings:
    """The options of a fine-tuning run. None leaves a choice to the tool."""

    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    seed: int = 0
    precision: str = "auto"
    accumulate: int = 1
    loss: Callable[[Any, Tensor], Tensor] | None = None
    metric: Callable[[Any, Tensor], float | Tensor] | None = None

    def __post_init__(self) -> None:
        for name, least in {"epochs": 0, "batch_size": 1, "accumulate": 1, "seed": 0}.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise InputError(f"{name} must be a whole number of {least} or more, not {value}.")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"The learning rate must be above 0, not {self.learning_rate}.")
        if self.precision not in ("auto", *PRECISIONS):
            raise InputError(
                f"Unknown precision '{self.precision}'. Use auto, {', '.join(PRECISIONS)}."
            )
