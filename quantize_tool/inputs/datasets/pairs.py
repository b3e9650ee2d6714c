"""Pair the files of a folder: each input with its mask or its target."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.datasets.splits import listed_for_split, named_for_split, one_split
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError

INPUTS = ("images", "image", "imgs", "img", "jpegimages", "inputs", "input")
_VOC_MASKS = "segmentationclass"
MASKS = ("masks", "mask", "annotations", "labels", _VOC_MASKS, "gt", "ground_truth")
TARGETS = ("targets", "target")
#: These may as well be two classes.
BEFORE_AND_AFTER = (
    *(("noisy", "clean"), ("lr", "hr"), ("low", "high"), ("blur", "sharp"), ("lq", "hq")),
    *(("lq", "gt"), ("noisy", "gt"), ("hazy", "clear"), ("rain", "norain"), ("input", "output")),
)
_MASK_ENDINGS = ("mask", "label", "seg", "segmentation")
_ROLES = {*_MASK_ENDINGS, "target", *(name for pair in BEFORE_AND_AFTER for name in pair)}
_SCALE = r"(?<=\d)[-_]?x[2348]$"
_ROLE_ENDING = re.compile(rf"[-_.]({'|'.join(sorted(_ROLES))})$|{_SCALE}")


class Pairs(NamedTuple):
    inputs: list[Path]
    answers: list[Path]
    are_masks: bool


def paired_folders(
    groups: dict[Path, list[Path]], options: DataOptions, notify: Notify
) -> Pairs | None:
    """The pairs, if two of the subfolders in `groups` hold inputs and their answers."""
    named = {group.name.lower(): group for group in groups}
    roles = ((first, second) for first in INPUTS for second in (*MASKS, *TARGETS))
    found = next(([named[a], named[b]] for a, b in roles if {a, b} <= named.keys()), None)
    is_of_masks = found is not None and found[1].name.lower() in MASKS
    if not (found := found or _before_and_after(groups, options)):
        return None
    # Some sets have their parts inside each of the two folders.
    roots = [one_split(folder, options, notify) for folder in found]
    inputs, answers = (
        [path for path in groups[folder] if path.is_relative_to(root)]
        for folder, root in zip(found, roots, strict=True)
    )
    if found[1].name.lower() == _VOC_MASKS:
        inputs, answers = _with_voc_masks(inputs, answers, found[1], options, notify)
    return _matched((inputs, answers), roots, are_masks(is_of_masks, options))


def paired_files(folder: Path, paths: Sequence[Path], options: DataOptions) -> Pairs | None:
    """The pairs, if the files lie side by side, as 1_noisy.wav and 1_clean.wav do."""
    sides: dict[str, list[Path]] = {}
    for path in paths:
        ending = _ROLE_ENDING.search(path.stem.lower())
        sides.setdefault((ending and ending[1]) or "", []).append(path)
    roles = [(first, second) for first in ("", "input") for second in (*_MASK_ENDINGS, "target")]
    roles += BEFORE_AND_AFTER if _may_restore(options) else ()
    found = next((pair for pair in roles if set(pair) == sides.keys()), None)
    if found is None or not _are_mostly_pairs(sides[found[0]], sides[found[1]]):
        return None
    files = sides[found[0]], sides[found[1]]
    return _matched(files, [folder, folder], are_masks(found[1] in _MASK_ENDINGS, options))


def are_masks(is_named_so: bool, options: DataOptions) -> bool:
    return options.task == "segmentation" or (options.task != "regression" and is_named_so)


def _may_restore(options: DataOptions) -> bool:
    return options.task == "regression" or (options.task is None and options.outputs is None)


def _before_and_after(groups: dict[Path, list[Path]], options: DataOptions) -> list[Path] | None:
    """Two folders such as noisy and clean, or DIV2K_valid_LR and DIV2K_valid_HR."""
    for words in BEFORE_AND_AFTER if _may_restore(options) else ():
        sides = [[g for g in groups if word in re.split("[-_ ]", g.name.lower())] for word in words]
        if not all(sides) or sorted(sides[0] + sides[1]) != sorted(groups):
            continue
        (first, *more), (second, *others) = (named_for_split(side, options) for side in sides)
        are_pairs = options.task == "regression" or _are_mostly_pairs(groups[first], groups[second])
        if are_pairs and not (more or others):
            return [first, second]
    return None


def _with_voc_masks(
    images: list[Path], masks: list[Path], folder: Path, options: DataOptions, notify: Notify
) -> tuple[list[Path], list[Path]]:
    """VOC has masks for only some of its images, and lists those of each split."""
    lists = folder.parent / "ImageSets" / "Segmentation"
    if len(listed := listed_for_split(images, lists, options, notify)) < len(images):
        names = _bare_names(listed)
        return listed, [mask for mask in masks if _bare_names([mask]) <= names]
    names = _bare_names(masks)
    kept = [image for image in images if _bare_names([image]) <= names]
    if len(kept) < len(images):
        notify(f"{folder} has masks for {len(kept)} of {len(images)} images, so those are used.")
    return kept, masks


def _are_mostly_pairs(inputs: Iterable[Path], answers: Iterable[Path]) -> bool:
    """A few missing partners are an error to name, and no sign of another kind of set."""
    before, after = _bare_names(inputs), _bare_names(answers)
    return len(before & after) > len(before | after) / 2


def _bare_names(paths: Iterable[Path]) -> set[str]:
    return {_ROLE_ENDING.sub("", path.stem.lower()) for path in paths}


def _matched(files: Sequence[list[Path]], roots: Sequence[Path], are_masks: bool) -> Pairs:
    inputs, answers = (_by_name(*side) for side in zip(roots, files, strict=True))
    if answers.keys() != inputs.keys():
        answers = _without_endings(answers, inputs)
    if answers.keys() != inputs.keys():
        inputs = _without_endings(inputs, answers)
    if answers.keys().isdisjoint(inputs):  # One side may lie a folder deeper, as in LR/X2.
        flat = [{n.rpartition("/")[2]: p for n, p in side.items()} for side in (inputs, answers)]
        if [len(side) for side in flat] == [len(inputs), len(answers)]:
            inputs, answers = flat
    for have, lack, root in ((inputs, answers, roots[1]), (answers, inputs, roots[0])):
        if alone := [str(path) for name, path in have.items() if name not in lack]:
            raise InputError(
                f"{len(alone)} file(s) have no match in {root}: {elide(alone)}. Give each input "
                f"one {'mask' if are_masks else 'target'} of the same name, or remove it."
            )
    if not inputs:
        raise InputError(f"{roots[0]} holds no samples. Check the folder.")
    return Pairs(list(inputs.values()), [answers[name] for name in inputs], are_masks)


def _without_endings(files: dict[str, Path], others: dict[str, Path]) -> dict[str, Path]:
    """Unchanged if two files would then have one name."""
    found = {n if n in others else _ROLE_ENDING.sub("", n): path for n, path in files.items()}
    return found if len(found) == len(files) else files


def _by_name(root: Path, paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        name = path.relative_to(root).with_suffix("").as_posix().lower()
        if found.setdefault(name, path) != path:
            raise InputError(f"{found[name]} and {path} have the same name. Keep one of them.")
    return found
