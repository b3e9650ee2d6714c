"""Choose the reader for the examples of a model that generates."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from quantize_tool.inputs.datasets.fingerprints import content_digest, fingerprint
from quantize_tool.inputs.datasets.loading import explaining_reads
from quantize_tool.inputs.datasets.recordings import AUDIO_SUFFIXES
from quantize_tool.inputs.datasets.sample_sets import TABLE_SUFFIXES
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.examples import speech, texts
from quantize_tool.inputs.examples.chats import read_chat
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.file_kinds import FileKind, file_kind
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.models.generating import Writes
from quantize_tool.inputs.tables.loading import is_tokenized, opened_table
from quantize_tool.inputs.tables.tokenizing import cleaned
from quantize_tool.inputs.user_code import names_python_file
from quantize_tool.support.errors import InputError

_HASHED_FILES = 64


@dataclass(frozen=True)
class Examples:
    examples: list[Example]
    files: tuple[Path, ...] = ()

    @classmethod
    def of_recordings(cls, examples: list[Example], *others: Path) -> "Examples":
        return cls(examples, (*(e.source for e in examples if isinstance(e.source, Path)), *others))

    @property
    def fingerprint(self) -> str:
        parts = [each.source for each in self.examples if isinstance(each.source, str | tuple)]
        some_files = self.files[:: len(self.files) // _HASHED_FILES + 1]
        references = (each.reference for each in self.examples)
        return fingerprint([*(parts or map(content_digest, some_files)), *references])


def load_examples(
    spec: Any, writes: Writes, options: DataOptions, name: str, notify: Notify
) -> Examples | None:
    """None if the data is of another kind, such as token IDs or a Dataset."""
    if not isinstance(spec, str):
        return None if writes.hears else _in_memory(spec, writes, name, notify)
    if names_python_file(spec):
        return None
    path, notify = Path(spec).expanduser(), cache(notify)
    with explaining_reads(path):
        if path.is_dir():
            if not writes.hears:
                return None
            examples, files = speech.recordings_in(path, options, notify)
            return Examples.of_recordings(examples, *files)
        kind, suffix = file_kind(path), path.suffix.lower()
        if writes.hears and suffix in AUDIO_SUFFIXES:
            return Examples.of_recordings([Example(path, None, str(path))])
        if not (kind is FileKind.PARQUET or (kind is FileKind.OTHER and suffix in TABLE_SUFFIXES)):
            return None
        if writes.hears:
            listed = speech.listed_recordings(path, options, notify)
            return Examples.of_recordings(listed, path) if listed else None
        with opened_table(path, kind, options, notify) as table:
            if is_tokenized(table, options):
                return None
            continues = writes is Writes.CONTINUATION
            read = texts.texts_to_continue if continues else texts.texts_to_translate
            return Examples(read(table, options), (path,))


def _in_memory(rows: Any, writes: Writes, name: str, notify: Notify) -> Examples | None:
    """A list of texts, of pairs of texts, or of chats."""
    if not isinstance(rows, list | tuple) or not rows:
        return None
    places = [f"Row {number} of {name}" for number in range(len(rows))]
    if all(isinstance(row, str) for row in rows):
        found = [Example(cleaned(t.strip()), None, p) for t, p in zip(rows, places, strict=True)]
        if not (kept := [each for each in found if each.source]):
            raise InputError(f"Every text in {name} is blank. Check it.")
        if len(kept) < len(found):
            notify(f"{name}: skipped {len(found) - len(kept)} blank text(s).")
        return Examples(kept)
    if not all(isinstance(row, list | tuple) and row for row in rows):
        return None
    if all(len(row) == 2 and all(isinstance(text, str) for text in row) for row in rows):
        pairs = zip(rows, places, strict=True)
        return Examples([Example(cleaned(a), cleaned(b), place) for (a, b), place in pairs])
    is_chat = isinstance(rows[0][0], dict) and not {"role", "from"}.isdisjoint(rows[0][0])
    if is_chat and writes is Writes.CONTINUATION:
        return Examples(
            list(map(Example, map(read_chat, rows, places), [None] * len(rows), places))
        )
    return None
