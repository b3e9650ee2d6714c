"""Choose the reader for a data source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from quantize_tool.inputs.datasets import image_files
from quantize_tool.inputs.datasets.array_files import read_arrays
from quantize_tool.inputs.datasets.arrays import rows_from_arrays
from quantize_tool.inputs.datasets.fingerprints import content_digest, fingerprint
from quantize_tool.inputs.datasets.folders import find_samples
from quantize_tool.inputs.datasets.idx import find_idx_images, is_idx_images, read_idx_pair
from quantize_tool.inputs.datasets.recordings import AUDIO_SUFFIXES
from quantize_tool.inputs.datasets.sample_sets import (
    TABLE_SUFFIXES,
    read_listed_samples,
    read_samples,
)
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.datasets.user_datasets import read_user_data
from quantize_tool.inputs.file_kinds import FileKind, file_kind
from quantize_tool.inputs.messages import Notify
from quantize_tool.inputs.tensor_files import TENSOR_FILE_KINDS
from quantize_tool.inputs.user_code import names_python_file
from quantize_tool.support.errors import InputError, is_out_of_memory
from quantize_tool.support.options import Option


def load_data(spec: str, options: DataOptions, *, trust: bool, notify: Notify) -> LoadedData:
    if names_python_file(spec):
        return read_user_data(spec, options, notify)
    path = Path(spec).expanduser()
    with explaining_reads(path):
        if listed := read_listed_samples(path, options, notify):
            return listed
        if not path.is_dir():
            loaded = _read_file(path, options, trust, notify)
        elif images := find_idx_images(path, options):
            loaded = _read_file(images, options, trust, notify)
        else:
            return _read_folder(path, options, notify)
        return replace(loaded, fingerprint=fingerprint(map(content_digest, loaded.files)))


@contextmanager
def explaining_reads(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            fix = f"Stream it from a Dataset with {Option('data', 'FILE.py:NAME')}."
            raise InputError(f"{path} does not fit in memory. {fix}") from error
        if not isinstance(error, OSError):
            raise
        raise InputError(
            f"Cannot read {error.filename or path} ({error.strerror}). Check its permissions."
        ) from error


def _read_folder(folder: Path, options: DataOptions, notify: Notify) -> LoadedData:
    samples = find_samples(folder, (image_files.SUFFIXES, AUDIO_SUFFIXES), options, notify)
    return read_samples(samples, options, notify)


def _read_file(path: Path, options: DataOptions, trust: bool, notify: Notify) -> LoadedData:
    kind, suffix = file_kind(path), path.suffix.lower()
    files: tuple[Path, ...] = (path,)
    # CoNLL files have any name, such as eng.testa.
    may_be_table = suffix in TABLE_SUFFIXES or options.task == "tagging"
    if kind in (FileKind.NPZ, FileKind.NPY, *TENSOR_FILE_KINDS):
        arrays = read_arrays(path, kind, options, trust=trust, notify=notify)
    elif is_idx_images(path):
        arrays, files = read_idx_pair(path, notify)
    elif kind is FileKind.PARQUET or (kind is FileKind.OTHER and may_be_table):
        # Imported here, so that other runs do not pay for loading pyarrow.
        from quantize_tool.inputs.tables.loading import read_table

        return replace(read_table(path, kind, options, notify), files=files)
    else:
        raise InputError(
            f"{path} is {kind.value}. Pass .npz, .npy, .pt, .safetensors, .csv, .tsv, .txt, "
            ".jsonl or .parquet data, a folder of images, WAV or IDX files, or FILE.py:NAME."
        )
    return replace(rows_from_arrays(arrays, options, str(path), notify), files=files)
