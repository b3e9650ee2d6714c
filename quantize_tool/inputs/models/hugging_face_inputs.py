"""What a Hugging Face model takes: its tokenizer or processor, and example inputs."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.generating import what_it_writes
from quantize_tool.inputs.models.image_processors import image_preprocessing
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.inputs.models.vision_libraries import example_images
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import first_line

_EXAMPLE_TOKENS = 16


def describe_inputs(
    loaded: LoadedModel, name: str, processor: Any, *, trust: bool, notify: Notify
) -> LoadedModel:
    """The model with its reader and an example. `processor` stands in for the one of `name`."""
    transformers = import_library("transformers")
    module: Any = loaded.module

    def saved(what: str, reader: str) -> Any | None:
        try:
            return getattr(transformers, reader).from_pretrained(name, trust_remote_code=trust)
        except Exception as error:  # Token IDs or features from an .npz file need none.
            notify(f"{name} has no usable {what} ({first_line(error)}).")
            return None

    if module.main_input_name == "pixel_values":
        preprocessing, processor = image_preprocessing(
            name, module.config, processor, trust=trust, notify=notify
        )
        example = Batch((example_images(preprocessing),))
        return replace(
            loaded, example=example, preprocessing=preprocessing, image_processor=processor
        )
    if module.main_input_name == "input_ids":
        found = saved("tokenizer", "AutoTokenizer") if name and not processor else None
        tokenizer = processor or _if_it_has_words(found)
        if tokenizer is not None:
            _agree_on_padding(tokenizer, module)
        shift = _decoder_inputs(module)
        example = _example_tokens(module.config, shift)
        return replace(loaded, example=example, tokenizer=tokenizer, decoder_inputs=shift)
    if module.main_input_name in ("input_values", "input_features"):
        extractor = getattr(processor, "feature_extractor", processor)
        extractor, tokenizer = extractor or saved("feature extractor", "AutoFeatureExtractor"), None
        if what_it_writes(module):
            tokenizer = getattr(processor, "tokenizer", None)
            tokenizer = tokenizer or _if_it_has_words(saved("tokenizer", "AutoTokenizer"))
        return replace(loaded, feature_extractor=extractor, tokenizer=tokenizer)
    return loaded


def _if_it_has_words(tokenizer: Any | None) -> Any | None:
    """The tokenizer, or None for the one that transformers builds without vocabulary files."""
    is_empty = tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_tokens) + 1
    return None if is_empty else tokenizer


def _agree_on_padding(tokenizer: Any, module: Any) -> None:
    """Give tokenizer and config one pad token, by which a decoder's head finds a row's end."""
    config = module.config.get_text_config()
    named = getattr(config, "pad_token_id", None)
    if named not in range(len(tokenizer)):
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        config.pad_token_id = tokenizer.pad_token_id
    elif tokenizer.pad_token is None or "SequenceClassification" in type(module).__name__:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(named)


def _decoder_inputs(module: Any) -> Callable[[Tensor], Tensor] | None:
    """How an encoder-decoder shifts tokens right for its decoder. Each family has its own way."""
    if "decoder_input_ids" not in inspect.signature(module.forward).parameters:
        return None
    for method in ("prepare_decoder_input_ids_from_labels", "_shift_right"):
        if shift := getattr(module, method, None):
            return cast(Callable[[Tensor], Tensor], shift)
    if shift := getattr(inspect.getmodule(module), "shift_tokens_right", None):
        _, *fields = inspect.signature(shift).parameters
        return partial(shift, **{field: getattr(module.config, field) for field in fields})
    start = getattr(module.config, "decoder_start_token_id", None) or 0
    return lambda ids: functional.pad(ids[:, :-1], (1, 0), value=start)


def _example_tokens(config: Any, decoder_inputs: Callable[[Tensor], Tensor] | None) -> Batch:
    text_config = config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None) or _EXAMPLE_TOKENS
    shape = (2, min(_EXAMPLE_TOKENS, max(positions // 2, 2)))
    ids = torch.randint(text_config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if decoder_inputs:
        if isinstance(end := getattr(config, "eos_token_id", None), int):
            # A classification head reads the decoder at the one end token of each row.
            ids[ids == end] = (end + 1) % text_config.vocab_size
            ids[:, -1] = end
        inputs["decoder_input_ids"] = decoder_inputs(ids)
    return Batch((), inputs)
