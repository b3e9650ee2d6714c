import pytest

from quantize_tool.targets.c.names import parameters_for, prefix_for


@pytest.mark.parametrize(
    ("stem", "prefix"),
    [
        ("kws", "kws"),
        ("model.ttq", "model_ttq"),
        ("_größe", "groe"),
        ("1d", "net_1d"),
        ("网", "net"),
    ],
)
def test_the_prefix_is_an_identifier(stem, prefix):
    assert prefix_for(stem) == prefix


def test_parameters_differ_even_as_macros():
    assert parameters_for("input", ["int"]) == ["input"]
    assert parameters_for("input", ["input_ids", "a.b"]) == ["input_ids", "input_a_b"]
    assert parameters_for("output", ["y", "Y"]) == ["output_0", "output_1"]
