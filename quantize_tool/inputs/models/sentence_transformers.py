"""Make a model give what sentence-transformers' `encode` or `predict` gives.

Each setting is followed, known to leave the result alone, or refused by name.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.sentence_head import (
    ACTIVATIONS,
    POOLINGS,
    Dense,
    HeadNorm,
    Normalize,
    SentenceHead,
)
from quantize_tool.inputs.models.sentence_settings import (
    CROSS_ENCODER,
    ENCODER,
    SentenceSettings,
    SentenceStep,
)
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.support.errors import InputError

#: By the kind of model: the transformer's task, the output that is read, and its name afterwards.
_TASKS = {
    ENCODER: ("feature-extraction", "last_hidden_state", "token_embeddings"),
    CROSS_ENCODER: ("sequence-classification", "logits", "scores"),
}
_TOKENIZER_FIELDS = ("model_max_length", "padding_side", "truncation_side")
_LOADER_OPTIONS = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_fast")
#: The transformer's groups of options, under their old and new names, and the keys that we accept.
_GROUPS = {
    **dict.fromkeys(("tokenizer_args", "processor_kwargs"), (*_LOADER_OPTIONS, *_TOKENIZER_FIELDS)),
    **dict.fromkeys(("model_args", "model_kwargs"), (*_LOADER_OPTIONS, "add_pooling_layer")),
    **dict.fromkeys(("config_args", "config_kwargs"), _LOADER_OPTIONS),
}
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "processing_kwargs", "unpad_inputs", "backend", *_GROUPS),
    *("query_length", "document_length"),  # Only `encode_query` and `encode_document` read them.
)
_ON_THE_EMBEDDING = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class UnsupportedSetting(InputError):
    def __init__(self, setting: str, value: object) -> None:
        super().__init__(
            f"The sentence-transformers setting {ascii(setting)[1:-1]} = {value!a} is not "
            "supported, and without it the file would not give what the model gives. Convert an "
            "nn.Module of your own that takes input_ids and attention_mask and returns the result; "
            "or, for the transformer alone, a copy of the folder without modules.json."
        )


def check_supported(settings: SentenceSettings) -> None:
    if settings.kind not in _TASKS:
        raise UnsupportedSetting("model_type", settings.kind)
    first, *rest = settings.steps
    if first.kind != "Transformer":
        raise UnsupportedSetting("modules[0]", first.kind)
    _check_transformer(first.config, *_TASKS[settings.kind])
    for at, step in enumerate(rest, 1):
        if settings.kind == CROSS_ENCODER or (step.kind == "Pooling") != (at == 1):
            raise UnsupportedSetting(f"modules[{at}]", step.kind)
        if at > 1:
            _layer(step, at)
        elif not set(step.poolings) <= POOLINGS.keys():
            raise UnsupportedSetting("pooling_mode", step.poolings)
    _activation("activation_fn", settings.config.get("activation_fn") or "torch.nn.Identity")


def _check_transformer(config: Mapping[str, Any], task: str, output: str, name: str) -> None:
    text = {"text": {"method": "forward", "method_output_name": output}}
    fixed = {"transformer_task": task, "modality_config": text, "module_output_name": name}
    _check_keys("", config, _TRANSFORMER_KEYS, fixed)
    for group, known in _GROUPS.items():
        _check_keys(f"{group}.", config.get(group) or {}, known, {})
    call = _call_options(config)
    if call.get("truncation") == "longest_first":
        del call["truncation"]
    known = ("max_length", "padding", "pad_to_multiple_of", "return_tensors")
    _check_keys("processing_kwargs.", call, known, {"truncation": True, "add_special_tokens": True})


def _check_keys(
    prefix: str, config: Mapping[str, Any], known: Collection[str], fixed: Mapping[str, Any]
) -> None:
    """Refuse any setting but the `known` keys, and the `fixed` ones at that value."""
    for key, value in config.items():
        if key not in known and value is not None and value != fixed.get(key):
            raise UnsupportedSetting(prefix + key, value)


def _call_options(transformer: Mapping[str, Any]) -> dict[str, Any]:
    """What the library passes to each call of the tokenizer."""
    groups = transformer.get("processing_kwargs") or {}
    return {**groups.get("text", {}), **groups.get("common", {})}


def _layer(step: SentenceStep, at: int) -> nn.Module:
    config, layer = step.config, nn.Module()
    known = ("in_features", "out_features", "bias", "activation_function", "dimension", "dropout")
    match step.kind:
        case "Dense":
            name = config.get("activation_function", "torch.nn.Tanh")
            sizes = config["in_features"], config["out_features"], config.get("bias", True)
            layer = Dense(nn.Linear(*sizes), _activation("activation_function", name))
        case "LayerNorm":
            layer = HeadNorm(config["dimension"])
        case "Normalize" | "Dropout":
            layer = Normalize() if step.kind == "Normalize" else nn.Identity()
        case _:
            raise UnsupportedSetting(f"modules[{at}]", step.kind)
    _check_keys(f"{step.kind}.", config, known, {**_ON_THE_EMBEDDING, "use_residual": False})
    layer.load_state_dict(step.weights)
    return layer


def _activation(setting: str, name: str) -> nn.Module:
    build = ACTIVATIONS.get(name.rpartition(".")[2])
    if build is None or not name.startswith("torch.nn."):
        raise UnsupportedSetting(setting, name)
    return build()


def with_settings(
    loaded: LoadedModel, settings: SentenceSettings | None, notify: Notify
) -> LoadedModel:
    """The model following settings that `check_supported` passed. Changes tokenizer and config."""
    config: Any = loaded.module.config
    if settings is None or settings.kind == CROSS_ENCODER:
        loaded = replace(loaded, score_activation=_score_activation(loaded.module, settings))
    if settings is None:
        return loaded
    if loaded.tokenizer is not None:
        _configure(loaded.tokenizer, settings.steps[0].config, config)
    prompts = settings.config.get("prompts") or {}
    if prompt := prompts.get(settings.config.get("default_prompt_name")) or "":
        notify(
            f"The model's prompt {prompt!a} is put before each text that lacks it. Do the same "
            "when you tokenize texts for the file."
        )
    loaded = replace(loaded, sentence_settings=settings, prompt=prompt)
    if settings.kind == CROSS_ENCODER or len(settings.steps) == 1:
        return loaded
    _, pooling, *rest = settings.steps
    skipped = 0
    if not pooling.config.get("include_prompt", True):
        skipped = _prompt_length(loaded.tokenizer, prompt) if prompt else 0
        if others := [name for name, text in prompts.items() if text and text != prompt]:
            notify(
                f"The model pools without its prompt, and the file is made for the default one. "
                f"With the prompt {others[0]!a}, pool last_hidden_state yourself."
            )
    layers = [_layer(step, at) for at, step in enumerate(rest, 2)]
    head = SentenceHead(pooling.poolings, layers, skipped, settings.config.get("truncate_dim"))
    return replace(loaded, sentence_head=head.eval(), task_hint="embedding")


def _score_activation(module: Any, settings: SentenceSettings | None) -> str | None:
    """A cross-encoder's activation. It also goes into the config, where all releases look."""
    if not type(module).__name__.endswith("ForSequenceClassification"):
        return None
    config = module.config
    in_config = getattr(config, "sentence_transformers", None) or {}
    name = (
        (settings and settings.config.get("activation_fn"))
        or in_config.get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or (settings and config.num_labels == 1 and "torch.nn.Sigmoid")
    )
    if not name:
        return None
    config.sentence_transformers = in_config | {"activation_fn": name}
    activation = _activation("activation_fn", name)
    return None if isinstance(activation, nn.Identity) else type(activation).__name__


