"""Train a float sample classifier: python -m sample_models.train cnn DATA_FOLDER cnn.pt"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sample_models.cnn import DepthwiseCNN, ResidualCNN
from sample_models.conv1d import Conv1dNet
from sample_models.mlp import MLP

MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": MLP,
    "cnn": ResidualCNN,
    "depthwise": DepthwiseCNN,
    "conv1d": Conv1dNet,
}
BATCH = 128


def read_split(path: Path) -> tuple[Tensor, Tensor]:
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])


def train(model: nn.Module, x: Tensor, y: Tensor, epochs: int, rate: float = 4e-3) -> None:
    """AdamW with one-cycle decay, on images flipped left to right half of the time."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.02)
    steps = epochs * -(-len(x) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    model.train().to(memory_format=torch.channels_last)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            images = x[rows]
            images = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, images.flip(3), images)
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images), y[rows]))
            optimizer.step()
            schedule.step()
    model.eval().to(memory_format=torch.contiguous_format)


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    predicted = torch.cat([model(images).argmax(1) for images in x.split(250)])
    return 100 * float((predicted == y).double().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("data", type=Path, help="folder written by sample_models.fashion_mnist")
    parser.add_argument("out", type=Path, help="where to save the state dict")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    torch.manual_seed(0)
    network = MODELS[options.model]()
    train(network, *read_split(options.data / "train.npz"), options.epochs)
    torch.save(network.state_dict(), options.out)
    print(f"test accuracy {accuracy(network, *read_split(options.data / 'test.npz')):.2f}%")
