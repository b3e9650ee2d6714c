import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from quantize_tool.support.errors import InputError


def written(content, name="d.csv"):
    Path(name).write_text(content, encoding="utf-8")
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.tsv", '" very good film\t1\nbad "\t0\n'),
        ("d.tsv", '""" very good film"\t1\n"bad """\t0\n'),
        ("d.tsv", '""" very good film";1\n"bad """;0\n'),
        ("d.csv", 'id,Sentiment,text\n7,POS,""" very\ngood film"\n8,neg,"bad """\n'),
    ],
)
def test_text_is_tokenised_and_padded_for_each_batch(data_from, tokenizer, name, content):
    rows = data_from(written(content, name), tokenizer=tokenizer, class_names=["neg", "pos"]).data
    batch = rows.take([0, 1])
    assert batch.kwargs["input_ids"].tolist() == [[6, 5, 2, 4], [3, 6, 0, 0]]
    assert batch.kwargs["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
    assert batch.labels.tolist() == [1, 0]
    assert rows.take([1]).kwargs["input_ids"].tolist() == [[3, 6]]


def test_lines_of_prose_are_unlabelled_and_cut_to_length(batch_from, tokenizer):
    name = written("good , good film\nbad film\nvery , very , bad\n", "d.txt")
    batch = batch_from(name, tokenizer=tokenizer, max_length=2)
    assert batch.kwargs["input_ids"].tolist() == [[2, 1], [3, 4], [5, 1]] and batch.labels is None


def test_a_pair_of_texts(batch_from, tokenizer):
    name = written("premise,hypothesis,label\ngood,bad film,1\n")
    assert batch_from(name, tokenizer=tokenizer).kwargs["input_ids"].tolist() == [[2, 3, 4]]


def test_the_label_is_not_guessed_among_several(data_from, batch_from, tokenizer):
    name = written("body,stars,year\ngood film,4,2001\nbad film,1,2002\n")
    with pytest.raises(InputError, match="--label-column"):
        data_from(name, tokenizer=tokenizer)
    assert batch_from(name, tokenizer=tokenizer, label_column="stars").labels.tolist() == [4, 1]


def test_a_first_sentence_without_its_label_is_not_taken_for_a_title(data_from, tokenizer):
    with pytest.raises(InputError, match=r"Line 1 .* no usable value"):
        data_from(written("good film\t\nbad film\t0\nvery good\t1\n", "d.tsv"), tokenizer=tokenizer)


class Echo:
    """A tokenizer that keeps the texts it is given."""

    model_max_length = 128

    def __call__(self, *columns, **_):
        self.columns = list(columns)
        return {}


@pytest.fixture
def texts_from(batch_from):
    def load(name, **options):
        batch = batch_from(name, tokenizer=(echo := Echo()), **options)
        return echo.columns, None if batch.labels is None else batch.labels.tolist()

    return load


@pytest.mark.parametrize(
    "lines",
    [
        [f"When day {day} came, we all left." for day in range(9)],
        ["Yes, indeed", "No, indeed"] * 5,
        ["A plain one."] * 9 + ["\tAn indented one."],
        ['"Stop," he said.', '"An open quote', "12", "Total"],
    ],
)
def test_each_line_of_prose_is_one_text(texts_from, lines):
    name = written("\r\n\n".join(lines), "d.txt")
    assert texts_from(name) == ([[line.strip() for line in lines]], None)


@pytest.mark.parametrize("row", ["{}\t{}", "{};class{}", "{}, {}"])
def test_a_txt_file_with_labels_is_a_table(texts_from, row):
    texts = [f"film number {index}" for index in range(6)]
    content = "".join(row.format(text, index % 2) + "\n" for index, text in enumerate(texts))
    assert texts_from(written(content, "d.txt")) == ([texts], [0, 1] * 3)


@pytest.mark.parametrize("text", ['a "hero" , really', "word " * 30_000 + "end", "two\n\nlines"])
def test_a_quoted_cell_is_kept_whole(texts_from, text):
    quoted = text.replace('"', '""')
    name = written(f'text,label\n"{quoted}",1\nshort,0\n')
    assert texts_from(name) == ([[text, "short"]], [1, 0])


def test_invisible_differences_go_and_typography_stays(texts_from, notices):
    name = written("l\u2019e\u0301te\u0301\u00a0dernier\n", "d.txt")
    assert texts_from(name) == ([["l\u2019\u00e9t\u00e9 dernier"]], None)
    assert "curly quotes" in notices[0]


def test_a_first_row_with_a_bad_number_is_not_taken_for_a_header(texts_from):
    with pytest.raises(InputError, match=r"Line 1 .* 'about 1'"):
        texts_from(written("a very good film\tabout 1\nbad film\t0\ngood\t1\n", "d.tsv"))


PAIRS = 'a man sings,"a man, singing",4.5\na dog runs,the sky is blue,0.25\n'


@pytest.mark.parametrize("header", ["", "sentence1,sentence2,score\n", "left,right,rating\n"])
def test_an_encoder_gets_each_sentence_with_its_pair_and_score(texts_from, header):
    assert texts_from(written(header + PAIRS), task="embedding") == (
        [["a man sings", "a man, singing", "a dog runs", "the sky is blue"]],
        [[0, 4.5], [0, 4.5], [1, 0.25], [1, 0.25]],
    )


@pytest.mark.parametrize(("header", "columns"), [("", None), ("left,right,label\n", "left,2")])
def test_any_other_model_gets_a_pair_together(texts_from, header, columns):
    assert texts_from(written(header + PAIRS), text_column=columns) == (
        [["a man sings", "a dog runs"], ["a man, singing", "the sky is blue"]],
        [4.5, 0.25],
    )


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet"])
def test_text_in_typed_formats(texts_from, name):
    rows = [
        {"text": "2024-01-02", "meta": {"source": "web"}, "label": "pos"},
        {"text": "2024-03-04", "meta": {"source": "book"}, "label": "neg"},
    ]
    written("".join(json.dumps(row) + "\n" for row in rows), "d.jsonl")
    parquet.write_table(pa.Table.from_pylist(rows), "d.parquet")
    texts = [["2024-01-02", "2024-03-04"]]
    assert texts_from(name) == (texts, [1, 0])
    assert texts_from(name, task="language-model") == (texts, None)
