"""A folder with a file for each sample: flat, sorted into classes, or paired with answers."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from quantize_tool.inputs.datasets.class_names import index_labels
from quantize_tool.inputs.datasets.fingerprints import content_digest, fingerprint
from quantize_tool.inputs.datasets.source import SPLIT_NAMES, DataOptions, preferred_split
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError

_HASHED_FILES = 64
_INPUTS = ("images", "image", "imgs", "img", "jpegimages", "inputs", "input")
_MASKS = ("masks", "mask", "annotations", "labels", "segmentationclass", "gt", "ground_truth")
_TARGETS = ("targets", "target")
#: These may as well be two classes.
_BEFORE_AND_AFTER = (("noisy", "clean"), ("lr", "hr"), ("low", "high"), ("blur", "sharp"))
_ROLE_SUFFIX = re.compile(r"[-_.](mask|label|seg|segmentation|gt|target)$")


@dataclass(frozen=True)
class Samples:
    folder: Path
    paths: list[Path]
    labels: Tensor | None = None
    class_names: list[str] | None = None
    #: Each sample's mask or target, if it has one.
    answers: list[Path] = field(default_factory=list)
    are_masks: bool = False

    def fingerprint(self) -> str:
        files = [*self.paths, *self.answers]
        facts = [(file.relative_to(self.folder).as_posix(), file.stat().st_size) for file in files]
        sampled = map(content_digest, files[:: max(1, len(files) // _HASHED_FILES)])
        return fingerprint([*facts, *sampled])


def find_samples(
    folder: Path, kinds: Sequence[tuple[str, ...]], options: DataOptions, notify: Notify
) -> Samples:
    """The folder's samples of the commonest kind. `kinds` are the suffixes of each kind."""
    folder = _one_split(folder, options, notify)
    files, hidden = _list_files(folder)
    paths = max(([f for f in files if f.suffix.lower() in kind] for kind in kinds), key=len)
    if not paths:
        raise InputError(
            f"{folder} holds no images ({elide(kinds[0], 5)}), no WAV files and no IDX files. If "
            "the data is a file inside it, pass that file."
        )
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        if path.parent != folder:
            groups.setdefault(folder / path.relative_to(folder).parts[0], []).append(path)
    samples = _paired(folder, groups, options, notify)
    if samples is not None:
        used = {*samples.paths, *samples.answers}
    else:
        used = {path for group in groups.values() for path in group} or set(paths)
    if stray := sorted({*files, *hidden} - used):
        names = elide(path.relative_to(folder) for path in stray)
        notify(f"{folder}: skipped {len(stray)} item(s), hidden or not part of the set: {names}.")
    return samples or _in_classes(folder, groups, sorted(used), options, notify)


def _in_classes(
    folder: Path,
    groups: dict[Path, list[Path]],
    paths: list[Path],
    options: DataOptions,
    notify: Notify,
) -> Samples:
    if len(groups) < 2 and not {group.name for group in groups} & set(options.class_names or ()):
        notify(f"{folder}: the files are not sorted into classes, so they have no labels.")
        return Samples(folder, paths)
    classes = [path.relative_to(folder).parts[0] for path in paths]
    return Samples(folder, paths, *index_labels(classes, options, str(folder), notify))


def _paired(
    folder: Path, groups: dict[Path, list[Path]], options: DataOptions, notify: Notify
) -> Samples | None:
    named = {group.name.lower(): group for group in groups}
    pairs = [(first, second) for first in _INPUTS for second in (*_MASKS, *_TARGETS)]
    if options.task == "regression" or (options.task is None and options.outputs is None):
        pairs += [pair for pair in _BEFORE_AND_AFTER if _may_pair(pair, named, groups, options)]
    found = next((pair for pair in pairs if set(pair) <= set(named)), None)
    if found is None:
        return None
    # Some sets have their parts inside each of the two folders.
    roots = [_one_split(named[name], options, notify) for name in found]
    inputs, answers = (
        _by_name(root, [path for path in groups[named[name]] if path.is_relative_to(root)])
        for name, root in zip(found, roots, strict=True)
    )
    if answers.keys() != inputs.keys():
        answers = {n if n in inputs else _ROLE_SUFFIX.sub("", n): p for n, p in answers.items()}
    are_masks = options.task == "segmentation" or (
        options.task != "regression" and found[1] in _MASKS
    )
    for have, lack, root in ((inputs, answers, roots[1]), (answers, inputs, roots[0])):
        if alone := [str(path) for name, path in have.items() if name not in lack]:
            raise InputError(
                f"{len(alone)} file(s) have no match in {root}: {elide(alone)}. Give each input "
                f"one {'mask' if are_masks else 'target'} of the same name, or remove it."
            )
    if not inputs:
        raise InputError(f"{roots[0]} holds no samples. Check the folder.")
    matched = [answers[name] for name in inputs]
    return Samples(folder, list(inputs.values()), answers=matched, are_masks=are_masks)


def _may_pair(
    pair: tuple[str, str],
    named: dict[str, Path],
    groups: dict[Path, list[Path]],
    options: DataOptions,
) -> bool:
    if set(pair) != set(named):
        return False
    first, second = ({path.stem for path in groups[named[name]]} for name in pair)
    return options.task == "regression" or first == second


def _by_name(root: Path, paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        name = path.relative_to(root).with_suffix("").as_posix().lower()
        if found.setdefault(name, path) != path:
            raise InputError(f"{found[name]} and {path} have the same name. Keep one of them.")
    return found


def _one_split(folder: Path, options: DataOptions, notify: Notify) -> Path:
    """The subfolder for the split, where subfolders have names like train and test."""
    visible = (path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))
    inner = {path.name.lower(): path for path in visible}
    if not inner or not set(inner) <= set(SPLIT_NAMES):
        return folder
    chosen = inner[preferred_split(inner, options)]
    notify(f"Using the files in {chosen}.")
    return chosen


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _list_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files in a fixed order, and what is hidden or links back to a folder above."""
    files: list[Path] = []
    hidden: list[Path] = []

    def refuse(error: OSError) -> None:
        raise error

    for parent_name, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        parent = Path(parent_name)
        for name in list(folders):
            links_back = parent.resolve().is_relative_to((parent / name).resolve())
            if _is_hidden(name) or links_back:
                folders.remove(name)
                hidden.append(parent / name)
        for name in names:
            (hidden if _is_hidden(name) else files).append(parent / name)
    return sorted(files), hidden
