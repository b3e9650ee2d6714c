import pytest

from quantize_tool import InputError, Recipe, Scheme, WeightQuantizer

TEXT = 'scheme = "twn"\n[layers."blocks.0"]\nweights = "int8"\n'
RECIPE = Recipe("twn", layers={"blocks.0": {"weights": "int8"}})


def test_round_trip_keeps_the_order_of_layers(tmp_path):
    recipe = Recipe(
        "xnor", "topk:4", True, {"z.*": {"weights": "float"}, "a": {"activations": "int8"}}
    )
    recipe.save(tmp_path / "r.toml")
    loaded = Recipe.load(tmp_path / "r.toml")
    assert loaded == recipe and list(loaded.layers) == ["z.*", "a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_from_any_editor(tmp_path, encoding, newline):
    (tmp_path / "r.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert Recipe.load(tmp_path / "r.toml") == RECIPE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('shceme = "ttq"', "Unknown key 'shceme'"),
        ('[layers.a]\nbits = "2"', "Unknown key 'bits'"),
        ('[layers.blocks.0]\nweights = "int8"', "Put quotes round"),
        ('[layers]\na = "int8"', "must be a table"),
        ('scheme = "int3"', "Unknown scheme 'int3'. Choose from ttq"),
        ('activations = "topk"', "topk:8"),
        ('activations = "topk:1.5"', "whole count"),
        ('activations = "topk:many"', "topk:8"),
        ('quantize_all = "yes"', "must be of type bool"),
        ("version = 2\nnew = 1", "Upgrade"),
        ("scheme = ttq", "not TOML"),
        ("# scheme = ttq", "is empty"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Recipe.load(tmp_path / "r.toml")


def test_keep_flags():
    layers = Recipe().keeping(["a*", "b=float"]).layers
    assert {name: choice["weights"] for name, choice in layers.items()} == {
        "a*": "int8",
        "b": "float",
    }
    with pytest.raises(InputError, match="b=float"):
        Recipe().keeping(["b=half"])


def test_a_preset_cannot_be_replaced():
    with pytest.raises(InputError, match="built in"):
        Scheme("ttq", WeightQuantizer).register()
