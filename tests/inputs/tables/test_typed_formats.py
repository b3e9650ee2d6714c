import json
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from quantize_tool.inputs import limits
from quantize_tool.inputs.tables import text_files, typed_formats
from quantize_tool.support.errors import InputError


@pytest.fixture(params=["d.jsonl", "d.parquet"])
def saved(request, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", 1)
    monkeypatch.setattr(typed_formats, "_BLOCK_BYTES", 1)

    def save(**columns):
        parquet.write_table(pa.table(columns), "d.parquet")
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        Path("d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return request.param

    return save


def test_numbers_and_class_names(saved, batch_from):
    batch = batch_from(saved(id=[7, 8], a=[1, 2.5], b=[True, False], label=["dog", "cat"]))
    assert (batch.args[0].tolist(), batch.labels.tolist()) == ([[1, 1], [2.5, 0]], [1, 0])


def test_lists_keep_their_shape(saved, batch_from):
    batch = batch_from(saved(signal=[[[1, 2]], [[3.5, 4]]], labels=[[0, 1, 1], [1, 0, 0]]))
    assert batch.args[0].tolist() == [[[1, 2]], [[3.5, 4]]]
    assert batch.labels.tolist() == [[0, 1, 1], [1, 0, 0]]


def test_columns_named_after_the_arguments(saved, batch_from, tokenizer):
    name = saved(attention_mask=[[1, 0]], input_ids=[[2**24 + 1, 0]], label=[1], text=["good"])
    batch = batch_from(name, input_names=("input_ids", "attention_mask"), tokenizer=tokenizer)
    assert torch.equal(batch.kwargs["input_ids"], torch.tensor([[2**24 + 1, 0]]))
    assert (batch.kwargs["attention_mask"].tolist(), batch.labels.tolist()) == ([[1, 0]], [1])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.5, None], r"(Line|Row) 2 of d\.\w+, column 'a', has no usable value"),
        ([1.5, float("nan")], " 2 of d"),
        ([[1, 2], [3]], " 2 of .* not a list of 2 values"),
        ([[1, 2], [3, None]], " 2 of .* no usable value"),
        ([{"bytes": 1}, {"bytes": 2}], "column 'a' holds struct"),
    ],
)
def test_bad_columns(saved, data_from, column, message):
    with pytest.raises(InputError, match=message):
        data_from(saved(a=column, label=[0, 1]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n\n{"a": 2,}\n', "line 3 of d.jsonl"),
        ('{"a": 1}\n{"a": "two"}\n', "line 2 of d.jsonl .*number to string"),
        ('[{"a": 1},\n{"a": 2}]\n', "one JSON object on each line"),
        ('{\n"a": 1\n}\n', "one JSON object on each line"),
    ],
)
def test_bad_json_lines(data_from, content, message):
    Path("d.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        data_from("d.jsonl")


def test_categories_and_the_index_of_pandas(batch_from):
    label = pa.array(["dog", "cat"]).dictionary_encode()
    parquet.write_table(pa.table({"a": [1, 2], "kind": label, "__index_level_0__": [5, 9]}), "d.pq")
    batch = batch_from("d.pq")
    assert (batch.args[0].tolist(), batch.labels.tolist()) == ([[1], [2]], [1, 0])


def test_a_parquet_file_that_is_cut_short_or_expands_too_far(data_from, monkeypatch):
    parquet.write_table(pa.table({"a": [0] * 10_000}), "d.parquet")
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 20_000)
    with pytest.raises(InputError, match=r"limit .* for a table"):
        data_from("d.parquet")
    Path("d.parquet").write_bytes(Path("d.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated"):
        data_from("d.parquet")
