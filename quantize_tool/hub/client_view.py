"""The inputs and outputs that transformers.js and Optimum expect, and a model given them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantize_tool import inputs
from quantize_tool.capture.capture import Capture, capture
from quantize_tool.capture.signature import Bound, Feed
from quantize_tool.capture.structure import fill_tensors
from quantize_tool.graph.entry_point import EntryPoint
from quantize_tool.hub import sentence_embedding
from quantize_tool.inputs.models.generating import what_it_writes
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

#: By a model's main input, the others that the clients' pipelines can fill.
_COMPANIONS = {
    "input_ids": ("attention_mask", "token_type_ids"),
    "pixel_values": ("pixel_mask",),
    "input_values": ("attention_mask",),
    "input_features": ("attention_mask",),
}


def refusal(cause: str, fix: str = "Leave it out to get the ONNX file alone.") -> InputError:
    return InputError(f"{Option('save_pretrained')} cannot be used: {cause}. {fix}")


def check_kind(module: Any) -> None:
    """Refuse a model that the clients cannot run."""
    kind = type(module).__name__
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__}
    if ("transformers", "PreTrainedModel") not in bases:
        raise refusal(
            f"{kind} is not a Hugging Face model, so it has no config to save",
            "Give hf:NAME or a Hugging Face folder, or leave it out to get the ONNX file alone.",
        )
    has_decoder = module.config.is_encoder_decoder and module.main_input_name != "pixel_values"
    if has_decoder and not module.can_generate():
        raise refusal(f"{kind} has a decoder that does not generate, which the clients cannot run")
    if module.can_generate() and not what_it_writes(module):
        raise refusal(f"{kind} generates from {module.main_input_name}, not from text or speech")
    if module.main_input_name not in _COMPANIONS:
        raise refusal(f"the clients have no pipeline for the input {module.main_input_name}")
    if not module.config.return_dict:
        raise refusal(
            "the model's outputs have no names", f"Add {Option('model_arg', 'return_dict=True')}."
        )


def check_free_length(shapes: Mapping[str, Sequence[int | str]]) -> None:
    """Refuse a fixed length, since the clients pad a batch to its longest row and no further."""
    for name in ("input_ids", "input_values"):
        shape = shapes.get(name, ())
        if len(shape) == 2 and isinstance(shape[1], int):
            raise refusal(
                f"the model converts only with {name} of length {shape[1]}, and the clients pass "
                "any length"
            )


def shapes_of(captured: Capture) -> dict[str, list[int | str]]:
    return {
        spec.name: ["any" if axis in spec.dynamic else size for axis, size in enumerate(spec.shape)]
        for spec in captured.interface.inputs
    }


def client_view(
    loaded: inputs.LoadedModel, converted: Capture, metadata: Mapping[str, Any]
) -> EntryPoint | None:
    """The model as the clients call it, or None if it was converted so. A new head is in float."""
    module = sentence_embedding.as_saved(loaded.module, metadata, converted.saved_names)
    new_head = None if hasattr(module, sentence_embedding.METADATA_KEY) else loaded.sentence_head
    if new_head:
        module = sentence_embedding.with_head(module, new_head)
    example = _client_example(loaded, converted)
    types = {spec.name: getattr(torch, spec.dtype) for spec in converted.interface.inputs}
    if not new_head and types == {name: x.dtype for name, x in example.items()}:
        return None
    signature = converted.interface.signature
    arguments = fill_tensors(signature.arguments, example) | example
    ordered = [name for name in signature.forward.parameters if name in arguments]
    call = Bound({name: arguments[name] for name in ordered} | arguments)
    captured, state = capture(module, call, trainable=False)
    new = [f"{sentence_embedding.METADATA_KEY}."] if new_head else []
    return EntryPoint.of(captured, state, captured.interface.signature.feed(call), *new)


def check_inputs(loaded: inputs.LoadedModel, converted: Capture, *more: str) -> None:
    """Refuse a model that was converted for inputs which the clients do not fill."""
    main, names = str(loaded.module.main_input_name), [s.name for s in converted.interface.inputs]
    filled = [main, *_COMPANIONS[main], *more]
    if main not in names or set(names) - set(filled):
        raise refusal(
            f"the model was converted for the inputs ({', '.join(names)}), and the clients pass "
            f"({', '.join(filled)})"
        )


def _client_example(loaded: inputs.LoadedModel, converted: Capture) -> Feed:
    main = str(loaded.module.main_input_name)
    specs = {spec.name: spec for spec in converted.interface.inputs}
    check_inputs(loaded, converted)
    generator = torch.Generator().manual_seed(0)
    example = {
        name: replace(spec, shape=(2, *spec.shape[1:])).sample(generator)
        for name, spec in specs.items()
    }
    example = {name: x if name == main else x.long() for name, x in example.items()}
    if main != "input_ids":
        return example
    ids = example[main] = example[main].long()
    parameters = converted.interface.signature.forward.parameters
    # With padding and a second segment, so that validation sees both inputs at work.
    if "attention_mask" in parameters:
        example["attention_mask"] = torch.ones_like(ids)
        example["attention_mask"][1, ..., -1] = 0
    if "token_type_ids" in parameters and _tells_segments_apart(loaded.module, loaded.tokenizer):
        example["token_type_ids"] = torch.zeros_like(ids)
        example["token_type_ids"][..., ids.shape[-1] // 2 :] = 1
    return example


def _tells_segments_apart(module: nn.Module, tokenizer: Any) -> bool:
    """Whether the model needs token_type_ids, without which a pair of texts would read as one."""
    has_segments = (getattr(module.config, "type_vocab_size", 0) or 0) > 1
    return has_segments and (tokenizer is None or "token_type_ids" in tokenizer.model_input_names)
