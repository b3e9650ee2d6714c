"""What a loaded model tells the readers of its data."""

import inspect

import torch
from torch import nn

from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.models.source import LoadedModel

_Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def options_for(
    loaded: LoadedModel,
    sample_shape: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
) -> DataOptions:
    """`sample_shape` and `dtype` are those of one row of the first input, if the user gave them."""
    module = loaded.module
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    layers = [m for m in module.modules() if isinstance(m, _Convolution | nn.Linear | nn.Embedding)]
    first = layers[0] if layers else None
    if dtype is not None:
        integer_input: bool | None = not dtype.is_floating_point
    else:
        integer_input = None if any(isinstance(each, nn.Embedding) for each in layers) else False

    def accepts(batch: torch.Tensor) -> bool:
        try:
            with torch.no_grad():
                module(batch)
        except Exception:  # A model refuses a shape in any way it likes.
            return False
        return True

    return DataOptions(
        input_names=tuple(parameter.name for parameter in named) or ("x",),
        required_inputs=max(1, sum(parameter.default is parameter.empty for parameter in named)),
        sample_shape=sample_shape,
        # A lazy layer reports 0.
        channels=(first.in_channels or None) if isinstance(first, _Convolution) else None,
        features=(first.in_features or None) if isinstance(first, nn.Linear) else None,
        integer_input=integer_input,
        accepts=accepts,
        preprocessing=loaded.preprocessing,
        tokenizer=loaded.tokenizer,
        decoder_inputs=loaded.decoder_inputs,
        feature_extractor=loaded.feature_extractor,
        class_names=loaded.class_names,
        task=loaded.task_hint,
    )
