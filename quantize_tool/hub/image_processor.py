"""The image processor of a Hugging Face folder: it prepares images as they were for the fit."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from quantize_tool import inputs
from quantize_tool.hub.client_view import refusal
from quantize_tool.hub.settings_files import processor_settings
from quantize_tool.support.options import Option


@dataclass(frozen=True)
class ImageProcessor:
    settings: dict[str, Any]
    #: The height and width of what it returns, or None if that follows the image.
    size: list[int] | None

    @classmethod
    def of(cls, loaded: inputs.LoadedModel, metadata: Mapping[str, Any]) -> "ImageProcessor | None":
        """The model's own, unless `resize`, `mean` or `std` changed it. None if none is known."""
        if (preprocessing := loaded.preprocessing) is None:
            return None
        stated = preprocessing.metadata()
        # Through JSON, as a checkpoint holds it, so that both have lists.
        original, used = json.loads(json.dumps([stated, metadata.get("preprocessing") or stated]))
        changed = {key for key in ("size", "mean", "std") if used[key] != original[key]}
        transform = preprocessing.transform
        if loaded.image_processor is None:
            return cls(_general_settings(used), used["size"]) if changed or transform else None
        own = processor_settings(loaded.image_processor)
        colours = _colours(used) if changed - {"size"} else {}
        # Its class also turns the outputs into masks or boxes, so it stays where it can.
        if used.get("fit") == "within":
            edges = {"shortest_edge": min(used["size"]), "longest_edge": max(used["size"])}
            return cls(own | colours | ({"size": edges} if "size" in changed else {}), None)
        if not changed and preprocessing.fit != "within":
            return cls(own, None if transform and transform.size_varies else used["size"])
        is_stretched = changed == {"size"} and "height" in own.get("size", ())
        if used["crop_ratio"] is None and (is_stretched or metadata.get("task") == "detection"):
            sizes = {key: _sides(used["size"]) for key in ("size", "crop_size") if key in own}
            unpadded = {"pad_size": None} if own.get("pad_size") else {}
            return cls(own | colours | sizes | unpadded, used["size"])
        return cls(_general_settings(used), used["size"])

    def check_fits(self, shape: Sequence[int | str]) -> None:
        sides = list(shape[-2:])
        if any(isinstance(side, int) for side in sides) and sides != self.size:
            size = f"{sides[0]},{sides[1]}"
            raise refusal(
                f"the model converts only for images of {sides[0]}x{sides[1]}, which is not what "
                "its image processor returns",
                f"Convert with {Option('resize', size)}.",
            )


def _sides(size: Sequence[int]) -> dict[str, int]:
    return {"height": size[0], "width": size[1]}


def _colours(used: Mapping[str, Any]) -> dict[str, Any]:
    channels = used["channels"] or 3
    return {
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": used["mean"] * (channels // len(used["mean"])),
        "image_std": used["std"] * (channels // len(used["std"])),
    }


def _general_settings(used: Mapping[str, Any]) -> dict[str, Any]:
    """Settings for BiT's processor, which both clients have and which follows them exactly."""
    size, ratio, channels = used["size"], used["crop_ratio"], used["channels"] or 3
    fit = used.get("fit", "cover") if size and ratio else "stretch"
    if used.get("bgr") or fit in ("pad", "other") or (fit == "cover" and size[0] != size[1]):
        raise refusal(
            "no image processor of the clients prepares images in the way that was asked for",
            f"Leave out {Option('resize')}, {Option('mean')} and {Option('std')} to keep the "
            "model's own.",
        )
    settings = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": bool(size),
        "resample": Image.Resampling[used["interpolation"].upper()].value,
        "do_center_crop": bool(size and ratio),
        **_colours(used),
    }
    if size:
        scaled = [max(side, int(side / (ratio or 1) + 1e-6)) for side in size]
        settings["size"] = {"shortest_edge": scaled[0]} if fit == "cover" else _sides(scaled)
        settings["crop_size"] = _sides(size)
    return settings
