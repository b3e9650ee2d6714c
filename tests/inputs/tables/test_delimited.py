from pathlib import Path

import pytest

from quantize_tool.inputs import DataOptions, load_data
from quantize_tool.inputs.tables import text_files
from quantize_tool.support.errors import InputError

CLEAN = "a,b,label\n1.5,-2,0\n0.25,1000,1\n3,4.5,1\n"
ROWS = CLEAN.partition("\n")[2]
X, Y = [[1.5, -2], [0.25, 1000], [3, 4.5]], [0, 1, 1]


@pytest.fixture(autouse=True, params=[False, True], ids=["one chunk", "many chunks"])
def chunks(request, monkeypatch):
    """The first chunk must show the table's form. After it, each line is a chunk of its own."""
    whole = text_files.TextFile.chunks

    def in_small_parts(file):
        lines = "".join(whole(file)).splitlines(keepends=True)
        yield from ["".join(lines[:8]), *lines[8:]]

    if request.param:
        monkeypatch.setattr(text_files.TextFile, "chunks", in_small_parts)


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
        CLEAN.replace("1000,1", "1000,1,"),
        CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
        CLEAN.replace("1000", ' "1000" ').replace("\n3", "\n  \n3"),
        "Label,a,b\n0,1.5,-2\n1,0.25,1000\n1,3,4.5\n",
        "kind,a,b\ncat,1.5,-2\ndog,0.25,1000\nDog.,3,4.5\n",
    ],
)
def test_ordinary_forms_read_like_the_clean_file(batch_from, content):
    batch = batch_from(written(content, "d.CSV"))
    assert (batch.args[0].tolist(), batch.labels.tolist()) == (X, Y)


def test_what_is_skipped_or_guessed_is_announced(data_from, notices):
    data_from(written("Title\n\na;b;c\n1,5;2;0\n\n3;4;1\n"))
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
        ("1,2\n" + ROWS, {}, "Line 1 .* 2 cell"),
        (CLEAN.replace("1000", '"1000'), {}, "line 3"),
        ("a,b,label\n", {}, "no rows"),
        ("\n\n", {}, "no rows"),
        ("a,b\n\0\0", {}, "not plain text"),
        ("text,label\ngood,1\nbad,0\n", {}, "a model with a tokenizer"),
        (CLEAN, {"label_column": "price"}, "--label-column price matches nothing"),
        (CLEAN, {"sample_shape": (5,)}, "2 input column.* takes 5"),
        ("".join(f"{n % 2},{n}.5,0\n" for n in range(12)), {}, "Cannot tell which column"),
    ],
)
def test_bad_tables(data_from, content, options, message):
    with pytest.raises(InputError, match=message):
        data_from(written(content), **options)


LONG = "a;b;label\n" + "1;2;0\n" * 20


def test_a_decimal_comma_far_down_holds_for_the_rows_above(batch_from):
    batch = batch_from(written(LONG.replace("1;", "1.000;", 1) + "0,5;2;1\n"))
    assert batch.args[0][[0, 1, -1], 0].tolist() == [1000, 1, 0.5]


def test_a_column_that_starts_empty_is_not_dropped(data_from):
    with pytest.raises(InputError, match=r"Line 2 .* column 'b', has no usable value"):
        data_from(written(LONG.replace(";2;", ";;") + "1;2;0\n"))


@pytest.mark.parametrize(
    ("row", "message"),
    [("1;x;0", "Line 26 .* 'x'"), ("1;0", "Line 26 .* 2 cell"), ('1;"2;0\n1;2;0', "line 26")],
)
def test_lines_are_counted_through_blank_rows_and_broken_cells(data_from, row, message):
    with pytest.raises(InputError, match=message):
        data_from(written(LONG + '\n1;2;"0\n\n"\n' + row))


def test_the_numbers_that_pandas_writes_as_a_header(batch_from):
    assert batch_from(written("0,1,2\n5,0,1\n6,3,0\n")).labels.tolist() == [1, 0]
    assert batch_from(written("0,1,2\n3,4,5\n6,7,8\n")).labels.tolist() == [2, 5, 8]


def test_a_header_with_a_name_too_few_is_not_shifted(data_from):
    with pytest.raises(InputError, match=r"Line 1 .* 2 cell"):
        data_from(written("label,a\n" + ROWS))


@pytest.mark.parametrize(
    ("content", "inputs", "labels"),
    [
        ("x,y,kind\n1,2,0\n3,4,1\n", [1, 2], [0, 1]),
        ("kind,x,y\ncat,1,2\ndog,3,4\n", [1, 2], [0, 1]),
        ("w,x,y\n1,2,0\n3,4,1\n", [1, 2], [0, 1]),
    ],
)
def test_y_is_a_coordinate_or_the_label(batch_from, content, inputs, labels):
    batch = batch_from(written(content), features=2)
    assert (batch.args[0][0].tolist(), batch.labels.tolist()) == (inputs, labels)


def test_remarks_are_left_out_if_the_numbers_are_all_the_model_takes(batch_from):
    batch = batch_from(written("a,remarks,b,label\n1,checked,2,0\n3,,4,1\n"), features=2)
    assert batch.args[0].tolist() == [[1, 2], [3, 4]]


def test_several_label_columns(batch_from):
    batch = batch_from(written(CLEAN), label_column="label,1")
    assert batch.labels.tolist() == [[0, 1.5], [1, 0.25], [1, 3]]


def test_a_second_table_is_read_in_the_first_ones_order(data_from):
    options = DataOptions().after(data_from(written(CLEAN)))
    name = written("label,note,B,a\n1,x,2,3\n", "test.csv")
    batch = load_data(name, options, trust=False, notify=print).data.take([0])
    assert (batch.args[0].tolist(), batch.labels.tolist()) == ([[3, 2]], [1])
