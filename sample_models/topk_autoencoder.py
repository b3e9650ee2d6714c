"""A k-sparse autoencoder for 1x28x28 images (Makhzani and Frey, 2013)."""

from torch import Tensor, nn

import quantize_tool as qt


class TopKAutoencoder(nn.Module):
    """Each image's code has `k` values other than zero."""

    def __init__(self, pixels: int = 28 * 28, width: int = 256, k: int = 24) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, width), qt.nn.TopK(k))
        self.decoder = nn.Linear(width, pixels)

    def forward(self, x: Tensor) -> Tensor:
        pixels: Tensor = self.decoder(self.encoder(x))
        return pixels.reshape(x.shape)
