"""Pictures with the statistics of photographs: overlapping shapes of all sizes, with texture.

This is the dead leaves model (Lee, Mumford and Huang, 2001). It draws from torch's generator.
"""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

_PALETTE = 8


def drawn_images(count: int, channels: int, height: int, width: int) -> Tensor:
    """Random pictures with values from 0 to 1."""
    chance = random.Random(int(torch.randint(1 << 62, ())))
    regions = torch.stack([_regions(chance, height, width) for _ in range(count)])
    # Colours in a photograph differ more in brightness than in hue.
    saturation = torch.rand(count, 1, 1) * 0.25
    palette = torch.rand(count, 1, _PALETTE) + saturation * torch.randn(count, channels, _PALETTE)
    colours = palette.repeat(1, 1, 256 // _PALETTE) + 0.06 * torch.randn(count, 1, 256)
    index = regions.flatten(1)[:, None].long()
    images = colours.gather(2, index.expand(-1, channels, -1))
    roughness = (0.25 * torch.rand(count, 1, 256) ** 2).gather(2, index)
    texture = _pink_noise(count, 1, height, width) + 0.3 * _pink_noise(
        count, channels, height, width
    )
    images = images.addcmul_(roughness, texture.flatten(2)).view(count, channels, height, width)
    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    return images.lerp(blurred, 0.3 + 0.7 * torch.rand(count, 1, 1, 1)).clamp_(0, 1)


def _regions(chance: random.Random, height: int, width: int) -> Tensor:
    """The number of the shape on top at each pixel."""
    canvas, side = Image.new("L", (width, height)), max(height, width)
    pen = ImageDraw.Draw(canvas)
    # Some pictures are close-ups of a few large things, and some are cluttered.
    count = round(side * 10 ** chance.uniform(-0.9, 0.3)) + 4
    smallest = max(1.5, side * 10 ** chance.uniform(-1.9, -1.3))
    # Power-law sizes make the picture look alike at every scale.
    radii = [min(smallest / chance.uniform(1e-3, 1) ** 0.9, side / 2) for _ in range(count)]
    for radius in sorted(radii, key=lambda size: -size * chance.uniform(0.2, 1)):
        x, y, fill = chance.uniform(0, width), chance.uniform(0, height), chance.randrange(256)
        kind, turn, stretch = chance.random(), chance.uniform(0, math.pi), chance.uniform(0.3, 1)
        if kind < 0.45:
            angles = [math.tau * step / 24 for step in range(24)]
        else:
            angles = sorted(chance.uniform(0, math.tau) for _ in range(chance.randint(3, 6)))
        outline = [complex(math.cos(a), stretch * math.sin(a)) for a in angles]
        points = [
            complex(x, y) + radius * p * complex(math.cos(turn), math.sin(turn)) for p in outline
        ]
        if kind < 0.8:
            pen.polygon([(p.real, p.imag) for p in points], fill)
        else:
            end = points[0] + 3 * (points[1] - points[0])
            pen.line(
                [points[0].real, points[0].imag, end.real, end.imag], fill, chance.randint(1, 3)
            )
    return torch.from_numpy(np.array(canvas))


def _pink_noise(count: int, channels: int, height: int, width: int) -> Tensor:
    """Unit noise whose amplitude falls about as 1/f."""
    frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    slope = 0.6 + 0.8 * torch.rand(count, 1, 1, 1)
    spectrum = torch.fft.rfft2(torch.randn(count, channels, height, width))
    noise = torch.fft.irfft2(
        spectrum / (frequency + 2 / max(height, width)) ** slope, (height, width)
    )
    unit: Tensor = noise / noise.std((1, 2, 3), keepdim=True)
    return unit


def mosaics(tiles: Tensor, count: int, height: int, width: int) -> Tensor:
    """Larger pictures, each cut at a random place from a wall of mirrored and plain tiles."""
    tall, wide = tiles.shape[2:]
    pictures = tiles.new_empty(count, tiles.shape[1], height, width)
    for picture in pictures:
        top, left = (int(torch.randint(size, ())) for size in (tall, wide))
        for y in range(-top, height, tall):
            for x in range(-left, width, wide):
                tile = tiles[int(torch.randint(len(tiles), ()))]
                tile = tile.flip(-1) if torch.rand(()) < 0.5 else tile
                part = tile[:, max(-y, 0) : height - y, max(-x, 0) : width - x]
                picture[:, max(y, 0) : y + tall, max(x, 0) : x + wide] = part
    return pictures
