"""Models named timm:NAME and torchvision:NAME."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from quantize_tool.inputs.libraries import DOWNLOAD_FIX, import_library
from quantize_tool.inputs.messages import elide, explained
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError

_DEFAULT_SIDE = 224


def example_images(preprocessing: ImagePreprocessing) -> torch.Tensor:
    size = preprocessing.size or (_DEFAULT_SIDE, _DEFAULT_SIDE)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, preprocessing.channels or 3, *size, generator=generator)


def load_timm(name: str, arguments: Mapping[str, Any], *, pretrained: bool) -> LoadedModel:
    timm = import_library("timm")
    name = name.removeprefix("timm/")
    if "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    elif ":" not in name and not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    with explained(f"Cannot load timm:{name}", DOWNLOAD_FIX):
        module = timm.create_model(name, **{"pretrained": pretrained, **arguments})
    config = timm.data.resolve_model_data_config(module)
    channels = arguments.get("in_chans", config["input_size"][0])
    size = arguments.get("img_size") or config["input_size"][1:]
    height, width = (size, size) if isinstance(size, int) else size
    preprocessing = ImagePreprocessing(
        (height, width),
        _per_channel(config["mean"], channels),
        _per_channel(config["std"], channels),
        channels,
        None if config["crop_mode"] == "squash" else config["crop_pct"],
        config["interpolation"],
    )
    return LoadedModel(
        module,
        example=Batch((example_images(preprocessing),)),
        preprocessing=preprocessing,
        class_names=_timm_class_names(timm, module) if pretrained else None,
    )


def _per_channel(values: Iterable[float], channels: int) -> tuple[float, ...]:
    """A config describes RGB even when the model is built for another number of channels."""
    given = tuple(values)
    return given if len(given) == channels else (sum(given) / len(given),)


def _timm_class_names(timm: Any, module: Any) -> list[str] | None:
    names = module.pretrained_cfg.get("label_names")
    if not names and (subset := timm.data.infer_imagenet_subset(module)):
        info = timm.data.ImageNetInfo(subset)
        # ImageNet's folders are named by WordNet ID, which no reader would recognise alone.
        names = [f"{id_} {info.label_name_to_description(id_)}" for id_ in info.label_names()]
    return list(names) if names and len(names) == getattr(module, "num_classes", None) else None


def load_torchvision(name: str, arguments: Mapping[str, Any], *, pretrained: bool) -> LoadedModel:
    models = import_library("torchvision").models
    if name.lower() not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    builder, published = models.get_model_builder(name), models.get_model_weights(name)
    options: dict[str, Any] = {"weights": "DEFAULT" if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # Otherwise downloaded, only to be overwritten.
    options.update(arguments)
    with explained(f"Cannot load torchvision:{name}", DOWNLOAD_FIX):
        module = builder(**options)
        weights = published.verify(options["weights"] or "DEFAULT")
    preprocessing = _torchvision_preprocessing(weights.transforms())
    categories = weights.meta.get("categories") if options["weights"] else None
    return LoadedModel(
        module,
        example=Batch((example_images(preprocessing),)) if preprocessing else None,
        preprocessing=preprocessing,
        class_names=list(categories) if categories else None,
    )


def _torchvision_preprocessing(transform: Any) -> ImagePreprocessing | None:
    """Detection, video and flow models take inputs of other kinds."""
    if type(transform).__name__ not in ("ImageClassification", "SemanticSegmentation"):
        return None
    resized = transform.resize_size[0]
    side = getattr(transform, "crop_size", [resized])[0]
    mean, std = tuple(transform.mean), tuple(transform.std)
    return ImagePreprocessing(
        (side, side), mean, std, 3, side / resized, transform.interpolation.value
    )


def _unknown(library: str, name: str, known: list[str]) -> InputError:
    close = difflib.get_close_matches(name, known)
    fix = f"Similar names: {elide(close)}." if close else "Its list_models() gives the names."
    return InputError(f"{library} has no model '{name}'. {fix}")
