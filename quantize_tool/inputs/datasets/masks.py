"""Masks: images whose pixels are class indices."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from quantize_tool.inputs.datasets.image_files import ImageHeader, opened
from quantize_tool.inputs.datasets.labels import PairedRows
from quantize_tool.inputs.datasets.sample_files import File, SampleFiles
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import IGNORED_LABEL, Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

#: What masks of 8 bits hold where a pixel has no class.
_VOID = 255


def with_masks(
    rows: Rows,
    samples: SampleFiles,
    images: Sequence[ImageHeader],
    preprocessing: ImagePreprocessing,
    notify: Notify,
) -> Rows:
    """The rows with their masks as labels. All are read, since what 255 means depends on all."""
    first_rows: dict[int, int] = {}
    for row, (image, path) in enumerate(zip(images, samples.answers, strict=True)):
        mask = _stored_mask(path)
        if mask.shape != image.size:
            raise InputError(
                f"The mask {path} is {mask.shape[0]}x{mask.shape[1]} but its image {image}. Give "
                "each mask the size of its image, resizing it by nearest neighbour."
            )
        for value in np.unique(mask).tolist():
            first_rows.setdefault(value, row)
    meanings = _meanings(set(first_rows), preprocessing)
    read = [f"{v} {'is ignored' if c < 0 else f'is class {c}'}" for v, c in meanings.items()]
    shift = int(preprocessing.masks_count_from_one)
    read += ["the others count from 1"] * shift
    listed = "; ".join([elide(sorted(first_rows), 8), *read])
    notify(f"{samples.folder}: the masks hold the values {listed}.")

    def read_mask(path: File) -> Tensor:
        stored = Image.fromarray(_stored_mask(path))
        size = preprocessing.scaled_size(stored.height, stored.width)
        values = torch.from_numpy(np.array(stored.resize(size[::-1], Image.Resampling.NEAREST)))
        classes = values.long() - shift
        for value, meaning in meanings.items():
            classes[values == value] = meaning
        return preprocessing.centred(classes, IGNORED_LABEL)

    classes = [v for v in first_rows if meanings.get(v) != IGNORED_LABEL] or [*first_rows]
    return PairedRows(
        rows,
        lambda chosen: torch.stack([read_mask(samples.answers[index]) for index in chosen]),
        sorted({first_rows[min(classes)], first_rows[max(classes)]}),
    )


def _meanings(values: set[int], preprocessing: ImagePreprocessing) -> dict[int, int]:
    """The stored values that are no class index, and what each stands for."""
    if preprocessing.masks_count_from_one:
        return dict.fromkeys((0, _VOID), IGNORED_LABEL)
    if _VOID not in values or max(values) > _VOID:
        return {}
    # Black and white alone show a shape on its background.
    return {_VOID: 1 if values <= {0, _VOID} else IGNORED_LABEL}


def _stored_mask(path: File) -> NDArray[np.int32]:
    with opened(path) as stored:
        if _is_lossy(stored, path) or stored.mode == "F":
            raise InputError(
                f"The mask {path} is a JPEG, lossy or float image, whose values are not exact. "
                "Save the class indices as PNG, or for target images add "
                f"{Option('task', 'regression')}."
            )
        stretch = _stretch(stored)
        image = ImageOps.exif_transpose(stored)
        pixels = np.array(image if len(image.getbands()) == 1 else image.convert("RGB"))
    if pixels.ndim == 3 and (pixels != pixels[..., :1]).any():
        raise InputError(
            f"The mask {path} is in colour, and nothing says which class each colour is. Save the "
            "class indices as a grey or palette PNG, or for target images add "
            f"{Option('task', 'regression')}."
        )
    return np.array(np.rint((pixels[..., 0] if pixels.ndim == 3 else pixels) / stretch), np.int32)


def _is_lossy(image: ImageFile.ImageFile, path: File) -> bool:
    if image.format != "WEBP":
        return image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))
    # Pillow does not say which of WebP's two codecs a file uses. The lossless one's chunk does.
    content, start = path.read_bytes(), 12
    while (name := content[start : start + 4]) not in (b"VP8 ", b"VP8L", b""):
        size = int.from_bytes(content[start + 4 : start + 8], "little")
        start += 8 + size + size % 2
    return name != b"VP8L"


def _stretch(image: ImageFile.ImageFile) -> float:
    """The factor by which Pillow spreads a file's few grey levels over the full range."""
    match image.tile[0][3] if image.tile else None:
        case (str(), int(highest)) if image.format == "PPM":
            return (65535 if image.mode == "I" else 255) / highest
        case str(packing) | (str(packing), *_):
            return {"L;2": 85, "L;4": 17}.get(packing[:3], 1)
    return 1
