"""A folder with a file for each sample: flat, sorted into classes, or paired with answers."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quantize_tool.inputs.datasets.class_names import index_labels
from quantize_tool.inputs.datasets.pairs import paired_files, paired_folders
from quantize_tool.inputs.datasets.sample_files import SampleFiles, fingerprint_of
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.datasets.splits import is_hidden, one_split
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option


@dataclass(frozen=True)
class Samples(SampleFiles):
    """Those of a folder, which are all on disk."""

    paths: list[Path]
    answers: list[Path] = field(default_factory=list)

    def fingerprint(self) -> str:
        return fingerprint_of([*self.paths, *self.answers], self.folder)


def find_samples(
    folder: Path, kinds: Sequence[tuple[str, ...]], options: DataOptions, notify: Notify
) -> Samples:
    """The folder's samples of the commonest kind. `kinds` are the suffixes of each kind."""
    folder = one_split(folder, options, notify)
    files, hidden = list_files(folder)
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
    pairs = (
        paired_folders(groups, options, notify) if groups else paired_files(folder, paths, options)
    )
    if pairs is not None:
        used = {*pairs.inputs, *pairs.answers}
    else:
        used = {path for group in groups.values() for path in group} or set(paths)
    note_skipped(folder, {*files, *hidden} - used, notify)
    if pairs is not None:
        return Samples(folder, pairs.inputs, answers=pairs.answers, are_masks=pairs.are_masks)
    if options.task is None and paths[0].suffix.lower() in kinds[0] and _has_boxes(files, paths):
        notify(
            f"{folder} seems to hold boxes. To score a detector on them, name a function that "
            f"decodes its outputs with {Option('decode', 'FILE.py:NAME')}."
        )
    return _in_classes(folder, groups, sorted(used), options, notify)


def note_skipped(folder: Path, stray: Collection[Path], notify: Notify) -> None:
    if stray:
        names = elide(path.relative_to(folder) for path in sorted(stray))
        notify(f"{folder}: skipped {len(stray)} item(s), hidden or not part of the set: {names}.")


def _has_boxes(files: list[Path], images: list[Path]) -> bool:
    names = {image.stem for image in images}
    return any(
        (file.suffix in (".xml", ".txt") and file.stem in names)
        or (file.suffix == ".json" and "annotations" in f"{file.parent.name}/{file.name}")
        for file in files
    )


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


def list_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files in a fixed order, and what is hidden or links back to a folder above."""
    files: list[Path] = []
    hidden: list[Path] = []

    def refuse(error: OSError) -> None:
        raise error

    for parent_name, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        parent = Path(parent_name)
        for name in list(folders):
            links_back = parent.resolve().is_relative_to((parent / name).resolve())
            if is_hidden(name) or links_back:
                folders.remove(name)
                hidden.append(parent / name)
        for name in names:
            (hidden if is_hidden(name) else files).append(parent / name)
    return sorted(files), hidden
