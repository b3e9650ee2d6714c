"""Models named hf:NAME, and folders written by `save_pretrained`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantize_tool.inputs.file_kinds import file_kind
from quantize_tool.inputs.libraries import DOWNLOAD_FIX, import_library
from quantize_tool.inputs.messages import TRUST_FIX, Notify, elide, explained
from quantize_tool.inputs.models.hugging_face_inputs import describe_inputs
from quantize_tool.inputs.models.sentence_head import SentenceHead
from quantize_tool.inputs.models.sentence_transformers import SentenceTransformerFiles
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.support.errors import InputError

_PROBLEM_TYPES = {
    "single_label_classification": "classes",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


def load_hugging_face(
    name: str, arguments: Mapping[str, Any], *, pretrained: bool, trust: bool, notify: Notify
) -> LoadedModel:
    """`arguments` override fields of the model's config."""
    transformers = import_library("transformers")
    folder = Path(name)
    files = tuple(file for file in folder.iterdir() if file.is_file()) if folder.is_dir() else ()
    if pretrained:
        for file in files:
            if file.suffix == ".safetensors":
                file_kind(file)  # Explains a Git LFS pointer better than transformers does.
    fix = "Check that it holds the config and all the weights." if files else DOWNLOAD_FIX
    with _quiet(transformers), explained(f"Cannot load {name}", fix):
        config = _read_config(transformers, name, arguments, trust)
        sentence_files = SentenceTransformerFiles(name, notify)
        if (head := sentence_files.head()) is not None:
            # Its config may still name the head that the encoder was pretrained with.
            config.architectures = [
                each for each in config.architectures or [] if "For" not in each
            ]
        model_class, options = _model_class(transformers, config, trust)
        if pretrained:
            if getattr(config, "dtype", None) not in (None, torch.float32):
                notify(f"Converted {str(config.dtype).removeprefix('torch.')} weights to float32.")
            module, report = model_class.from_pretrained(
                name,
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # Refused below, with the names.
                **options,
            )
            _check_complete(name, report, notify)
        else:
            build = getattr(model_class, "from_config", model_class)
            module = build(config, **options)
        loaded = _described(module, name, head, sentence_files, trust, notify)
        return replace(loaded, files=tuple(dict.fromkeys((*files, *sentence_files.read))))


def describe_hugging_face(module: Any, notify: Notify, processor: Any = None) -> LoadedModel:
    """A model in memory, with the files of wherever it was loaded from. Its config is changed."""
    name = module.config.name_or_path
    module.config.use_cache = False
    with _quiet(import_library("transformers")), explained(f"Cannot read {name}", DOWNLOAD_FIX):
        sentence_files = SentenceTransformerFiles(name, notify)
        head = None
        if name and "For" not in type(module).__name__:
            with suppress(OSError):  # The folder that it came from may be gone.
                head = sentence_files.head()
        return _described(module, name, head, sentence_files, False, notify, processor)


def _described(
    module: Any,
    name: str,
    head: SentenceHead | None,
    sentence_files: SentenceTransformerFiles,
    trust: bool,
    notify: Notify,
    processor: Any = None,
) -> LoadedModel:
    loaded = LoadedModel(
        module,
        class_names=_class_names(module.config),
        task_hint="embedding" if head else _task_hint(module),
        sentence_head=head and head.eval(),
    )
    loaded = describe_inputs(loaded, name, processor, trust=trust, notify=notify)
    if head and loaded.tokenizer is not None:
        sentence_files.configure(loaded.tokenizer)
    return loaded


def _read_config(transformers: Any, name: str, arguments: Mapping[str, Any], trust: bool) -> Any:
    fields, _ = transformers.PretrainedConfig.get_config_dict(name)
    if fields.get("quantization_config"):
        raise InputError(f"{name} is already quantized. Use its float original.")
    has_own_code = (
        "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING
    )
    if not trust and (has_own_code or _names_remote_kernel(fields)):
        raise InputError(f"{name} comes with code of its own, which would be run. {TRUST_FIX}")
    config, unused = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=trust, return_unused_kwargs=True, **arguments
    )
    if unknown := [key for key in arguments if key in unused]:
        raise InputError(f"The config of {name} has no field {elide(unknown)}. Check --model-arg.")
    # A key-value cache is an output that no export can hold.
    config.use_cache = False
    return config


def _names_remote_kernel(fields: Mapping[str, Any]) -> bool:
    """transformers downloads and imports an implementation given as `owner/repository`."""
    return any(
        ("implementation" in key and "/" in str(value))
        or (isinstance(value, Mapping) and _names_remote_kernel(value))
        for key, value in fields.items()
    )


def _model_class(transformers: Any, config: Any, trust: bool) -> tuple[Any, dict[str, bool]]:
    """The class that the weights were saved from, so that the head is the trained one."""
    architectures = config.architectures or []
    for architecture in architectures:
        found = getattr(transformers, architecture, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found, {}
    auto_classes = (
        auto_class
        for auto_class, target in getattr(config, "auto_map", {}).items()
        if auto_class.startswith("AutoModel") and str(target).rpartition(".")[2] in architectures
    )
    return getattr(transformers, next(auto_classes, "AutoModel")), {"trust_remote_code": trust}


def _check_complete(name: str, report: Mapping[str, Any], notify: Notify) -> None:
    misshapen = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    if missing := sorted([*report["missing_keys"], *misshapen]):
        raise InputError(
            f"{name} has no weights that fit {elide(missing)}, which would stay random. Check "
            "'architectures' in its config.json, and any --model-arg."
        )
    if unused := sorted(report["unexpected_keys"]):
        notify(f"Left out {len(unused)} tensor(s) that the model does not use: {elide(unused)}.")


def _task_hint(module: Any) -> str | None:
    head, config = type(module).__name__, module.config
    if head.endswith(("ForCausalLM", "LMHeadModel")):
        return "language-model"
    if head.endswith("ForSemanticSegmentation"):
        return "segmentation"
    if not head.endswith("Classification"):
        return None
    # A single output without a stated problem may be a score or the logit of a yes.
    stated = _PROBLEM_TYPES.get(getattr(config, "problem_type", None) or "")
    return stated or ("classes" if config.num_labels > 1 else None)


def _class_names(config: Any) -> list[str] | None:
    labels = getattr(config, "id2label", None) or {}
    names = [str(labels.get(index, f"LABEL_{index}")) for index in range(len(labels))]
    return None if all(name.startswith("LABEL_") for name in names) else names


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """What its log and progress bars would say is reported through `notify` or as an error."""
    log = transformers.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()
