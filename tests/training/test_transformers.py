import pytest
import torch
from transformers import (
    DistilBertConfig,
    DistilBertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
)

import quantize_tool as qt
from quantize_tool.fitting import synthesis
from quantize_tool.training import defaults


@pytest.mark.slow
def test_padded_batches_of_any_length_are_distilled():
    torch.manual_seed(0)
    config = DistilBertConfig(
        vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32, initializer_range=0.2
    )
    model = DistilBertForSequenceClassification(config).eval()
    batches = []
    for length in [5, 9, 7, 12] * 5:
        mask = (torch.arange(length) < torch.randint(2, length + 1, (16, 1))).long()
        batches.append(
            {"input_ids": torch.randint(1, 50, (16, length)) * mask, "attention_mask": mask}
        )
    quantized = qt.convert(model, batches[0], "bitnet")
    losses = qt.finetune(quantized, batches, model, epochs=4, lr=5e-3).losses
    assert sum(losses[-20:]) < 0.9 * sum(losses[:20])


def test_a_language_model_needs_no_data(monkeypatch):
    monkeypatch.setattr(synthesis, "_BUDGET", 1)
    monkeypatch.setattr(defaults, "_FEW_ROW_STEPS", 30)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    model, ids = GPT2LMHeadModel(config).eval(), torch.randint(40, (32, 10))
    quantized = qt.convert(model, (ids,))

    def error():
        return (quantized(ids).logits - model(ids).logits).square().mean()

    rounded = error()
    qt.finetune(quantized)
    assert error() < rounded
