"""What a loaded model tells the readers of its data."""

import inspect
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.support.modules import evaluating

_Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def options_for(
    loaded: LoadedModel,
    sample_shape: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
) -> DataOptions:
    """How to read data for the model. The others describe a row of its first input, if known."""
    module = loaded.module
    parameters = inspect.signature(module.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    layers = [m for m in module.modules() if isinstance(m, _Convolution | nn.Linear | nn.Embedding)]
    first, last = (layers[0], layers[-1]) if layers else (None, None)
    if dtype is not None:
        integer_input: bool | None = not dtype.is_floating_point
    else:
        integer_input = None if any(isinstance(each, nn.Embedding) for each in layers) else False
    config = getattr(module, "config", None)
    padding = (getattr(each, "pad_token_id", None) for each in (loaded.tokenizer, config))
    return DataOptions(
        input_names=tuple(parameter.name for parameter in named) or ("x",),
        required_inputs=max(1, sum(parameter.default is parameter.empty for parameter in named)),
        sample_shape=sample_shape,
        # A lazy layer reports 0.
        channels=(first.in_channels or None) if isinstance(first, _Convolution) else None,
        features=(first.in_features or None) if isinstance(first, nn.Linear) else None,
        outputs=last.out_features if isinstance(last, nn.Linear) else None,
        integer_input=integer_input,
        accepts=cache(partial(_accepts, module)),
        preprocessing=loaded.preprocessing,
        tokenizer=loaded.tokenizer,
        token_limit=token_limit(loaded.tokenizer, module),
        pad_token=next((token for token in padding if isinstance(token, int) and token >= 0), 0),
        prompt=loaded.prompt,
        decoder_inputs=loaded.decoder_inputs,
        feature_extractor=loaded.feature_extractor,
        class_names=loaded.class_names,
        task=loaded.task_hint,
    )


def token_limit(tokenizer: Any, module: nn.Module) -> int | None:
    """The most tokens that a model takes. A home-made tokenizer often states no limit."""
    limits = [
        getattr(tokenizer, "model_max_length", None),
        getattr(getattr(module, "config", None), "max_position_embeddings", None),
    ]
    for name, table in module.named_modules():
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding):
            # RoBERTa's positions start after its padding token.
            unused = 0 if table.padding_idx is None else table.padding_idx + 1
            limits.append(table.num_embeddings - unused)
    return min((int(limit) for limit in limits if limit and limit > 0), default=None)


@torch.no_grad()
def _accepts(module: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether the module runs on this shape, tried in eval mode so as to leave no trace."""
    batch = torch.zeros(shape)
    # A model refuses a shape in any way it likes.
    with suppress(Exception), evaluating(module):
        module(batch.to(next(module.parameters(), batch)))
        return True
    return False
