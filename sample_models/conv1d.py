"""A Conv1d classifier that reads a 1x28x28 image as 28 channels of 28 steps."""

from torch import Tensor, nn


class Conv1dNet(nn.Module):
    def __init__(self, width: int = 64, classes: int = 10) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, stride in [(28, 1), (width, 2), (width, 1), (width, 2)]:
            layers += [nn.Conv1d(inputs, width, 3, stride, 1), nn.BatchNorm1d(width), nn.ReLU()]
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(x.flatten(1, 2)).mean(2))
        return logits
