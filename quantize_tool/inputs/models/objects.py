"""A model that a caller of the library has in memory, read as the same one in a file would be."""

import copy
from typing import Any

from torch import nn

from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.hugging_face import describe_hugging_face
from quantize_tool.inputs.models.poolers import without_idle_pooler
from quantize_tool.inputs.models.sentence_settings import settings_of
from quantize_tool.inputs.models.sentence_transformers import check_supported
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.inputs.models.vision_libraries import describe_timm, torchvision_task
from quantize_tool.support.modules import refuse_torchscript, unwrapped


def loaded_from(
    module: nn.Module, notify: Notify = lambda _: None, processor: Any = None
) -> LoadedModel:
    """Describe a module without changing it, so that it keeps its device, type and mode.

    `processor` is a Hugging Face model's tokenizer or the like, if not the one saved with it.
    """
    model: Any = unwrapped(module)
    refuse_torchscript(model)
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    settings = None
    if "sentence_transformers" in libraries and hasattr(model, "prompts"):
        check_supported(settings := settings_of(model))
        model, processor = model[0].auto_model, processor or model.tokenizer
    if settings or ("transformers" in libraries and hasattr(model, "base_model_prefix")):
        private = _sharing_tensors(model)
        loaded = describe_hugging_face(private, notify, copy.deepcopy(processor), settings)
        return without_idle_pooler(loaded, notify)
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        built_for = {
            "in_chans": next(
                (each.in_channels for each in model.modules() if isinstance(each, nn.Conv2d)), 3
            ),
            "img_size": getattr(getattr(model, "patch_embed", None), "img_size", None),
        }
        return describe_timm(model, built_for, knows_classes=True)
    return LoadedModel(model, task_hint=torchvision_task(model))


def _sharing_tensors(module: nn.Module) -> nn.Module:
    """A copy whose config can be changed, at no cost in memory."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in module.buffers()}
    for weight in module.parameters():
        shared[id(weight)] = nn.Parameter(weight.detach(), weight.requires_grad)
    return copy.deepcopy(module, shared)
