"""The options that say where a job's model and data come from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from quantize_tool import inputs
from quantize_tool.capture.copying import private_copy
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.inputs import Split
from quantize_tool.inputs.models.image_processors import box_decoder
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option
from quantize_tool.tasks.detection import Detection
from quantize_tool.tasks.detection_decoding import Decoder

#: A lower one is probably meant in kHz.
_SAMPLE_RATES = range(100, 1_000_001)
_RATE_NAMES = ("sample_rate", "sampling_rate")


@dataclass(frozen=True)
class Sources:
    """The options that say where the model and the data come from."""

    model: str | nn.Module
    definition: str | None = None
    model_arguments: Sequence[str] = ()
    trust: bool = False
    input_shapes: Sequence[str] = ()
    data: dict[Split, Any] = field(default_factory=dict)
    resize: Sequence[int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    max_length: int | None = None
    label_column: str | None = None
    text_column: str | None = None
    target_column: str | None = None
    prompt: str | None = None
    batch_size: int | None = None
    task: str | None = None
    weights_key: str | None = None
    example_inputs: Any = None
    #: Whether the user's own loss or metric reads the labels.
    has_own_labels: bool = False
    #: Names, or a file of them.
    classes: Any = None
    channel_order: str | None = None
    sample_rate: int | None = None
    #: The user's own way from a detector's outputs to its boxes.
    decoder: Decoder | None = None

    def __post_init__(self) -> None:
        rate = self.sample_rate
        if rate is not None and not (isinstance(rate, int) and rate in _SAMPLE_RATES):
            raise InputError(
                f"Cannot use {Option('sample_rate', rate)}. Give the samples of a second as a "
                "whole number, such as 16000."
            )
        if self.decoder and self.task not in (None, Detection.name):
            raise InputError(
                f"{Option('decode')} is for detection. Leave out either it or "
                f"{Option('task', self.task)}."
            )

    def decoder_for(self, loaded: inputs.LoadedModel) -> Decoder | None:
        """The user's, or else the model's own. None if another task was asked for."""
        own = box_decoder(loaded.module, loaded.image_processor)
        if self.decoder or own is None or self.task not in (None, Detection.name):
            return self.decoder
        return Decoder(own, "The model's image processor", is_complete=True)

    def sample_rate_for(self, loaded: inputs.LoadedModel) -> int | None:
        """The rate that was given, or else the one that a model without an extractor states."""
        owners = (loaded.module, getattr(loaded.module, "config", None))
        stated = (getattr(owner, name, None) for owner in owners for name in _RATE_NAMES)
        own = next((r for r in stated if isinstance(r, int) and r in _SAMPLE_RATES), None)
        return self.sample_rate or (None if loaded.feature_extractor else own)

    @property
    def path(self) -> str:
        if not isinstance(self.model, str):
            raise InputError(
                f"Cannot read a model from a {type(self.model).__name__}. Give an nn.Module, a "
                "path, or timm:NAME, torchvision:NAME or hf:NAME."
            )
        return self.model

    def model_source(self) -> inputs.ModelSource:
        arguments = inputs.parse_model_arguments(self.model_arguments)
        return inputs.ModelSource(self.path, self.definition, arguments, self.weights_key)

    def data_name(self, split: Split) -> str:
        return f"{split} {self.data[split]}" if isinstance(self.data[split], str) else str(split)

    def load_model(self, listener: Listener) -> inputs.LoadedModel:
        if isinstance(self.model, nn.Module):
            loaded = self._private_model(self.model, listener)
        else:
            loaded = inputs.load_model(self.model_source(), trust=self.trust, notify=listener.note)
        if isinstance(loaded.module, QuantizedModel):
            raise InputError("The model is already converted. Give the original float model.")
        return replace(loaded, task_hint=Detection.name) if self.decoder_for(loaded) else loaded

    def _private_model(self, model: nn.Module, listener: Listener) -> inputs.LoadedModel:
        """The caller's module as a file would give it: on the CPU, in float32 and in eval mode."""
        if self.definition or self.model_arguments or self.weights_key:
            raise InputError(
                f"{Option('model')}, {Option('model_arg')} and {Option('weights_key')} are for a "
                "file, not a module."
            )
        loaded = inputs.loaded_from(model, listener.note)
        module = private_copy(loaded.module).cpu()
        for part in module.modules():
            part.training = False  # An exported program refuses eval().
        return replace(loaded, module=module)
