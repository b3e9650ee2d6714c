"""Images, alone or with their masks or target images."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from quantize_tool.inputs.datasets import image_files
from quantize_tool.inputs.datasets.image_files import ImageHeader, read_header, read_image
from quantize_tool.inputs.datasets.labels import PairedRows
from quantize_tool.inputs.datasets.layout import image_channels
from quantize_tool.inputs.datasets.masks import with_masks
from quantize_tool.inputs.datasets.sample_files import File, SampleFiles
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.batches import Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_MEASURED_IMAGES = 16
#: In a batch of a detector's images. It is about that of 32 for a classifier.
_MOST_PIXELS = 1 << 21


def read_image_folder(samples: SampleFiles, options: DataOptions, notify: Notify) -> LoadedData:
    # Every header is read, so that a bad file stops the run now and not an hour into it.
    headers = [read_header(path) for path in samples.paths]
    rows, preprocessing = image_rows(
        samples.folder, headers, options, notify, bool(samples.answers)
    )
    if not samples.answers:
        return LoadedData(rows, preprocessing=preprocessing)
    if samples.are_masks:
        rows = with_masks(rows, samples, headers, preprocessing, notify)
    else:
        rows = _with_targets(rows, samples, headers, preprocessing, notify)
    task = "segmentation" if samples.are_masks else "regression"
    return LoadedData(rows, preprocessing=preprocessing, task_hint=task)


def image_rows(
    source: Path,
    headers: list[ImageHeader],
    options: DataOptions,
    notify: Notify,
    has_answers: bool = False,
) -> tuple[Rows, ImagePreprocessing]:
    """The images as the model takes them, and what is done to them."""
    preprocessing = _settle_preprocessing(source, headers, options, notify)
    transform, is_detector = preprocessing.transform, options.task == "detection"
    if preprocessing.fit == "within" and (has_answers or options.sample_shape):
        preprocessing = replace(preprocessing, fit="cover")  # Stretched, as it has no crop ratio.
    elif has_answers and transform and (preprocessing.crop_ratio or not transform.is_exact):
        # Answers must be cut at the very pixels at which their images are.
        preprocessing = replace(preprocessing, library=None)
    elif is_detector and preprocessing.library is None and preprocessing.size:
        preprocessing = replace(preprocessing, crop_ratio=1.0, fit="pad")
    elif is_detector:  # A crop would cut boxes off.
        preprocessing = replace(preprocessing, crop_ratio=None)
    rows = image_files.ImageRows([each.path for each in headers], preprocessing, options)
    if is_detector and not rows.batch_limit and options.batch_size == DataOptions.batch_size:
        rows.batch_limit = _MOST_PIXELS // math.prod(preprocessing.size or headers[0].size) or 1
    notify(f"{source}: {len(headers)} images are {preprocessing.describe()}.")
    return rows, preprocessing


def _settle_preprocessing(
    folder: Path, headers: list[ImageHeader], options: DataOptions, notify: Notify
) -> ImagePreprocessing:
    given = options.preprocessing or ImagePreprocessing()
    shape = options.sample_shape or ()
    size = given.size or ((shape[1], shape[2]) if len(shape) == 3 else None)
    other = next((each for each in headers if each.size != headers[0].size), None)
    if other and size is None:
        raise InputError(
            f"The images differ in size: {headers[0]} but {other}. Add {Option('resize', 'H,W')}."
        )
    channels = image_channels(options) or (1 if _are_grey(headers) else 3)
    target = image_files.MODES[channels]
    if others := Counter(each.mode for each in headers if each.mode != target):
        listed = elide(f"{count} {mode}" for mode, count in others.items())
        notify(f"{folder}: converted {listed} image(s) to {'grey' if target == 'L' else target}.")
    _note_depth(folder, headers, notify)
    settled = replace(given, size=size).for_channels(channels)
    if not (settled.transform and settled.transform.size_varies):
        return settled
    apply = settled.transform.apply
    height, width = Counter(each.size for each in headers).most_common(1)[0][0]
    rows, columns = apply(Image.new(target, (width, height))).shape[1:]
    if count := sum(each.size[0] * width != each.size[1] * height for each in headers):
        notify(f"{folder}: stretched {count} image(s) to the commonest proportions, to batch them.")
    return replace(settled, size=(rows, columns), crop_ratio=None).done_by(apply)


def _are_grey(headers: list[ImageHeader]) -> bool:
    return all(Image.getmodebase(each.mode) == "L" for each in headers)


def _note_depth(folder: Path, headers: list[ImageHeader], notify: Notify) -> None:
    if count := sum(each.loses_bits for each in headers):
        notify(f"{folder}: {count} 16-bit colour image(s) are read at 8 bits. An .npz keeps all.")
    deep = [each for each in headers if each.white > 255]
    if not deep:
        return
    white = deep[0].white
    brightest = max(map(_brightest, (e.path for e in deep[:: len(deep) // _MEASURED_IMAGES + 1])))
    used = (1 << max(brightest.bit_length(), 8)) - 1
    advice = (
        f" A sample's brightest is only {brightest}: if white is {used} for the model, multiply "
        f"{Option('mean')} and {Option('std')} (1 by default) by {used / white:.6f}."
    )
    notify(f"{folder}: divided {len(deep)} deep image(s) by {white}.{advice * (used < white)}")


def _brightest(path: File) -> int:
    with image_files.opened(path) as image:
        return int(np.asarray(image).max())


def _with_targets(
    rows: Rows,
    samples: SampleFiles,
    headers: list[ImageHeader],
    preprocessing: ImagePreprocessing,
    notify: Notify,
) -> Rows:
    targets = [read_header(path) for path in samples.answers]
    scale = max(targets[0].size[0] // headers[0].size[0], 1)
    for image, target in zip(headers, targets, strict=True):
        if target.size != (scale * image.size[0], scale * image.size[1]):
            raise InputError(
                f"{target} but its input {image}. Make each target the size of its input, or the "
                "same whole multiple of it throughout."
            )
    size = preprocessing.size and (scale * preprocessing.size[0], scale * preprocessing.size[1])
    applied = replace(preprocessing, size=size)
    if _are_grey(targets) != _are_grey(headers):  # Another kind of picture, such as a depth map.
        channels = 1 if _are_grey(targets) else 3
        applied = replace(applied, channels=channels, mean=(0.0,), std=(1.0,), bgr=False)
    _note_depth(samples.folder, targets, notify)
    notify(f"{samples.folder}: the target images are {applied.describe()}.")
    return PairedRows(
        rows,
        lambda chosen: torch.stack([read_image(targets[i].path, applied) for i in chosen]),
    )
