"""Choose the reader for a model source, and bring what it returns into one form."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from quantize_tool.inputs import limits
from quantize_tool.inputs.file_kinds import FileKind, file_kind
from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.inputs.models import poolers
from quantize_tool.inputs.models.checkpoint_keys import find_weights
from quantize_tool.inputs.models.definitions import instantiate, load_library_model
from quantize_tool.inputs.models.hugging_face import load_hugging_face
from quantize_tool.inputs.models.programs import load_program
from quantize_tool.inputs.models.source import LoadedModel, ModelSource, names_library_model
from quantize_tool.inputs.models.state_dicts import load_weights
from quantize_tool.inputs.tensor_files import TENSOR_FILE_KINDS, read_tensor_file
from quantize_tool.inputs.user_code import UserObject, import_object, names_python_file
from quantize_tool.support.errors import InputError
from quantize_tool.support.modules import refuse_torchscript, unwrapped
from quantize_tool.support.options import Option


def load_model(source: ModelSource, *, trust: bool, notify: Notify) -> LoadedModel:
    loaded = _usable(source, trust, notify)
    if loaded.refusal:
        raise loaded.refusal
    return poolers.without_idle_pooler(loaded, notify)


def _usable(source: ModelSource, trust: bool, notify: Notify) -> LoadedModel:
    loaded = _read(source, trust, notify)
    if not loaded.is_program:
        with explained(f"{source.path} is not a usable model", "Save it again."):
            loaded.module = _prepared(loaded.module, source.path, notify)
            _check_finite(loaded.module, source.path)
    return loaded


def build_architecture(source: ModelSource, *, trust: bool, notify: Notify) -> LoadedModel:
    """The model for a checkpoint: with any weights, so its file may be gone, and any pooler."""
    if source.definition is None:
        return _usable(source, trust, notify)
    if not source.arguments and not names_library_model(source.definition):
        # For a whole saved module, only the file knows the constructor's arguments.
        with suppress(InputError):
            return _usable(source, trust, notify)
    built = _build(source.definition, source, None, trust, notify)
    return replace(built, module=_prepared(built.module, source.definition, notify))


def _read(source: ModelSource, trust: bool, notify: Notify) -> LoadedModel:
    if names_library_model(source.path):
        _refuse_definition(source)
        return load_library_model(
            source.path, source.arguments, pretrained=True, trust=trust, notify=notify
        )
    if names_python_file(source.path):
        raise InputError(
            f"{source.path} is code, not weights. Pass the weights file, and name the code with "
            f"{Option('model', 'FILE.py:NAME')}."
        )
    path = Path(source.path).expanduser()
    if path.is_dir():
        _refuse_definition(source)
        if not any((path / name).is_file() for name in ("config.json", "modules.json")):
            raise InputError(
                f"{path} is a folder with no config.json, so not a Hugging Face model. Pass the "
                "model file itself."
            )
        loaded = load_hugging_face(
            str(path), source.arguments, pretrained=True, trust=trust, notify=notify
        )
        named = path.resolve() if path.name in ("", "..") else path
        return replace(loaded, stem=named.name, folder=named.parent)
    loaded = _read_file(path, source, trust, notify)
    return replace(loaded, stem=path.stem, folder=path.parent, files=(path, *loaded.files))


def _read_file(path: Path, source: ModelSource, trust: bool, notify: Notify) -> LoadedModel:
    kind = file_kind(path)
    if kind is FileKind.PROGRAM:
        _refuse_definition(source)
        _refuse_arguments(source)
        return load_program(path, trust=trust)
    if kind not in TENSOR_FILE_KINDS:
        raise InputError(f"{path} is {kind.value}. {_fix_for(kind)}")
    code = None
    if source.definition and not names_library_model(source.definition):
        code = import_object(source.definition, notify)
    saved = read_tensor_file(
        path, kind, trust=trust, notify=notify, definition=code.module if code else None
    )
    weights = find_weights(saved.value, path, notify, source.weights_key)
    if isinstance(weights, nn.Module):
        if code or not source.definition:
            _refuse_arguments(source)
            return LoadedModel(
                weights, files=(*saved.imported_files, *(code.files if code else ()))
            )
        weights = weights.state_dict()
    if not source.definition:
        raise InputError(
            f"{path} holds weights but no architecture. Add {Option('model', 'FILE.py:NAME')} (or "
            "timm:NAME, torchvision:NAME, hf:NAME)."
        )
    loaded = _build(source.definition, source, code, trust, notify)
    saves_pooler = any(poolers.PREFIX in key for key in weights)
    if poolers.has_optional_pooler(loaded.module) and not saves_pooler:
        notify(f"Left out pooler_output, as {path} has no weights for it.")
        loaded.module = poolers.without_pooler(loaded.module)
    load_weights(loaded.module.float(), weights, path, notify)
    return loaded


def _build(
    spec: str, source: ModelSource, code: UserObject | None, trust: bool, notify: Notify
) -> LoadedModel:
    if names_library_model(spec):
        return load_library_model(
            spec, source.arguments, pretrained=False, trust=trust, notify=notify
        )
    return instantiate(spec, code or import_object(spec, notify), source.arguments)


def _refuse_definition(source: ModelSource) -> None:
    if source.definition:
        raise InputError(f"{source.path} brings its own architecture. Remove {Option('model')}.")
    if source.weights_key:
        raise InputError(
            f"{source.path} has only one set of weights. Remove {Option('weights_key')}."
        )


def _refuse_arguments(source: ModelSource) -> None:
    if source.arguments:
        raise InputError(
            f"{source.path} holds a model that is already built. Remove {Option('model_arg')}."
        )


def _prepared(module: nn.Module, name: str, notify: Notify) -> nn.Module:
    inner = unwrapped(module.module if isinstance(module, AveragedModel) else module)
    if inner is not module:
        notify(f"Removed the {type(module).__name__} wrapper.")
        module = inner
    refuse_torchscript(module)
    other_types = set()
    for key, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not nn.parameter.is_lazy(tensor):
            limits.check_tensor(f"{key} in {name}", tensor.shape, tensor.element_size())
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            other_types.add(str(tensor.dtype).removeprefix("torch."))
    if other_types:
        notify(f"Converted {elide(sorted(other_types))} weights to float32.")
    module.cpu().float().eval()
    return module


def _check_finite(module: nn.Module, name: str) -> None:
    for key, weight in module.named_parameters():
        if not nn.parameter.is_lazy(weight) and weight.isnan().any():
            raise InputError(
                f"{key} in {name} holds NaN, so training had diverged. Use an earlier checkpoint."
            )


def _fix_for(kind: FileKind) -> str:
    original = "Pass the PyTorch model that it was made from"
    if kind is FileKind.TORCHSCRIPT:
        return (
            f"Its layers cannot be replaced. {original}, or save "
            f"torch.jit.load(path).state_dict() and add {Option('model', 'FILE.py:NAME')}."
        )
    if kind is FileKind.ONNX:
        return f"ONNX is what this tool writes. {original}."
    return "Pass a file written by torch.save, torch.export.save or safetensors."
