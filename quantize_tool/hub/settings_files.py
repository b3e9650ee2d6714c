"""A Hugging Face folder's files other than the ONNX file, by their names in it."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from quantize_tool.inputs.libraries import import_library
from quantize_tool.inputs.options import token_limit
from quantize_tool.support.files import scratch_folder

#: Keys under which transformers records where a model was loaded from.
_LOCATIONS = ("name_or_path", "_file", "cache_dir", "is_local", "local_files_only")
#: The class of a tokenizer that its tokenizer.json alone defines.
PLAIN_TOKENIZER = "PreTrainedTokenizerFast"

Files = dict[str, bytes]


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def config_files(module: Any, metadata: Mapping[str, Any]) -> Files:
    files = _saved(module.config)
    config = _settings(files["config.json"]) | {
        "architectures": [type(module).__name__],
        # Without it, transformers.js looks for model_quantized.onnx in a browser.
        "transformers.js_config": {"dtype": "fp32"},
    }
    if any(
        kind in type(module).__name__ for kind in ("Classification", "Segmentation", "Detection")
    ):
        labels = module.config.id2label
        names = metadata.get("class_names") or ()
        if len(names) == len(labels):
            labels = dict(enumerate(names))
        config["id2label"] = labels
        config["label2id"] = {name: index for index, name in labels.items()}
        if metadata.get("task") == "multilabel":
            config["problem_type"] = "multi_label_classification"
    if config.get("backbone_config"):
        # Optimum needs transformers 4, whose defaults for these clash with such a config.
        config |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
    return files | {"config.json": as_json(config)}


def generation_files(module: Any, files: Files) -> Files:
    """The files, as a model that generates with its cache needs them."""
    cached, rules = {"use_cache": True}, module.generation_config
    # Saving would refuse a config that only draws warnings, as many published ones do.
    settings = _settings(rules.to_json_string(use_diff=True).encode()) | cached
    settings.pop("_from_model_config", None)
    settings.pop("cache_implementation", None)
    config = _settings(files["config.json"]) | cached
    return files | {"config.json": as_json(config), "generation_config.json": as_json(settings)}


def tokenizer_files(tokenizer: Any, module: nn.Module) -> Files:
    files = _saved(copy.deepcopy(tokenizer))
    config = _settings(files["tokenizer_config.json"])
    config["model_max_length"] = token_limit(tokenizer, module)
    # Optimum needs transformers 4, which knows two things only by their earlier names.
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = PLAIN_TOKENIZER
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    # Where it is not stated, transformers.js would drop the spaces before punctuation.
    config["clean_up_tokenization_spaces"] = bool(tokenizer.clean_up_tokenization_spaces)
    if isinstance(tokenizer.chat_template, str):  # Where older clients look for it.
        config["chat_template"] = tokenizer.chat_template
    files["tokenizer_config.json"] = as_json(config)
    if "CTC" in type(tokenizer).__name__:
        files["tokenizer.json"] = _letters_file(tokenizer)
    if "tokenizer.json" in files:
        # The last call's padding and truncation are saved too. Indentation is a third of the file.
        core = json.loads(files["tokenizer.json"]) | {"padding": None, "truncation": None}
        files["tokenizer.json"] = json.dumps(
            core, ensure_ascii=False, separators=(",", ":")
        ).encode()
    return files


def _letters_file(tokenizer: Any) -> bytes:
    """The tokenizer.json that transformers.js needs, and that a CTC tokenizer does not write."""
    library = import_library("tokenizers")
    core = library.Tokenizer(library.models.WordLevel(tokenizer.get_vocab(), tokenizer.unk_token))
    delimiter = getattr(tokenizer, "word_delimiter_token", None) or "|"
    core.decoder = library.decoders.CTC(tokenizer.pad_token, delimiter)
    return str(core.to_str()).encode()


def processor_settings(processor: Any) -> dict[str, Any]:
    """What an image processor or an audio feature extractor saves as preprocessor_config.json."""
    settings = _settings(_saved(processor)["preprocessor_config.json"])
    # It would send the clients after files of the parts that the model does not use.
    settings.pop("processor_class", None)
    return settings


def _saved(part: Any) -> Files:
    with scratch_folder() as folder:
        part.save_pretrained(folder)
        found = (file for file in sorted(folder.rglob("*")) if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def _settings(content: bytes) -> dict[str, Any]:
    def without_locations(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if not key.endswith(_LOCATIONS)}

    settings: dict[str, Any] = json.loads(content, object_hook=without_locations)
    return settings
