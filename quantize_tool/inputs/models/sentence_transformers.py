"""The files that sentence-transformers saves beside a model, read as data only.

modules.json names classes to import. Here a name only selects one of our own layers.
"""

import copy
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from quantize_tool.inputs.file_kinds import file_kind
from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.sentence_head import POOLINGS, Dense, Normalize, SentenceHead
from quantize_tool.inputs.tensor_files import read_tensor_file
from quantize_tool.support.errors import InputError

_LIBRARY = "sentence_transformers"
#: Older configs have one switch for each pooling.
_SWITCHES = {name: f"pooling_mode_{name}" for name in POOLINGS} | {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
}
_ACTIVATIONS = {
    layer.__name__: layer for layer in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}


class _Unsupported(Exception):
    """A step that we have no layer for."""


class SentenceTransformerFiles:
    """`name` is a folder or a repository on the hub."""

    def __init__(self, name: str, notify: Notify) -> None:
        self._name, self._notify = name, notify
        self.read: list[Path] = []

    def head(self) -> SentenceHead | None:
        """None for a model that is no sentence encoder."""
        steps = (self._json("", "modules.json") or [])[1:]
        if not steps:
            return None
        try:
            if _kind(steps[0]) != "Pooling":
                raise _Unsupported(steps[0]["type"])
            return SentenceHead(self._poolings(steps[0]), [self._layer(each) for each in steps[1:]])
        except _Unsupported as step:
            self._notify(
                f"{self._name} uses {str(step)!a} after its transformer, which is not supported, "
                "so its own pooling is left out."
            )
            return None

    def configure(self, tokenizer: Any) -> None:
        """Give the tokenizer the length and the case that the encoder was trained with."""
        settings = self._json("", "sentence_bert_config.json") or {}
        tokenizer.model_max_length = settings.get("max_seq_length") or tokenizer.model_max_length
        if settings.get("do_lower_case"):
            normalizers, core = (
                import_library("tokenizers").normalizers,
                tokenizer.backend_tokenizer,
            )
            others = [core.normalizer] if core.normalizer else []
            core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        prompts = self._json("", "config_sentence_transformers.json") or {}
        if prompt := prompts.get("prompts", {}).get(prompts.get("default_prompt_name")):
            self._notify(f"{self._name} expects {prompt!a} before each text. Put it in your data.")

    def describing(self, head: SentenceHead, width: int, length: int | None) -> dict[str, Any]:
        """The files that state `head`, as JSON values or as bytes, with this model's prompts."""
        steps = [("Transformer", ""), ("Pooling", "1_Pooling")]
        files: dict[str, Any] = {}
        pooling: dict[str, Any] = {"word_embedding_dimension": width}
        if list(head.poolings) == [name for name in POOLINGS if name in head.poolings]:
            pooling |= {switch: name in head.poolings for name, switch in _SWITCHES.items()}
        else:  # The switches, which every release reads, cannot give an order.
            pooling["pooling_mode"] = list(head.poolings)
        for layer in head.layers:
            if isinstance(layer, Dense | Normalize):
                kind = type(layer).__name__
                steps.append((kind, f"{len(steps)}_{kind}"))
            if isinstance(layer, Dense):
                files |= _dense_files(layer, steps[-1][1])
        encoder = self._if_present("", "sentence_bert_config.json")
        if self._if_present("1_Pooling", "config.json").get("include_prompt") is False:
            pooling["include_prompt"] = False
        if prompts := self._if_present("", "config_sentence_transformers.json"):
            files["config_sentence_transformers.json"] = prompts
        return files | {
            "modules.json": [
                {"idx": at, "name": str(at), "path": path, "type": f"{_LIBRARY}.models.{kind}"}
                for at, (kind, path) in enumerate(steps)
            ],
            "1_Pooling/config.json": pooling,
            "sentence_bert_config.json": {
                "max_seq_length": length,
                "do_lower_case": bool(encoder.get("do_lower_case")),
            },
        }

    def _if_present(self, folder: str, name: str) -> dict[str, Any]:
        """A model in memory may have no folder, or one that is gone."""
        with suppress(OSError):
            return (self._name and self._json(folder, name)) or {}
        return {}

    def _poolings(self, step: dict[str, Any]) -> list[str]:
        names = _pooling_names(self._config(step))
        if unknown := [name for name in names if name not in POOLINGS]:
            raise _Unsupported(unknown[0])
        return names

    def _layer(self, step: dict[str, Any]) -> nn.Module:
        if _kind(step) == "Normalize":
            return Normalize()
        if _kind(step) == "Dropout":
            return nn.Identity()
        if _kind(step) != "Dense":
            raise _Unsupported(step["type"])
        config = self._config(step)
        activation = config.get("activation_function", "torch.nn.Tanh")
        build = _ACTIVATIONS.get(activation.rpartition(".")[2])
        if build is None or not activation.startswith("torch.nn."):
            raise _Unsupported(activation)
        if config.get("use_residual"):
            raise _Unsupported("use_residual")
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        dense = Dense(linear, build())
        file = self._file(step["path"], "model.safetensors")
        file = file or self._file(step["path"], "pytorch_model.bin")
        if file is None:
            raise self._incomplete(step, "weights")
        saved = read_tensor_file(file, file_kind(file), trust=False, notify=self._notify)
        dense.load_state_dict(saved.value)
        return dense

    def _config(self, step: dict[str, Any]) -> dict[str, Any]:
        config: dict[str, Any] | None = self._json(step["path"], "config.json")
        if config is None:
            raise self._incomplete(step, "config.json")
        return config

    def _incomplete(self, step: dict[str, Any], what: str) -> InputError:
        return InputError(
            f"{self._name} has no {what} in {step['path']}, which its modules.json lists. Copy "
            "the model's whole folder, with its subfolders."
        )

    def _json(self, folder: str, name: str) -> Any:
        file = self._file(folder, name)
        return file and json.loads(file.read_bytes())

    def _file(self, folder: str, name: str) -> Path | None:
        if not re.fullmatch(r"[\w-]*", folder):
            raise InputError(
                f"modules.json of {self._name} points to {folder!a}, which is not one of its own "
                "subfolders. Save the model again."
            )
        found = import_library("transformers").utils.cached_file(
            self._name,
            name,
            subfolder=folder,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        self.read += [Path(found)] if found else []
        return Path(found) if found else None


def _dense_files(dense: Dense, folder: str) -> dict[str, Any]:
    linear, activation = dense.linear, type(dense.activation)
    config = {
        "in_features": linear.in_features,
        "out_features": linear.out_features,
        "bias": linear.bias is not None,
        "activation_function": f"{activation.__module__}.{activation.__name__}",
    }
    weights = safetensors.torch.save(dense.state_dict())
    return {f"{folder}/config.json": config, f"{folder}/model.safetensors": weights}


def _kind(step: dict[str, Any]) -> str | None:
    """The class's own name, which stays when the library moves it between its modules."""
    library, *path = str(step["type"]).split(".")
    return path[-1] if library == _LIBRARY and path else None


def head_of(encoder: Any) -> SentenceHead:
    """Of a SentenceTransformer in memory, whose layers may have changed since it was loaded."""
    _, *steps = encoder
    kinds = [type(step).__name__ for step in steps]
    is_known = kinds[:1] == ["Pooling"] and set(kinds[1:]) <= {"Dense", "Normalize", "Dropout"}
    if not is_known or any(getattr(step, "use_residual", False) for step in steps):
        raise InputError(
            f"The encoder's steps after its transformer ({', '.join(kinds)}) are not supported. "
            "Wrap it in a module that takes input_ids and attention_mask and returns the embedding."
        )
    layers = [
        Dense(step.linear, step.activation_function) if kind == "Dense" else Normalize()
        for kind, step in zip(kinds[1:], steps[1:], strict=True)
        if kind != "Dropout"
    ]
    return copy.deepcopy(SentenceHead(_pooling_names(steps[0].get_config_dict()), layers)).eval()


def _pooling_names(config: dict[str, Any]) -> list[str]:
    switched_on = [name for name, switch in _SWITCHES.items() if config.get(switch)]
    chosen = config.get("pooling_mode") or switched_on or "mean"
    return [chosen] if isinstance(chosen, str) else list(chosen)
