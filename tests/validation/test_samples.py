import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.validation.samples import make_samples


def test_a_large_image_is_run_once_at_its_size_where_the_file_takes_others():
    model = qt.convert(nn.Conv2d(3, 2, 8, 8), (torch.rand(2, 3, 32, 32),)).eval()
    feed = {"input": torch.rand(1, 3, 640, 640)}

    def shapes(*sides):
        samples = make_samples(model, feed, {"input": ["batch", 3, *sides]}, (1, 2))
        return [sample.feed["input"].shape[::2] for sample in samples]

    assert shapes("height", "width")[:3] == [(1, 640), (1, 160), (2, 160)]
    assert shapes(640, 640) == [(1, 640), (2, 640)]
