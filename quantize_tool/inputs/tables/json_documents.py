"""A JSON file that is one document: a list of objects, or SQuAD's articles."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tables.notation import is_set
from quantize_tool.inputs.tables.table import Block, Table, no_rows
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError

_OPENING = re.compile(r'\s*(?:\[\s*\{|\{[^\[]*"data"\s*:\s*\[|\{\s*\n)')


def is_json_document(lines: list[str]) -> bool:
    return bool(_OPENING.match("\n".join(line[:2000] for line in lines[:20])))


def read_json_document(file: TextFile, notify: Notify) -> Table:
    try:
        document = json.loads("".join(file.chunks()))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file.path} is not valid JSON at line {error.lineno}, column {error.colno} "
            f"({error.msg}). Correct it, or save it again."
        ) from error
    records: list[dict[str, Any]] = []
    for number, item in enumerate(_objects(document, "data", str(file.path)), 1):
        is_article = "paragraphs" in item
        records += _questions(item, f"Article {number} of {file.path}") if is_article else [item]
    if not records:
        raise no_rows(file.path)
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = [pa.array([record.get(name) for record in records]) for name in names]
    block = Block(cells, 1 + np.arange(len(records)))
    return Table(file.path, names, lambda: iter([block]), notify, unit="Entry")


def _objects(parent: Any, key: str, place: str) -> list[dict[str, Any]]:
    found = parent.get(key) if isinstance(parent, dict) else parent
    if not (isinstance(found, list) and all(isinstance(item, dict) for item in found)):
        raise InputError(
            f"{place} has no list of objects under '{key}'. Lay it out as SQuAD is, or write one "
            "JSON object on each line."
        )
    return found


def _questions(article: dict[str, Any], place: str) -> Iterator[dict[str, Any]]:
    for paragraph in _objects(article, "paragraphs", place):
        for asked in _objects(paragraph, "qas", place):
            yield {
                "question": asked.get("question"),
                "context": paragraph.get("context"),
                "answers": [] if is_set(asked.get("is_impossible")) else asked.get("answers", []),
            }
