"""Find a detector's images, and any boxes that were drawn on them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from quantize_tool.inputs.datasets import image_files
from quantize_tool.inputs.datasets.annotations import Annotations
from quantize_tool.inputs.datasets.coco import find_coco, read_coco
from quantize_tool.inputs.datasets.folders import list_files, note_skipped
from quantize_tool.inputs.datasets.pairs import INPUTS
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.datasets.splits import is_hidden, listed_for_split, one_split, subfolders
from quantize_tool.inputs.datasets.voc import read_voc
from quantize_tool.inputs.datasets.yolo import NAME_FILES, read_yolo
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.support.errors import InputError

#: What the folder that stands beside the images' may be called.
_BOX_FOLDERS = ("labels", "annotations", "label", "annots", "xmls")


def find_boxes(folder: Path, options: DataOptions, notify: Notify) -> Annotations | list[Path]:
    """The annotated images, or else the images alone."""
    if not (coco := find_coco(folder, options)):
        folder = one_split(folder, options, notify)
    if coco := coco or find_coco(folder, options):
        notify(f"Using the boxes in {coco}.")
        return read_coco(coco, notify)
    inner = subfolders(folder)
    own = next((inner[name] for name in INPUTS if name in inner), None)
    root = one_split(own, options, notify) if own else folder
    files, hidden = list_files(root)
    if not (images := [file for file in files if file.suffix.lower() in image_files.SUFFIXES]):
        raise InputError(
            f"{root} holds no images ({elide(image_files.SUFFIXES, 5)}). If the data is a file "
            "inside it, pass that file."
        )
    found: Annotations | list[Path] = images
    as_xml, as_text = (_box_files(images, suffix, notify) for suffix in (".xml", ".txt"))
    # A set that is not UTF-8 would say so once for each image.
    once = _without_repeats(notify)
    if as_xml:
        listed = listed_for_split(images, folder / "ImageSets" / "Main", options, notify)
        if bare := [image for image in listed if image not in as_xml]:
            notify(f"{root}: left out {len(bare)} image(s) without an XML file: {elide(bare)}.")
        found = read_voc({image: as_xml[image] for image in listed if image in as_xml}, once)
        if not found.images:
            raise InputError(f"None of the images listed in {folder} has an XML file. Check it.")
    elif as_text:
        if count := len(images) - len(as_text):
            notify(f"{root}: {count} image(s) have no text file, so they show nothing to find.")
        found = read_yolo(images, as_text, once)
    used = {*images, *as_xml.values(), *as_text.values()}
    note_skipped(
        root, {file for file in (*files, *hidden) if file.name not in NAME_FILES} - used, notify
    )
    return found


def _box_files(images: Sequence[Path], suffix: str, notify: Notify) -> dict[Path, Path]:
    """By image, its file: beside it, or at the same place under a folder such as `labels`."""

    @cache
    def files_in(folder: Path) -> dict[str, Path]:
        files = (
            (f for f in folder.iterdir() if f.suffix.lower() == suffix) if folder.is_dir() else ()
        )
        return {file.stem.lower(): file for file in sorted(files) if not is_hidden(file.name)}

    twins = {folder: _twins(folder) for folder in dict.fromkeys(path.parent for path in images)}
    found = {}
    for image in images:
        for folder in (*twins[image.parent], image.parent):
            if file := files_in(folder).get(image.stem.lower()):
                found[image] = file
                break
    # Text beside the images may be anything, such as a licence.
    folders = [twin for each in twins.values() for twin in each] + [*twins] * (suffix == ".xml")
    others = {file for folder in folders for file in files_in(folder).values()} - {*found.values()}
    alone = sorted(file for file in others if file.name not in NAME_FILES)
    if alone and found:
        raise InputError(
            f"{len(alone)} file(s) of boxes have no image of the same name: {elide(alone)}. Add "
            "the images, or remove those."
        )
    if alone:  # They may be something else, such as lists of the splits.
        notify(f"No image has the name of {elide(alone)}, so those give no labels.")
    return found


def _twins(folder: Path) -> list[Path]:
    """For set/images/val, the folders such as set/labels/val."""
    for images in (folder, *folder.parents):
        if images.name.lower() in INPUTS:
            beside = subfolders(images.parent)
            return [beside[n] / folder.relative_to(images) for n in _BOX_FOLDERS if n in beside]
    return []


def _without_repeats(notify: Notify) -> Notify:
    """Passes on the first of the notices that end in the same word."""
    endings: set[str] = set()

    def once(text: str) -> None:
        if (ending := text.split()[-1]) not in endings:
            endings.add(ending)
            notify(text)

    return once
