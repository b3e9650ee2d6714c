"""Data that a caller of the library has in memory, read as the same data in a file would be."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from quantize_tool.inputs.datasets.array_files import name_arrays
from quantize_tool.inputs.datasets.arrays import rows_from_arrays
from quantize_tool.inputs.datasets.fingerprints import bytes_of, fingerprint
from quantize_tool.inputs.datasets.source import DataOptions, LoadedData
from quantize_tool.inputs.datasets.user_datasets import rows_from_object
from quantize_tool.inputs.messages import Notify
from quantize_tool.support.batches import Rows, SubsetRows, in_order
from quantize_tool.support.errors import InputError

_HASHED_ROWS = 256


def data_from(
    value: Any, options: DataOptions, notify: Notify, name: str = "the data"
) -> LoadedData:
    """Read a tensor, a tuple or dict of whole columns, a Dataset, a DataLoader, or a list.

    A list holds batches or texts. `name` is what messages call it.
    """
    if isinstance(value, Iterator):
        raise InputError(f"{name} can be read only once. Pass a DataLoader or a list.")
    if isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value):
        return _texts(list(value), options, notify, name)
    if isinstance(value, Tensor | np.ndarray | tuple | Mapping):
        loaded = rows_from_arrays(name_arrays(value, options, name), options, name, notify)
        assert isinstance(loaded.data, Rows)
        return replace(loaded, fingerprint=_digest(loaded.data))
    is_dataset = isinstance(value, Dataset | DataLoader) or hasattr(value, "__getitem__")
    is_batched = isinstance(value, list) or (isinstance(value, Iterable) and not is_dataset)
    return rows_from_object(value, name, options, notify, is_batched=is_batched)


def _texts(texts: list[str], options: DataOptions, notify: Notify, name: str) -> LoadedData:
    if options.tokenizer is None:
        raise InputError(f"{name} is text, but the model has no tokenizer. Pass token IDs.")
    from quantize_tool.inputs.tables.text_rows import rows_of_texts  # It loads pyarrow.

    kept = [text.strip() for text in texts if text.strip()]
    if not kept:
        raise InputError(f"Every text in {name} is blank. Check it.")
    if len(kept) < len(texts):
        notify(f"{name}: skipped {len(texts) - len(kept)} blank text(s).")
    return replace(rows_of_texts(kept, options, name, notify), fingerprint=fingerprint(kept))


def _digest(rows: Rows) -> str:
    digest = hashlib.sha256(str(len(rows)).encode())
    spaced = SubsetRows(rows, range(0, len(rows), max(1, len(rows) // _HASHED_ROWS)))
    for batch in in_order(spaced, 16):
        digest.update(bytes_of(batch))
    return digest.hexdigest()[:16]
