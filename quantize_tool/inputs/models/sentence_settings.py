"""A sentence-transformers model's settings as data: taken from its object, and given as files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from quantize_tool.inputs.models.sentence_head import POOLINGS

ENCODER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
_LIBRARY = "sentence_transformers"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
#: Older configs have one switch for each pooling.
_SWITCHES = {name: f"pooling_mode_{name}" for name in POOLINGS} | {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
}
WITH_WEIGHTS = ("Dense", "LayerNorm")


@dataclass(frozen=True)
class SentenceStep:
    #: The bare name of one of the library's classes, or the full name of any other.
    kind: str
    config: dict[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def poolings(self) -> list[str]:
        switched_on = [name for name, switch in _SWITCHES.items() if self.config.get(switch)]
        chosen = self.config.get("pooling_mode") or switched_on or "mean"
        return [chosen] if isinstance(chosen, str) else list(chosen)


@dataclass(frozen=True)
class SentenceSettings:
    #: What config_sentence_transformers.json holds.
    config: dict[str, Any] = field(default_factory=dict)
    steps: tuple[SentenceStep, ...] = (SentenceStep("Transformer"), SentenceStep("Pooling"))
    #: Those that were read.
    files: tuple[Path, ...] = ()

    @property
    def kind(self) -> str:
        return str(self.config.get("model_type", ENCODER))

    def as_files(self, width: int, length: int | None) -> dict[str, bytes]:
        """The files, in the oldest form, which all releases read. `width` is a token state's."""
        first, *rest = self.steps
        kept = ("do_lower_case", "query_length", "document_length")
        transformer = {key: first.config[key] for key in kept if first.config.get(key)}
        if self.kind == CROSS_ENCODER:
            transformer["transformer_task"] = "sequence-classification"
        files: dict[str, Any] = {TRANSFORMER_FILES[0]: {"max_seq_length": length} | transformer}
        if self.config:
            files[MODEL_FILE] = self.config
        listed = [("Transformer", "")]
        for step in (step for step in rest if step.kind != "Dropout"):
            listed.append((step.kind, path := f"{len(listed)}_{step.kind}"))
            if step.kind == "Pooling":
                files[f"{path}/config.json"] = _pooling_config(step, width)
            elif step.kind in WITH_WEIGHTS:
                config = {k: v for k, v in step.config.items() if not k.startswith("module_")}
                files[f"{path}/config.json"] = config
                weights = {name: x.float().contiguous() for name, x in step.weights.items()}
                files[f"{path}/model.safetensors"] = safetensors.torch.save(weights)
        files["modules.json"] = [
            {"idx": at, "name": str(at), "path": path, "type": f"{_LIBRARY}.models.{kind}"}
            for at, (kind, path) in enumerate(listed)
        ]
        return {
            name: each if isinstance(each, bytes) else f"{json.dumps(each, indent=2)}\n".encode()
            for name, each in files.items()
        }


def _pooling_config(step: SentenceStep, width: int) -> dict[str, Any]:
    config: dict[str, Any] = {"word_embedding_dimension": width}
    if step.poolings == [name for name in POOLINGS if name in step.poolings]:
        config |= {switch: name in step.poolings for name, switch in _SWITCHES.items()}
    else:  # The switches cannot give an order.
        config["pooling_mode"] = step.poolings
    return config if step.config.get("include_prompt", True) else config | {"include_prompt": False}


def settings_of(model: Any) -> SentenceSettings:
    """The settings of the library's own object, which may have changed since it was loaded."""
    steps = []
    for module in model:
        kind = kind_of(_class_name(module))
        config = module.get_config_dict() if hasattr(module, "get_config_dict") else {}
        if kind == "Transformer":
            config |= {key: getattr(module, key) for key in ("max_seq_length", "do_lower_case")}
        if kind == "Dense":
            config["activation_function"] = _activation_name(module.activation_function)
        state = module.state_dict() if kind in WITH_WEIGHTS else {}
        weights = {name: x.cpu().clone() for name, x in state.items()}
        steps.append(SentenceStep(kind, config, weights))
    names = ("model_type", "prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name")
    config = {name: value for name in names if (value := getattr(model, name, None)) is not None}
    if hasattr(model, "activation_fn"):
        config["activation_fn"] = _activation_name(model.activation_fn)
    return SentenceSettings(config, tuple(steps))


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _activation_name(activation: Any) -> str:
    """The class name. A function, or a layer with arguments, gets a name that no table has."""
    is_plain = repr(activation).endswith(("()", "(approximate='none')", "(inplace=True)"))
    return _class_name(activation) if is_plain else repr(activation)


def kind_of(class_name: str) -> str:
    """A step's kind: for the library's classes the bare name, which stays when they move."""
    return class_name.rpartition(".")[2] if class_name.startswith(f"{_LIBRARY}.") else class_name
