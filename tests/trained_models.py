"""Small models that really classify the bundled Fashion-MNIST slice."""

import copy
import functools

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sample_models import fashion_mnist, train
from sample_models.cnn import conv_unit


class SmallCNN(nn.Sequential):
    def __init__(self):
        units = conv_unit(1, 8, 5, 4), conv_unit(8, 16, 3), conv_unit(16, 16, 3, 2)
        super().__init__(*units, nn.Flatten(), nn.Dropout(0.1), nn.Linear(256, 10))


@functools.cache
def split(name):
    images, labels = fashion_mnist.bundled_slice()[name]
    x = (torch.tensor(images)[:, None] / 255 - fashion_mnist.MEAN) / fashion_mnist.STD
    return x, torch.tensor(labels).long()


@functools.cache
def _trained(factory):
    torch.manual_seed(0)
    model = factory()
    train.train(model, *split("train"), epochs=3, rate=1e-2)
    return model


def trained(factory=SmallCNN):
    return copy.deepcopy(_trained(factory))


def loader(rows=1000, labels=True):
    tensors = [tensor[:rows] for tensor in split("train")]
    return DataLoader(TensorDataset(*tensors[: 1 + labels]), batch_size=50, shuffle=True)


def accuracy(model):
    return train.accuracy(model.eval(), *split("test"))


def same_state(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[n], right[n]) for n in left)


def write_files(folder):
    torch.save(nn.Sequential(*trained()), folder / "model.pt")
    for name in ("train", "test"):
        x, y = split(name)
        np.savez(folder / f"{name}.npz", x=x.numpy(), y=y.numpy())
