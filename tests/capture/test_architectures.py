"""Tiny versions of the distinct kinds of model in benchmarks/zoo."""

import pytest

from benchmarks.zoo.architectures import Architecture
from benchmarks.zoo.trial import measure

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MOBILE_BLOCKS = [[1, 16, 1, 1], [2, 24, 2, 2]]
TINY = [
    Architecture(
        "torchvision",
        "mobilenet_v2",
        16,
        {"inverted_residual_setting": MOBILE_BLOCKS, "num_classes": 5},
    ),
    Architecture(
        "timm", "convnext_atto", 32, {"depths": (1,) * 4, "dims": (16,) * 4, "num_classes": 5}
    ),
    Architecture(
        "timm", "vit_tiny_patch16_224", 32, {"img_size": 32, "depth": 1, "num_classes": 5}
    ),
    Architecture(
        "timm",
        "swin_tiny_patch4_window7_224",
        16,
        {
            "img_size": 16,
            "window_size": 2,
            "depths": (2, 1),
            "num_heads": (2, 2),
            "embed_dim": 32,
            "num_classes": 5,
        },
    ),
    Architecture(
        "transformers",
        "SegformerForSemanticSegmentation",
        32,
        {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [32, 64], "sr_ratios": [2, 1]},
    ),
    Architecture("transformers", "DistilBertForSequenceClassification", None, TEXT),
    Architecture("transformers", "GPT2LMHeadModel", None, {**TEXT, "n_positions": 64}),
    Architecture("transformers", "LlamaForCausalLM", None, {**TEXT, "intermediate_size": 256}),
]


@pytest.mark.parametrize("architecture", TINY, ids=lambda architecture: architecture.name)
def test_it_converts_trains_and_validates(architecture, path):
    result = measure(architecture, path)
    assert result["ternary"] + result["int8"] > 0.75 * result["parameters"]
    assert result["bytes"] < 4 * result["parameters"] / 2
    assert not any("eval mode" in note for note in result["notes"])
    if architecture.side is None:
        assert result["input"] == ["n", "n"]
