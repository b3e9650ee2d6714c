"""Models named hf:NAME, and folders written by `save_pretrained`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantize_tool.inputs.file_kinds import file_kind
from quantize_tool.inputs.libraries import download_fix, import_library
from quantize_tool.inputs.messages import Notify, elide, explained, trust_fix
from quantize_tool.inputs.models import poolers
from quantize_tool.inputs.models.hugging_face_inputs import describe_inputs
from quantize_tool.inputs.models.sentence_files import find_file, read_settings
from quantize_tool.inputs.models.sentence_settings import ENCODER, SentenceSettings
from quantize_tool.inputs.models.sentence_transformers import (
    UnsupportedSetting,
    check_supported,
    with_settings,
)
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_PROBLEM_TYPES = {
    "single_label_classification": "classes",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


def load_hugging_face(
    name: str, arguments: Mapping[str, Any], *, pretrained: bool, trust: bool, notify: Notify
) -> LoadedModel:
    """A model from the hub or a folder. `arguments` override fields of its config."""
    transformers = import_library("transformers")
    folder = Path(name)
    files = tuple(file for file in folder.iterdir() if file.is_file()) if folder.is_dir() else ()
    if pretrained:
        for file in files:
            if file.suffix == ".safetensors":
                file_kind(file)  # Explains a Git LFS pointer better than transformers does.
    fix = "Check that it holds the config and all the weights." if files else download_fix()
    with _quiet(transformers), explained(f"Cannot load {name}", fix):
        settings, refusal = read_settings(name, notify), None
        files += settings.files if settings else ()
        try:
            if settings:
                check_supported(settings)
        except UnsupportedSetting as error:
            if not find_file(name, "", "config.json"):
                raise
            settings, refusal = None, error
        config = _read_config(transformers, name, arguments, trust)
        if settings and settings.kind == ENCODER:
            # The config may still name the head, or the decoder, that it was pretrained with.
            is_t5 = "T5" in (family := type(config).__name__.removesuffix("Config"))
            config.architectures = [f"{family}EncoderModel"] if is_t5 else []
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
            module = _completed(module, name, report, notify)
        else:
            build = getattr(model_class, "from_config", model_class)
            module = build(config, **options)
            with suppress(OSError):  # Many models have no rules of their own for generating.
                if module.can_generate():
                    module.generation_config = transformers.GenerationConfig.from_pretrained(name)
        loaded = replace(_described(module, name, trust, notify), files=tuple(dict.fromkeys(files)))
        try:
            return replace(with_settings(loaded, settings, notify), refusal=refusal)
        except UnsupportedSetting as error:
            return replace(loaded, refusal=error)


def describe_hugging_face(
    module: Any, notify: Notify, processor: Any = None, settings: SentenceSettings | None = None
) -> LoadedModel:
    """A model in memory, with the files of wherever it was loaded from. Its config is changed."""
    name = module.config.name_or_path
    module.config.use_cache = False
    with _quiet(import_library("transformers")), explained(f"Cannot read {name}", download_fix()):
        if settings is None and (settings := _own_settings(module, name, notify)):
            check_supported(settings)
        return with_settings(_described(module, name, False, notify, processor), settings, notify)


def _own_settings(module: Any, name: str, notify: Notify) -> SentenceSettings | None:
    """The folder's sentence settings, or None if its model has since been given another head."""
    with suppress(OSError):  # The folder may be gone.
        if settings := read_settings(name, notify) if name else None:
            is_bare = module.base_model is module and not module.can_generate()
            return settings if is_bare == (settings.kind == ENCODER) else None
    return None


def _described(
    module: Any, name: str, trust: bool, notify: Notify, processor: Any = None
) -> LoadedModel:
    loaded = LoadedModel(
        module, class_names=_class_names(module.config), task_hint=_task_hint(module)
    )
    return describe_inputs(loaded, name, processor, trust=trust, notify=notify)


def _read_config(transformers: Any, name: str, arguments: Mapping[str, Any], trust: bool) -> Any:
    fields, _ = transformers.PretrainedConfig.get_config_dict(name)
    if fields.get("quantization_config"):
        raise InputError(f"{name} is already quantized. Use its float original.")
    has_own_code = (
        "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING
    )
    if not trust and (has_own_code or _names_remote_kernel(fields)):
        raise InputError(f"{name} comes with code of its own, which would be run. {trust_fix()}")
    config, unused = transformers.AutoConfig.from_pretrained(
        name, trust_remote_code=trust, return_unused_kwargs=True, **arguments
    )
    if unknown := [key for key in arguments if key in unused]:
        raise InputError(
            f"The config of {name} has no field {elide(unknown)}. Check {Option('model_arg')}."
        )
    # A key-value cache is an output that no export can hold.
    config.use_cache = False
    return config


def _names_remote_kernel(fields: Mapping[str, Any]) -> bool:
    """Whether a config names an `owner/repository`, which transformers would download and run."""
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


def _completed(module: Any, name: str, report: Mapping[str, Any], notify: Notify) -> Any:
    """The module with no weight left random."""
    missing = list(report["missing_keys"])
    of_pooler = [key for key in missing if key.startswith(poolers.PREFIX)]
    if of_pooler and poolers.has_optional_pooler(module):
        notify(f"Left out pooler_output, as {name} has no weights for it.")
        module = poolers.without_pooler(module)
        missing = [key for key in missing if key not in of_pooler]
    for key in [key for key in missing if key.endswith("masked_spec_embed")]:
        # A speech encoder reads it only in training, in place of the frames that it hides.
        notify(f"{name} has no {key}, so tuning hides no frames.")
        module.get_parameter(key).detach().zero_()
        module.config.apply_spec_augment = False
        missing.remove(key)
    misshapen = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    if missing := sorted([*missing, *misshapen]):
        raise InputError(
            f"{name} has no weights that fit {elide(missing)}, which would stay random. Check "
            f"'architectures' in its config.json, and any {Option('model_arg')}."
        )
    if unused := sorted(report["unexpected_keys"]):
        notify(f"Left out {len(unused)} tensor(s) that the model does not use: {elide(unused)}.")
    return module


def _task_hint(module: Any) -> str | None:
    head, config = type(module).__name__, module.config
    if head.endswith(("ForCausalLM", "LMHeadModel")):
        return "language-model"
    if head.endswith("ForSemanticSegmentation"):
        return "segmentation"
    if head.endswith("ForTokenClassification"):
        return "tagging"
    if "ForQuestionAnswering" in head and module.main_input_name == "input_ids":
        return "question-answering"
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
    """Silence the library's log and bars. What they would say goes to `notify` or into an error."""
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
