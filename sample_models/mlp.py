"""A fully connected classifier for 1x28x28 images."""

from torch import nn


class MLP(nn.Sequential):
    def __init__(self, width: int = 256, classes: int = 10) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Linear(28 * 28, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, classes),
        )
