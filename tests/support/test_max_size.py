import pytest

from quantize_tool import InputError
from quantize_tool.support.max_size import MaxSize


@pytest.mark.parametrize(
    ("text", "allowed"),
    [("3MB", 3_000_000), ("2.5 MiB", 2_621_440), ("16.1kb", 16_100), ("16x", 62), (" 2.5X", 400)],
)
def test_sizes_and_ratios(text, allowed):
    assert MaxSize.parse(text).bytes_allowed(1000) == allowed


@pytest.mark.parametrize("text", ["3", "", "MB", "-3MB", "0x", "3,5MB", "nanx", "3 megs", "1e3kB"])
def test_a_malformed_size_gets_examples(text):
    with pytest.raises(InputError, match=r"such as 3MB.*such as 16x"):
        MaxSize.parse(text)
