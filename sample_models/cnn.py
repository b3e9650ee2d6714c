"""Two convolutional classifiers for 1x28x28 images."""

from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm1(self.conv1(x)).relu()
        output: Tensor = self.norm2(self.conv2(hidden)) + self.shortcut(x)
        return output.relu()


def conv_unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class ResidualCNN(nn.Module):
    """A stem and three residual blocks: 220k weights."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.stem = conv_unit(1, 24, 3)
        self.blocks = nn.Sequential(
            ResidualBlock(24, 32, stride=2),
            ResidualBlock(32, 64, stride=2),
            ResidualBlock(64, 96, stride=2),
        )
        self.head = nn.Linear(96, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.stem(x)).mean((2, 3)))
        return logits


class DepthwiseCNN(nn.Module):
    """A MobileNet-style stack of depthwise-separable convolutions: 130k weights."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        layers = [conv_unit(1, 16, 3)]
        for inputs, outputs, stride in [
            (16, 48, 2),
            (48, 48, 1),
            (48, 128, 2),
            (128, 128, 1),
            (128, 256, 2),
            (256, 256, 1),
        ]:
            layers += [conv_unit(inputs, inputs, 3, stride, inputs), conv_unit(inputs, outputs, 1)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(x).mean((2, 3)))
        return logits
