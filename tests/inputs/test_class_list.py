from pathlib import Path

import pytest

from quantize_tool.inputs import read_classes
from quantize_tool.support.errors import InputError

NAMES = ["tabby cat", "café", "other"]


@pytest.mark.parametrize(
    "content",
    [
        "tabby cat\ncafé\nother",
        "\ufefftabby cat \r\n\r\ncafé\r\nother\r\n",
        'class\n"tabby cat"\n"café"\n"other"\n',
        "tabby cat; café; other\n",
        "id,name\n2,other\n0,tabby cat\n1,café\n",
        "1 tabby cat\n2 café\n3 other\n",
        '["tabby cat", "café", "other"]',
        '{"other": 2, "tabby cat": 0, "café": 1}',
        '{"id2label": {"1": "café", "0": "tabby cat", "2": "other"}}',
    ],
)
def test_a_file_of_classes(content):
    Path("names").write_bytes(content.encode())
    assert read_classes("names", 3, print) == NAMES


def test_a_table_of_classes():
    Path("names.csv").write_text(
        "Our pets\nname;id;seen\ncafé;1;y\nother;2;n\ntabby cat;0;y\n", "utf-8"
    )
    assert read_classes("names.csv", 3, print) == NAMES


def test_names_in_a_flag_or_a_list():
    assert read_classes("tabby cat, café,other", 3, print) == read_classes(NAMES, 3, print) == NAMES
    assert len(read_classes(",".join(f"kind{n}" for n in range(999)), None, print)) == 999


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent.txt", "Cannot read --classes absent.txt"),
        ("cat", "two or more"),
        ("cat,,dog", "blank"),
        ("cat,dog,cat", "'cat' twice"),
        ({"cat", "dog"}, "no order"),
        ({"cat": 0, "dog": 2}, "count up from 0"),
    ],
)
def test_bad_classes(given, message):
    with pytest.raises(InputError, match=message):
        read_classes(given, None, print)
