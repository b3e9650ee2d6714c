"""Recordings and their transcripts: in a folder, or in a table."""

from collections.abc import Iterator
from pathlib import Path

from quantize_tool.inputs.datasets.file_tables import files_in, holds_files, open_if_of_files
from quantize_tool.inputs.datasets.folders import list_files
from quantize_tool.inputs.datasets.recordings import AUDIO_SUFFIXES, is_recording
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.datasets.splits import named_for_split, one_split, read_text
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.examples.texts import placed_cells
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.tables.tokenizing import cleaned
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

_TRANSCRIPT_NAMES = ("transcription", "transcript", "text", "sentence", "target")
_LISTS = ("metadata.csv", "metadata.tsv", "metadata.jsonl")


def recordings_in(
    folder: Path, options: DataOptions, notify: Notify
) -> tuple[list[Example], list[Path]]:
    """The folder's recordings, and the other files that were read for them."""
    folder = one_split(folder, options, notify)
    files, _ = list_files(folder)
    sounds = list(filter(is_recording, files))
    if not sounds:
        shards = named_for_split([file for file in files if file.suffix == ".parquet"], options)
        parts = (listed_recordings(shard, options, notify) or () for shard in shards)
        if found := [example for part in parts for example in part]:
            return found, shards
        raise InputError(f"{folder} holds no recordings ({elide(AUDIO_SUFFIXES, 5)}). Check it.")
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    lists = [file for file in files if file.name.lower() in _LISTS]
    transcripts: dict[Path, str | None] = {}
    if options.target_column != "none":
        for file in lists:
            if (listed := listed_recordings(file, options, notify)) is None:
                raise InputError(f"{file} names no recording. Give each name with its suffix.")
            transcripts |= {_key(Path(each.place)): each.reference for each in listed}
        for file in texts:
            transcripts |= _transcripts_in(file, notify)
    examples = [Example(file, transcripts.get(_key(file)), str(file)) for file in sounds]
    lacking = [each.place for each in examples if each.reference is None]
    if 0 < len(lacking) < len(examples):
        raise InputError(
            f"{len(lacking)} of the {len(examples)} recordings have no transcript: "
            f"{elide(lacking)}. Add those, or use none with {Option('target_column', 'none')}."
        )
    notify(f"{folder}: {len(sounds)} recordings, {'without' if lacking else 'with'} transcripts.")
    return examples, [*texts, *lists]


def listed_recordings(path: Path, options: DataOptions, notify: Notify) -> list[Example] | None:
    """None if the table has no column of files."""
    if (table := open_if_of_files(path, options, notify)) is None:
        return None
    # Beside a recording's content there is often the path that it once had.
    sounds = min(filter(holds_files, table.columns), key=lambda column: column.holds_words)
    others = [column for column in table.columns if column.holds_words and not holds_files(column)]
    spoken = table.named(_TRANSCRIPT_NAMES) or (others[0] if len(others) == 1 else None)
    if choice := options.target_column:
        spoken = None if choice == "none" else table.chosen(str(Option("target_column")), choice)[0]
    notify(f"{path}: the recordings are {sounds}, and the transcripts {spoken or 'are not given'}.")
    files = files_in(table, sounds)
    if spoken is None:
        return [Example(file, None, str(file)) for file in files]
    # A recording of silence has an empty transcript.
    transcripts = (cleaned(str(cell or "")) for cell, _ in placed_cells(table, spoken))
    return list(map(Example, files, transcripts, map(str, files)))


def _key(path: Path) -> Path:
    return path.parent.resolve() / cleaned(path.stem)


def _transcripts_in(file: Path, notify: Notify) -> Iterator[tuple[Path, str]]:
    """One recording's, in a file of its name; or, as in LibriSpeech, a line for each of several."""
    text = cleaned(read_text(file, notify))
    if not file.name.lower().endswith(".trans.txt"):
        yield _key(file), " ".join(text.split())
        return
    for name, *words in filter(None, map(str.split, text.splitlines())):
        yield _key(file.with_name(f"{Path(name).name}.txt")), " ".join(words)
