"""The options that say where a job's model and data come from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from quantize_tool import inputs
from quantize_tool.capture.copying import private_copy
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.inputs import Split
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.options import Option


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
    batch_size: int | None = None
    task: str | None = None
    weights_key: str | None = None
    example_inputs: Any = None
    #: Whether the user's own loss or metric reads the labels.
    has_own_labels: bool = False
    #: Names, or a file of them.
    classes: Any = None
    channel_order: str | None = None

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
        return loaded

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