def _configure(tokenizer: Any, transformer: Mapping[str, Any], config: Any) -> None:
    positions = getattr(config, "max_position_embeddings", -1)
    limit = min(tokenizer.model_max_length, positions if positions > 0 else float("inf"))
    fields = {"model_max_length": transformer.get("max_seq_length") or limit}
    fields |= transformer.get("tokenizer_args") or transformer.get("processor_kwargs") or {}
    if length := _call_options(transformer).get("max_length"):
        fields["model_max_length"] = length
    for name in fields.keys() & _TOKENIZER_FIELDS:
        # The second is what a saved tokenizer is built from.
        setattr(tokenizer, name, fields[name])
        tokenizer.init_kwargs[name] = fields[name]
    if transformer.get("do_lower_case"):
        normalizers, core = import_library("tokenizers").normalizers, tokenizer.backend_tokenizer
        others = [core.normalizer] if core.normalizer else []
        core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def _prompt_length(tokenizer: Any, prompt: str) -> int:
    """The prompt's tokens, with those that open a text and without the one that ends it."""
    if tokenizer is None:
        raise InputError("include_prompt = False needs the model's tokenizer. Save it beside it.")
    ids = tokenizer(prompt, truncation=True)["input_ids"]
    return len(ids) - int(ids[-1] in tokenizer.all_special_ids)
