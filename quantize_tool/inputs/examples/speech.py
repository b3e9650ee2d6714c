"""Recordings and their transcripts: in a folder, or listed in a table."""

from collections.abc import Callable, Iterator
from pathlib import Path

from quantize_tool.inputs.datasets.folders import _list_files, _one_split
from quantize_tool.inputs.datasets.recordings import AUDIO_SUFFIXES
from quantize_tool.inputs.datasets.source import DataOptions
from quantize_tool.inputs.examples.example import Example, plain
from quantize_tool.inputs.examples.texts import placed_cells
from quantize_tool.inputs.messages import Notify, elide
from quantize_tool.inputs.tables.table import Column, Table
from quantize_tool.inputs.tables.text_files import TextFile
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

TRANSCRIPT_NAMES = ("transcription", "transcript", "text", "sentence", "target")
_LISTS = ("metadata.csv", "metadata.tsv", "metadata.jsonl")


def recordings_in(
    folder: Path, options: DataOptions, open_table: Callable[[Path], Table], notify: Notify
) -> tuple[list[Example], list[Path]]:
    """The folder's recordings, and all the files that they come from."""
    folder = _one_split(folder, options, notify)
    files, _ = _list_files(folder)
    sounds = [file for file in files if file.suffix.lower() in AUDIO_SUFFIXES]
    if not sounds:
        raise InputError(f"{folder} holds no recordings ({elide(AUDIO_SUFFIXES, 5)}). Check it.")
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    lists = [file for file in files if file.name.lower() in _LISTS]
    transcripts: dict[Path, str | None] = {}
    if options.target_column != "none":
        for table in map(open_table, lists):
            listed = listed_recordings(table, options)
            transcripts |= {_key(Path(str(each.source))): each.reference for each in listed}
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
    return examples, [*sounds, *texts, *lists]


def listed_recordings(table: Table, options: DataOptions) -> list[Example]:
    """A table's recordings, whose paths start from its folder."""
    paths = next(filter(_holds_recordings, table.columns), None)
    if paths is None:
        raise InputError(
            f"{table.path} has no column with the paths of recordings. Add one, or give a folder."
        )
    others = [column for column in table.columns if column.holds_words and column is not paths]
    spoken = table.named(TRANSCRIPT_NAMES) or (others[0] if len(others) == 1 else None)
    if choice := options.target_column:
        spoken = None if choice == "none" else table.chosen(str(Option("target_column")), choice)[0]
    table.notify(
        f"{table.path}: the recordings are {paths}, and the transcripts {spoken or 'none'}."
    )
    cells = placed_cells(table, spoken) if spoken else None
    examples = []
    for name, place in placed_cells(table, paths):
        path = table.path.parent / str(name).replace("\\", "/")
        if not path.is_file():
            raise InputError(f"{place} names {path}, which does not exist. Correct or remove it.")
        # A recording of silence has an empty transcript.
        reference = None if cells is None else plain(str(next(cells)[0] or ""))
        examples.append(Example(path, reference, str(path)))
    return examples


def _holds_recordings(column: Column) -> bool:
    return column.holds_words and Path(column.sample[0].as_py()).suffix.lower() in AUDIO_SUFFIXES


def _key(path: Path) -> Path:
    return path.parent.resolve() / plain(path.stem)


def _transcripts_in(file: Path, notify: Notify) -> Iterator[tuple[Path, str]]:
    """One recording's, in a file of its name; or, as in LibriSpeech, a line for each of several."""
    text = plain("".join(TextFile.open(file, notify).chunks()))
    if not file.name.lower().endswith(".trans.txt"):
        yield _key(file), " ".join(text.split())
        return
    for name, *words in filter(None, map(str.split, text.splitlines())):
        yield _key(file.with_name(f"{Path(name).name}.txt")), " ".join(words)
