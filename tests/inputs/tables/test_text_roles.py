import json

import pytest

from quantize_tool.inputs import for_scoring
from quantize_tool.support.errors import InputError
from tests.inputs.tables.test_text import Echo, written

ROWS = [(f"{town} weather", f"It rains on day {day} there.") for town in "ABC" for day in range(8)]


def read(batch_from, header, rows, **options):
    name = written("\n".join([header, *map(",".join, rows)]))
    batch = batch_from(name, tokenizer=(echo := Echo()), **options)
    return [column[0] for column in echo.columns], batch.labels


@pytest.mark.parametrize(
    ("header", "outputs"), [("query,passage", 768), ("question,text", 2), ("search,result", 1)]
)
def test_a_repeated_query_is_half_of_a_pair(batch_from, header, outputs):
    assert read(batch_from, header, ROWS, outputs=outputs) == (list(ROWS[0]), None)


def test_the_query_comes_first_and_ids_are_no_label(batch_from):
    rows = [(str(n), text, query, str(n % 2)) for n, (query, text) in enumerate(ROWS)]
    texts, labels = read(batch_from, "doc_id,document,query,relevant", rows, outputs=1)
    assert texts == list(ROWS[0]) and labels.tolist() == [0, 1] * 12


def test_a_second_text_is_left_out_but_a_topic_is_the_label(batch_from, notices):
    rows = [(f"A title for row {n}", text) for n, (_, text) in enumerate(ROWS)]
    assert read(batch_from, "target,text", rows, outputs=30_000) == ([ROWS[0][1]], None)
    assert any("left out column 'target'" in notice for notice in notices)
    assert read(batch_from, "topic,body", ROWS, outputs=3)[1].bincount().tolist() == [8, 8, 8]


@pytest.mark.parametrize(("flag", "fitted", "scored"), [(None, 128, 200), (50, 50, 50)])
def test_scoring_reads_as_much_as_the_model_takes(
    data_from, tokenizer, notices, flag, fitted, scored
):
    name = written(f"text,label\n{'good ' * 300},1\nbad,0\n")
    loaded = data_from(name, tokenizer=tokenizer, token_limit=200, max_length=flag)
    assert loaded.data.take([0]).kwargs["input_ids"].shape == (1, fitted)
    whole = for_scoring(loaded).take([0])
    assert whole.kwargs["input_ids"].shape == (1, scored) and whole.labels.tolist() == [1]
    assert any(f"at most {scored} tokens" in notice for notice in notices)


def unpadded(labels):
    rows = zip([[5, 6, 7], [8], [2, 3, 4]], labels, strict=True)
    return written("\n".join(json.dumps({"input_ids": x, "labels": y}) for x, y in rows), "d.jsonl")


def test_unpadded_tokens_are_padded_and_masked(batch_from):
    options = {"input_names": ("input_ids", "attention_mask"), "pad_token": 1}
    batch = batch_from(unpadded([[0, 1, 0], [1], [1, 1, 0]]), **options)
    assert batch.kwargs["input_ids"].tolist() == [[5, 6, 7], [8, 1, 1], [2, 3, 4]]
    assert batch.kwargs["attention_mask"].sum(1).tolist() == [3, 1, 3]
    assert batch.labels[1].tolist() == [1, -100, -100]
    with pytest.raises(InputError, match=r"Row 1 .* 3 tokens"):
        batch_from(unpadded([0, 1, 0]), token_limit=2, **options)


def test_without_a_mask_nothing_is_padded(data_from):
    batches = data_from(unpadded([0, 1, 2]), input_names=("input_ids",)).data
    assert [(b.kwargs["input_ids"].tolist(), b.labels.tolist()) for b in batches] == [
        ([[5, 6, 7], [2, 3, 4]], [0, 2]),
        ([[8]], [1]),
    ]
