"""The sample models learn in an ordinary PyTorch loop once converted, and then export."""

import pytest
import torch
import torch.nn.functional as F

import quantize_tool as qt
from sample_models.skip_rnn import SkipRNN
from sample_models.topk_autoencoder import TopKAutoencoder
from sample_models.transformer import Transformer
from tests.conversion_checks import free_axes

pytestmark = pytest.mark.slow


def learn(model, loss_of, steps=60):
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 1e-2), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    model.eval()


def test_skip_rnn_learns_to_skip(path):
    x = torch.randn(64, 4, 3)
    labels = (x[:, 0, 0] > 0).long()
    model = qt.convert(SkipRNN(3, 16, 2), (x,), "ttq")
    assert model(x)[1].all()

    def loss_of(model):
        logits, updates = model(x)
        return F.cross_entropy(logits, labels) + 0.5 * updates.mean()

    learn(model, loss_of, steps=120)
    updates = model(x)[1]
    assert updates.unique().tolist() == [0, 1] and updates.mean() < 0.6
    qt.export(model, (x,), path)


def test_top_k_autoencoder(path):
    x = (torch.randn(64, 3) @ torch.randn(3, 16)).reshape(-1, 1, 4, 4)
    autoencoder = TopKAutoencoder(16, 32, k=5)
    assert autoencoder.encoder(x).count_nonzero(1).tolist() == [5] * 64
    model = qt.convert(autoencoder, (x,), "twn", quantize_all=True)
    learn(model, lambda model: F.mse_loss(model(x), x))
    qt.export(model, (x,), path)


def test_transformer(path):
    ids = (torch.arange(16)[:, None] + 3 * torch.arange(9)) % 20
    inputs, targets = ids[:, :-1], ids[:, 1:]
    model = qt.convert(Transformer(20, 16, depth=1), (inputs,), "bitnet")
    learn(model, lambda model: F.cross_entropy(model(inputs).mT, targets))
    torch.testing.assert_close(model(inputs[:, :3]), model(inputs)[:, :3], atol=0.05, rtol=0)
    qt.export(model, (inputs,), path)
    assert free_axes(path) == [[0, 1]]
