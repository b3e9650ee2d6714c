import onnx
import torch
from onnx import numpy_helper
from torch import nn

import quantize_tool as qt


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(40, 40)
        self.register_buffer("mask", torch.full((40, 40), -torch.inf).triu(1))
        self.register_buffer("noise", torch.randn(40, 40))

    def forward(self, x):
        return (super().forward(x) + self.mask).softmax(-1) + self.noise


def test_equal_masks_are_stored_once_as_bytes_and_other_constants_as_they_are(tmp_path):
    model, x = nn.Sequential(Masked(), Masked(), Masked()).eval(), torch.randn(3, 40, 40)
    qt.export(qt.convert(model, (x,), "int4", quantize_all=True), (x,), path := tmp_path / "m.onnx")
    arrays = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    kinds = sorted(array.dtype.name for array in arrays if array.shape == (40, 40))
    assert kinds == ["float32"] * 3 + ["uint8"]
