"""Models named timm:NAME and torchvision:NAME."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from quantize_tool.inputs.libraries import download_fix, imagenet_names, import_library
from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.inputs.models.source import TRANSFORM_THEIR_INPUT, LoadedModel
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_DEFAULT_SIDE = 224
_TIMM_FITS: dict[str, Literal["cover", "stretch", "pad"]] = {"squash": "stretch", "border": "pad"}


def example_images(preprocessing: ImagePreprocessing) -> torch.Tensor:
    size = preprocessing.size or (_DEFAULT_SIDE, _DEFAULT_SIDE)
    size = (min(size), min(size)) if preprocessing.fit == "within" else size
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, preprocessing.channels or 3, *size, generator=generator)


def load_timm(name: str, arguments: Mapping[str, Any], *, pretrained: bool) -> LoadedModel:
    timm = import_library("timm")
    name = name.removeprefix("timm/")
    if "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    elif ":" not in name and not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    with explained(f"Cannot load timm:{name}", download_fix()):
        module = timm.create_model(name, **{"pretrained": pretrained, **arguments})
    return describe_timm(module, arguments, knows_classes=pretrained)


def describe_timm(module: Any, arguments: Mapping[str, Any], *, knows_classes: bool) -> LoadedModel:
    timm = import_library("timm")
    config = timm.data.resolve_model_data_config(module)
    channels, *size = config["input_size"]
    size = arguments.get("img_size") or size
    size = [size, size] if isinstance(size, int) else size
    config["input_size"] = arguments.get("in_chans", channels), *size
    preprocessing = timm_preprocessing(config)
    class_names = _timm_class_names(timm, module) if knows_classes else None
    return LoadedModel(
        module,
        example=Batch((example_images(preprocessing),)),
        preprocessing=preprocessing,
        class_names=class_names,
    )


def timm_preprocessing(config: Mapping[str, Any]) -> ImagePreprocessing:
    channels, height, width = config["input_size"]
    mean, std = _per_channel(config["mean"], channels), _per_channel(config["std"], channels)
    fit = _TIMM_FITS.get(config["crop_mode"], "cover")
    crop_ratio = None if fit == "stretch" and config["crop_pct"] == 1 else config["crop_pct"]
    described = ImagePreprocessing(
        (height, width), mean, std, channels, crop_ratio, config["interpolation"], fit
    )
    if channels not in (1, 3):
        return described
    create_transform = import_library("timm").data.create_transform
    return described.done_by(create_transform(**{**config, "mean": mean, "std": std}))


def _per_channel(values: Iterable[float], channels: int) -> tuple[float, ...]:
    """The values, or their mean if the model is built for other channels than its config's RGB."""
    given = tuple(values)
    return given if len(given) == channels else (sum(given) / len(given),)


def _timm_class_names(timm: Any, module: Any) -> list[str] | None:
    names = module.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(module)):
        names = imagenet_names(subset)
    return list(names) if names and len(names) == getattr(module, "num_classes", None) else None


def load_torchvision(
    name: str, arguments: Mapping[str, Any], *, pretrained: bool, notify: Notify
) -> LoadedModel:
    models = import_library("torchvision").models
    if name.lower() not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    builder, published = models.get_model_builder(name), models.get_model_weights(name)
    options: dict[str, Any] = {"weights": "DEFAULT" if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # Otherwise downloaded, only to be overwritten.
    if not pretrained and name.lower() in TRANSFORM_THEIR_INPUT:
        options["init_weights"] = False  # Slow, and about to be overwritten.
        if "transform_input" not in arguments:
            options["transform_input"] = True
            notify(
                f"Built {name} with transform_input, as weights tuned from torchvision's need. "
                "For weights trained from scratch, add "
                f"{Option('model_arg', 'transform_input=false')}."
            )
    options.update(arguments)
    with explained(f"Cannot load torchvision:{name}", download_fix()):
        module = builder(**options)
        weights = published.verify(options["weights"] or "DEFAULT")
    preprocessing = _torchvision_preprocessing(weights.transforms())
    categories = weights.meta.get("categories") if options["weights"] else None
    return LoadedModel(
        module,
        example=Batch((example_images(preprocessing),)) if preprocessing else None,
        preprocessing=preprocessing,
        class_names=list(categories) if categories else None,
        task_hint=torchvision_task(module),
    )


def _torchvision_preprocessing(transform: Any) -> ImagePreprocessing | None:
    """The transform in our terms. None for detection, video and flow, whose inputs differ."""
    if type(transform).__name__ not in ("ImageClassification", "SemanticSegmentation"):
        return None
    resized = transform.resize_size[0]
    side = getattr(transform, "crop_size", [resized])[0]
    mean, std = tuple(transform.mean), tuple(transform.std)
    described = ImagePreprocessing(
        (side, side), mean, std, 3, side / resized, transform.interpolation.value
    )
    return described.done_by(transform, size_varies=not hasattr(transform, "crop_size"))


def torchvision_task(module: nn.Module) -> str | None:
    is_segmenter = type(module).__module__.startswith("torchvision.models.segmentation.")
    return "segmentation" if is_segmenter else None


def _unknown(library: str, name: str, known: list[str]) -> InputError:
    close = difflib.get_close_matches(name, known)
    fix = f"Similar names: {elide(close)}." if close else "Its list_models() gives the names."
    return InputError(f"{library} has no model '{name}'. {fix}")
