"""Folders of images: one subfolder for each class, or flat and unlabelled."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from PIL import Image

from quantize_tool.inputs.datasets import image_files
from quantize_tool.inputs.datasets.class_names import index_labels
from quantize_tool.inputs.datasets.labels import with_labels
from quantize_tool.inputs.datasets.layout import image_channels
from quantize_tool.inputs.datasets.source import (
    SPLIT_NAMES,
    DataOptions,
    LoadedData,
    content_digest,
    fingerprint,
    preferred_split,
)
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.preprocessing import ImagePreprocessing
from quantize_tool.support.errors import InputError

_HASHED_IMAGES = 64


def read_image_folder(folder: Path, options: DataOptions, notify: Notify) -> LoadedData:
    folder = _one_split(folder, options, notify)
    paths, stray = _list_files(folder)
    if not paths:
        raise InputError(
            f"{folder} holds no images ({elide(image_files.SUFFIXES, 5)}) and no IDX files. If the "
            "data is a file inside it, pass that file."
        )
    if in_classes := [path for path in paths if path.parent != folder]:
        stray += [path for path in paths if path.parent == folder]
        paths = in_classes
    if stray:
        names = elide(path.relative_to(folder) for path in stray)
        kind = "images in a class folder" if in_classes else "images"
        notify(f"{folder}: skipped {len(stray)} item(s) that are hidden or not {kind}: {names}.")
    relative = [path.relative_to(folder) for path in paths]
    classes = [path.parts[0] for path in relative] if in_classes else []
    labels = class_names = None
    if len(set(classes)) > 1 or set(classes) & set(options.class_names or ()):
        labels, class_names = index_labels(classes, options.class_names, str(folder), notify)
    else:
        notify(f"{folder}: the images are not sorted into classes, so they have no labels.")
    preprocessing = _settle_preprocessing(folder, paths, options, notify)
    facts = [
        (name.as_posix(), path.stat().st_size) for name, path in zip(relative, paths, strict=True)
    ]
    sampled = map(content_digest, paths[:: max(1, len(paths) // _HASHED_IMAGES)])
    return LoadedData(
        with_labels(image_files.ImageRows(paths, preprocessing, options), labels),
        class_names,
        tuple(paths),
        fingerprint([*facts, *sampled]),
        preprocessing,
    )


def _one_split(folder: Path, options: DataOptions, notify: Notify) -> Path:
    """Folders called train and test are parts of a set, not two classes."""
    inner = {path.name.lower(): path for path in folder.iterdir() if _is_visible_folder(path)}
    if not inner or not set(inner) <= set(SPLIT_NAMES):
        return folder
    chosen = inner[preferred_split(inner, options)]
    notify(f"Using the images in {chosen}.")
    return chosen


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_visible_folder(path: Path) -> bool:
    return path.is_dir() and not _is_hidden(path.name)


def _list_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images in a fixed order, and everything else."""
    images: list[Path] = []
    stray: list[Path] = []

    def refuse(error: OSError) -> None:
        raise error

    for parent_name, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        parent = Path(parent_name)
        for name in list(folders):
            links_back = parent.resolve().is_relative_to((parent / name).resolve())
            if _is_hidden(name) or links_back:
                folders.remove(name)
                stray.append(parent / name)
        for name in files:
            is_image = name.lower().endswith(image_files.SUFFIXES) and not _is_hidden(name)
            (images if is_image else stray).append(parent / name)
    return sorted(images), sorted(stray)


def _settle_preprocessing(
    folder: Path, paths: list[Path], options: DataOptions, notify: Notify
) -> ImagePreprocessing:
    """Reads every header, so that a bad file stops the run now and not an hour into it."""
    given = options.preprocessing or ImagePreprocessing()
    shape = options.sample_shape or ()
    size = given.size or ((shape[1], shape[2]) if len(shape) == 3 else None)
    modes: Counter[str] = Counter()
    sizes: dict[tuple[int, int], Path] = {}
    for path in paths:
        with image_files.opened(path) as image:
            modes[image.mode] += 1
            if size is None:
                sizes.setdefault(image_files.upright_size(image), path)
        if len(sizes) > 1:
            listed = " but ".join(f"{path} is {h}x{w}" for (h, w), path in sizes.items())
            raise InputError(f"The images differ in size: {listed}. Add --resize H,W.")
    all_grey = all(Image.getmodebase(mode) == "L" for mode in modes)
    channels = image_channels(options) or (1 if all_grey else 3)
    target = image_files.MODES[channels]
    if others := {mode: count for mode, count in modes.items() if mode != target}:
        listed = elide(f"{count} {mode}" for mode, count in others.items())
        notify(f"{folder}: converted {listed} image(s) to {'grey' if target == 'L' else target}.")
    preprocessing = replace(given, size=size).for_channels(channels)
    notify(f"{folder}: {len(paths)} images are {preprocessing.describe()}.")
    return preprocessing
