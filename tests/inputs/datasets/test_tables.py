from pathlib import Path

import pytest

from quantize_tool.support.errors import InputError

CLEAN = "a,b,label\n1.5,-2,0\n0.25,1000,1\n3,4.5,1\n"
ROWS = CLEAN.partition("\n")[2]
X, Y = [[1.5, -2], [0.25, 1000], [3, 4.5]], [0, 1, 1]


def written(content, name="d.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        ROWS,
        CLEAN.encode("utf-8-sig"),
        ROWS.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("a,", "größe,").encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
        ROWS.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("1000", '"1,000"').replace("-", "\u2212"),
        CLEAN.replace(",", " , "),
        ROWS.replace(",", " "),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Measurements\n\n" + CLEAN,
        "Measurements,,\nExported,2024,\n" + CLEAN,
        "Measurements\n" + ROWS,
        "# " + CLEAN,
        CLEAN.replace("0.25", "a,b,label\n0.25"),
        CLEAN + "Total,1002.5,2\n",
        ",a,b,label\n0,1.5,-2,0\n1,0.25,1000,1\n2,3,4.5,1\n",
        "0,1,2\n" + ROWS,
        "Label,a,b\n0,1.5,-2\n1,0.25,1000\n1,3,4.5\n",
        "kind,a,b\ncat,1.5,-2\ndog,0.25,1000\nDog.,3,4.5\n",
    ],
)
def test_ordinary_forms_read_like_the_clean_file(batch_from, content):
    batch = batch_from(written(content, "d.CSV"))
    assert (batch.args[0].tolist(), batch.labels.tolist()) == (X, Y)


def test_what_is_skipped_or_guessed_is_announced(data_from, notices):
    data_from(written("Title\n\na;b;c\n1,5;2;0\n3;4;1\n"))
    for notice in ("1 blank", "1 title", "line 3 is the header", "'c' as the label", "decimal"):
        assert notice in " ".join(notices)


@pytest.mark.parametrize(
    ("content", "options", "width", "labels"),
    [
        (ROWS, {"sample_shape": (3,)}, 3, None),
        (ROWS, {"label_column": "none"}, 3, None),
        (CLEAN, {"label_column": "none"}, 2, None),
        ("a,b,label\n1,2,\n3,4,\n", {}, 2, None),
        (ROWS, {"label_column": "1"}, 2, [1.5, 0.25, 3]),
        (CLEAN, {"label_column": "B"}, 2, [-2, 1000, 4.5]),
        ("x,y,z\n" + ROWS, {}, 2, Y),
    ],
)
def test_choosing_the_label(batch_from, content, options, width, labels):
    batch = batch_from(written(content), **options)
    assert batch.args[0].shape[1] == width
    assert labels == (None if batch.labels is None else batch.labels.tolist())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("0.25", ""), {}, "Line 3 of d.csv, column 'a', has no usable value"),
        (ROWS.replace("1.5", "NaN"), {}, "Line 1 .* column 1, has no usable value"),
        (CLEAN.replace("4.5", "4.5kg"), {}, "Line 4 .* '4.5kg'"),
        (CLEAN.replace("4.5", "1e99"), {}, "too large"),
        (CLEAN.replace("4.5", '"4,5"'), {}, "decimal mark differs"),
        ("a;label\n1,234;0\n5,678;1\n", {}, "'1,234', where the comma may mark"),
        (CLEAN.replace("1000,", ""), {}, "Line 3 .* 2 cell"),
        ("1,2\n" + ROWS, {}, "Line 1 .* column 3, has no"),
        (CLEAN.replace("1000", '"1000'), {}, "line 3"),
        ("a,b,label\n", {}, "no rows"),
        ("\n\n", {}, "no rows"),
        ("a,b\n\0\0", {}, "not plain text"),
        ("text,label\ngood,1\nbad,0\n", {}, "tokenizer"),
        (CLEAN, {"label_column": "price"}, "--label-column price matches nothing"),
        (CLEAN, {"sample_shape": (5,)}, "2 input column.* takes 5"),
        ("".join(f"{n % 2},{n}.5,0\n" for n in range(12)), {}, "Cannot tell which column"),
    ],
)
def test_bad_tables(data_from, content, options, message):
    with pytest.raises(InputError, match=message):
        data_from(written(content), **options)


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
