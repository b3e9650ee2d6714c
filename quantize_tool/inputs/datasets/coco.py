"""Boxes in COCO's format: one JSON file with images, annotations and categories."""

import json
import re
from pathlib import Path
from typing import Any

from quantize_tool.inputs import limits
from quantize_tool.inputs.datasets.annotations import AnnotatedImage, Annotations, Box, numbers_at
from quantize_tool.inputs.datasets.sample_files import locate
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.datasets.splits import is_hidden, named_for_split, read_text, subfolders
from quantize_tool.inputs.messages import Notify, elide, explained
from quantize_tool.inputs.tables.notation import is_set
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError

#: COCO ships these beside its boxes.
_OTHER_KINDS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


def is_coco(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    head = next(TextFile.open(path, lambda _: None).chunks(), "")
    has_lists = re.search(r'"(images|annotations)"\s*:\s*\[\s*\{', head)
    return bool(has_lists and re.search(r'"(file_name|bbox)"\s*:', head))


def find_coco(folder: Path, options: DataOptions) -> Path | None:
    """The file for the split, in the folder or in its `annotations`."""
    folders = filter(None, (folder, subfolders(folder).get("annotations")))
    files = [f for each in folders for f in sorted(each.glob("*.json")) if not is_hidden(f.name)]
    files = [file for file in files if not file.name.startswith(_OTHER_KINDS)]
    # One that is named so is read even if it is damaged, or the labels would vanish unexplained.
    files = [file for file in files if re.search("coco|^instances", file.name) or is_coco(file)]
    if len(files := named_for_split(files, options)) > 1:
        raise InputError(f"{folder} has several COCO files: {elide(files)}. Pass one of them.")
    return files[0] if files else None


def read_coco(path: Path, notify: Notify) -> Annotations:
    limits.check_table(path, path.stat().st_size)
    with explained(f"Cannot read {path}", "Correct it, or export it again as COCO JSON."):
        content = json.loads(read_text(path, notify))
    categories = _by_id(_entries(content, "categories", ("id", "name"), path))
    names = {key: str(entry["name"]).strip() for key, (_, entry) in categories.items()}
    images = _by_id(_entries(content, "images", ("id", "file_name"), path))
    places, entries = zip(*images.values(), strict=True)
    files = locate([str(entry["file_name"]) for entry in entries], places, path)
    found = {
        key: AnnotatedImage(file, [], _size(place, entry), place)
        for (key, (place, entry)), file in zip(images.items(), files, strict=True)
    }
    for place, entry in _entries(content, "annotations", ("image_id", "category_id", "bbox"), path):
        for key, known, kind in (("image_id", found, "image"), ("category_id", names, "category")):
            if str(entry[key]) not in known:
                raise InputError(
                    f"{place} has the {key} {entry[key]}, but no {kind} has that id. Add the "
                    f"{kind}, or remove the annotation."
                )
        if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
            raise InputError(f"{place} needs a bbox of [left, top, width, height]. Correct it.")
        left, top, width, height = numbers_at(place, entry["bbox"])
        is_crowd = is_set(entry.get("iscrowd"))
        corners = left, top, left + width, top + height
        box = Box(place, names[str(entry["category_id"])], corners, is_crowd)
        found[str(entry["image_id"])].boxes.append(box)
    classes = [names[key] for key in sorted(names, key=lambda key: (len(key), key))]
    return Annotations("COCO", list(found.values()), [path], classes)


def _entries(content: Any, key: str, fields: tuple[str, ...], path: Path) -> list[tuple[str, Any]]:
    """Each entry of one of the file's lists, after its place."""
    entries = content.get(key, []) if isinstance(content, dict) else None
    if not isinstance(entries, list) or (key == "images" and not entries):
        raise InputError(f"{path} has no list of {key}. Export it again as COCO JSON.")
    found = []
    for number, entry in enumerate(entries, 1):
        given = entry if isinstance(entry, dict) else {}
        known_as = f" (id {given['id']})" if "id" in given else ""
        found.append((f"Entry {number}{known_as} of the {key} in {path}", entry))
        if missing := [field for field in fields if given.get(field) is None]:
            raise InputError(f"{found[-1][0]} has no {missing[0]}. Correct or remove it.")
    return found


def _by_id(entries: list[tuple[str, Any]]) -> dict[str, tuple[str, Any]]:
    found: dict[str, tuple[str, Any]] = {}
    for place, entry in entries:
        if found.setdefault(str(entry["id"]), (place, entry))[0] != place:
            raise InputError(f"{place} has the id of an earlier one. Give each its own.")
    return found


def _size(place: str, entry: dict[str, Any]) -> tuple[float, float]:
    height, width = numbers_at(place, [entry.get(side) or 0 for side in ("height", "width")])
    return height, width
