"""Read a set of images or recordings, wherever their files and their labels are kept."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from quantize_tool.inputs.datasets.annotations import Annotations
from quantize_tool.inputs.datasets.audio_folders import read_audio_folder
from quantize_tool.inputs.datasets.box_folders import find_boxes
from quantize_tool.inputs.datasets.box_labels import read_annotated
from quantize_tool.inputs.datasets.coco import is_coco, read_coco
from quantize_tool.inputs.datasets.image_folders import read_image_folder
from quantize_tool.inputs.datasets.labels import with_labels
from quantize_tool.inputs.datasets.recordings import is_recording
from quantize_tool.inputs.datasets.sample_files import SampleFiles, fingerprint_of
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.datasets.splits import is_hidden, named_for_split
from quantize_tool.inputs.file_kinds import FileKind, file_kind
from quantize_tool.inputs.messages import Notify
from quantize_tool.support.batches import Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.options import Option

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet")


def read_samples(
    samples: SampleFiles, options: DataOptions, notify: Notify, tables: tuple[Path, ...] = ()
) -> LoadedData:
    """`tables` are the files that list the samples, or hold them."""
    read = read_audio_folder if is_recording(samples.paths[0]) else read_image_folder
    loaded = read(samples, options, notify)
    assert isinstance(loaded.data, Rows)
    files = [file for file in (*samples.paths, *samples.answers) if isinstance(file, Path)]
    return replace(
        loaded,
        data=with_labels(loaded.data, samples.labels),
        class_names=samples.class_names,
        files=(*tables, *files),
        fingerprint=fingerprint_of([*tables, *files], samples.folder),
    )


def read_listed_samples(path: Path, options: DataOptions, notify: Notify) -> LoadedData | None:
    """A detector's set, or a table of files. None if `path` is neither."""
    if options.tokenizer is not None:
        return None
    if is_coco(path):
        if options.task != "detection":
            raise InputError(
                f"{path} holds COCO boxes. Name a function that decodes the model's boxes with "
                f"{Option('decode', 'FILE.py:NAME')}, or pass the folder of images alone."
            )
        return _with_boxes(read_coco(path, notify), path, options, notify)
    if tables := _tables_at(path, options):
        # Imported here, so that other runs do not pay for loading pyarrow.
        from quantize_tool.inputs.datasets.file_tables import open_if_of_files
        from quantize_tool.inputs.datasets.table_samples import samples_in

        once = cache(notify)  # A table is read more than once.
        if opened := [table for file in tables if (table := open_if_of_files(file, options, once))]:
            if path.is_dir():
                notify(f"Using the {len(opened)} file(s) from {opened[0].path} on.")
            return read_samples(samples_in(opened, path, options), options, notify, tuple(tables))
    if options.task != "detection" or not path.is_dir():
        return None
    if isinstance(found := find_boxes(path, options, notify), Annotations):
        return _with_boxes(found, path, options, notify)
    return read_samples(SampleFiles(path, found), options, notify)


def _tables_at(path: Path, options: DataOptions) -> list[Path]:
    """The table itself, or a folder's Parquet files for the split, as the Hub lays them out."""
    if not path.is_dir():
        kind = file_kind(path)
        is_text = kind is FileKind.OTHER and path.suffix.lower() in TABLE_SUFFIXES[:-1]
        return [path] * (is_text or kind is FileKind.PARQUET)
    files = sorted([*path.glob("*.parquet"), *path.glob("data/*.parquet")])
    parts = [file for file in files if not is_hidden(file.name) and file.stem != "metadata"]
    return named_for_split(parts, options)


def _with_boxes(found: Annotations, path: Path, options: DataOptions, notify: Notify) -> LoadedData:
    files = [*found.files, *(image.path for image in found.images)]
    loaded = read_annotated(found, path, options, notify)
    return replace(loaded, files=tuple(files), fingerprint=fingerprint_of(files, path))
