"""Tiny Hugging Face models with random weights, and a tokenizer for them."""

import json

import safetensors.torch
import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "very", "good", "bad", "film", "cat"]
TEXTS = ["A very good film", "bad", "a cat", "very bad very bad very bad film"]
POSITIONS = 32


def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def bert(kind="BertModel", **fields):
    """Its weights are large enough for every input to show in the output."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": POSITIONS}
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        **sizes | fields,
    )
    return getattr(transformers, kind)(config).eval()


def resnet(**fields):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", **fields
    )
    return transformers.ResNetForImageClassification(config).eval()


def save_sentence_encoder(folder, **fields):
    """As sentence-transformers saves one: the first token, a dense layer, and normalisation.

    Returns those steps as a function of the token states.
    """
    bert(**fields).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Norm"}
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in steps.items()
        ],
        "sentence_bert_config.json": {"max_seq_length": 24},
        "config_sentence_transformers.json": {"prompts": {"query": "a "}},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": 16, "out_features": 12},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    dense = torch.nn.Linear(16, 12)
    weights = {f"linear.{name}": tensor for name, tensor in dense.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "2_Dense" / "model.safetensors")
    return lambda states: torch.nn.functional.normalize(dense(states[:, 0]).tanh())
