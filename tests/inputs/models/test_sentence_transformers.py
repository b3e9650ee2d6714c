import json
from pathlib import Path

import pytest
import torch

from quantize_tool.inputs import SentenceHead, loaded_from
from quantize_tool.support.errors import InputError

transformers = pytest.importorskip("transformers")
PREFIX = "sentence_transformers.models."


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ("cls", 1),
        ("lasttoken", 2),
        ("max", 6),
        ("mean", 3),
        ("mean_sqrt_len_tokens", 9 / 3**0.5),
        ("weightedmean", 19 / 6),
    ],
)
def test_pooling_skips_padding_on_either_side(pooling, expected):
    tokens = torch.tensor([[1.0, 6, 2, 99], [99, 1, 6, 2]]).unsqueeze(-1)
    pooled = SentenceHead([pooling])(tokens, torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]))
    assert pooled.flatten().tolist() == pytest.approx([expected] * 2)


def write(name, content):
    Path("encoder", name).parent.mkdir(exist_ok=True)
    Path("encoder", name).write_text(json.dumps(content))


def list_steps(*steps):
    steps = (PREFIX + "Transformer", ""), *steps
    write("modules.json", [{"type": kind, "path": path} for kind, path in steps])


@pytest.fixture
def encoder(tokenizer):
    config = transformers.BertConfig(
        vocab_size=7, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = transformers.BertModel(config).eval()
    model.save_pretrained("encoder")
    write("config.json", config.to_dict() | {"architectures": ["BertForMaskedLM"]})
    tokenizer.save_pretrained("encoder")
    write(
        "1_Pooling/config.json", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    )
    list_steps((PREFIX + "Pooling", "1_Pooling"))
    return model


def test_pooling_dense_and_normalisation(model_from, encoder):
    linear = torch.nn.Linear(8, 3)
    write("2_Dense/config.json", {"in_features": 8, "out_features": 3})
    weights = {f"linear.{name}": value for name, value in linear.state_dict().items()}
    torch.save(weights, "encoder/2_Dense/pytorch_model.bin")
    write("sentence_bert_config.json", {"max_seq_length": 5, "do_lower_case": True})
    folders = {"Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    list_steps(*((PREFIX + kind, path) for kind, path in folders.items()))
    loaded = model_from("encoder")
    tokens = loaded.module(**loaded.example.kwargs).last_hidden_state
    torch.testing.assert_close(tokens, encoder(**loaded.example.kwargs).last_hidden_state)
    expected = linear(torch.cat([tokens[:, 0], tokens.mean(1)], 1)).tanh()
    found = loaded.sentence_head(tokens, loaded.example.kwargs["attention_mask"])
    torch.testing.assert_close(found, expected / expected.norm(dim=1, keepdim=True))
    assert loaded.task_hint == "embedding" and loaded.tokenizer.model_max_length == 5
    assert loaded.tokenizer("GOOD")["input_ids"] == [2]


@pytest.mark.parametrize(
    ("switch", "pooling"),
    [
        ("max_tokens", "max"),
        ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
        ("weightedmean_tokens", "weightedmean"),
        ("lasttoken", "lasttoken"),
    ],
)
def test_each_switch_of_an_older_config(model_from, encoder, switch, pooling):
    write("1_Pooling/config.json", {f"pooling_mode_{switch}": True})
    assert model_from("encoder").sentence_head.poolings == (pooling,)


def test_the_same_model_in_memory(encoder):
    module = transformers.BertModel.from_pretrained("encoder")
    loaded = loaded_from(module)
    assert loaded.sentence_head.poolings == ("cls", "mean") and loaded.tokenizer is not None
    assert module.config.use_cache and not loaded.module.config.use_cache


def test_what_modules_json_names_is_never_imported(model_from, encoder):
    encoder.save_pretrained("encoder")
    for file in ("custom.py", "encoder/custom.py"):
        Path(file).write_text("open('ran', 'w')")
    list_steps(("custom.Pooling", "1_Pooling"))
    with pytest.raises(InputError, match=r"custom\.Pooling"):
        model_from("encoder", trust=True)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("path", "message"), [("../x", "own subfolders"), ("gone", "no config")])
def test_a_step_whose_folder_is_not_there(model_from, encoder, path, message):
    list_steps((PREFIX + "Pooling", path))
    with pytest.raises(InputError, match=message):
        model_from("encoder")


def test_a_model_in_memory_whose_folder_is_gone(encoder):
    module = transformers.BertModel.from_pretrained(Path("encoder").resolve())
    Path("encoder").rename("moved")
    loaded = loaded_from(module)
    assert loaded.sentence_head is None and loaded.tokenizer is None
