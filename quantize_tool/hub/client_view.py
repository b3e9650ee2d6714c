"""The inputs and outputs that transformers.js and Optimum expect, and a model given them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool import inputs
from quantize_tool.capture.capture import Capture, capture
from quantize_tool.capture.signature import Bound, Feed
from quantize_tool.capture.structure import fill_tensors
from quantize_tool.graph.kept_ranges import keep_ranges, kept_ranges
from quantize_tool.graph.model import QuantizedModel, copy_state
from quantize_tool.hub import sentence_embedding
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
    """Refuse a model that the clients cannot run from one file without a key-value cache."""
    kind = type(module).__name__
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__}
    if ("transformers", "PreTrainedModel") not in bases:
        raise refusal(
            f"{kind} is not a Hugging Face model, so it has no config to save",
            "Give hf:NAME or a Hugging Face folder, or leave it out to get the ONNX file alone.",
        )
    if module.config.is_encoder_decoder and module.main_input_name != "pixel_values":
        raise refusal(f"the clients want the encoder and the decoder of {kind} as separate files")
    if module.can_generate():
        raise refusal(
            f"the clients generate from {kind} with a key-value cache, which the file does not have"
        )
    if module.main_input_name not in _COMPANIONS:
        raise refusal(f"the clients have no pipeline for the input {module.main_input_name}")
    if kind.endswith("ForCTC"):
        raise refusal(f"{kind} has no tokenizer of the kind that transformers.js reads")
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


@dataclass(frozen=True)
class ClientView:
    """The float model, captured as the clients call it."""

    captured: Capture
    state: dict[str, Tensor]
    example: Feed

    @classmethod
    def if_needed(
        cls, loaded: inputs.LoadedModel, converted: Capture, metadata: Mapping[str, Any]
    ) -> "ClientView | None":
        """The view, or None if the converted model already takes and gives what clients expect."""
        module = sentence_embedding.as_saved(loaded.module, metadata, converted.saved_names)
        new_head = (
            None if hasattr(module, sentence_embedding.METADATA_KEY) else loaded.sentence_head
        )
        if new_head:
            module = sentence_embedding.with_head(module, new_head)
        example = _client_example(loaded, converted)
        types = {spec.name: getattr(torch, spec.dtype) for spec in converted.interface.inputs}
        if not new_head and types == {name: x.dtype for name, x in example.items()}:
            return None
        arguments = fill_tensors(converted.interface.signature.arguments, example) | example
        ordered = [
            name for name in converted.interface.signature.forward.parameters if name in arguments
        ]
        call = Bound({name: arguments[name] for name in ordered} | arguments)
        captured, state = capture(module, call, trainable=False)
        return cls(captured, state, captured.interface.signature.feed(call))

    def given_to(self, model: QuantizedModel) -> QuantizedModel:
        """The same weights and quantizers behind this interface. A new head stays in float."""
        before = model.quantization
        plan = {name: config for name, config in before.plan.items() if name in self.captured.sites}
        adapted = QuantizedModel(
            self.captured, copy_state(self.state), plan, before.arithmetic
        ).eval()
        missing, _ = adapted.load_state_dict(model.state_dict(), strict=False)
        is_new = f"{sentence_embedding.METADATA_KEY}."
        if unknown := [name for name in missing if not name.startswith(is_new)]:
            raise InputError(
                f"The converted model has no {unknown[0]}. Give the model that it was made from."
            )
        for name in adapted.quantization.quantized_sites:
            quantizer = adapted.quantization.weight_quantizer(name)
            quantizer.tracking = before.weight_quantizer(name).tracking
        adapted.quantization.metadata = before.metadata
        keep_ranges(adapted, kept_ranges(model))
        return adapted


def _client_example(loaded: inputs.LoadedModel, converted: Capture) -> Feed:
    main = str(loaded.module.main_input_name)
    specs = {spec.name: spec for spec in converted.interface.inputs}
    if main not in specs or specs.keys() - {main, *_COMPANIONS[main]}:
        raise refusal(
            f"the model was converted for the inputs ({', '.join(specs)}), and the clients pass "
            f"({', '.join([main, *_COMPANIONS[main]])})"
        )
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
