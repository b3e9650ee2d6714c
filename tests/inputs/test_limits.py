"""Small files that claim to be huge are refused from their headers."""

import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from quantize_tool.inputs import limits, merge_preprocessing
from quantize_tool.support.errors import InputError


@pytest.mark.parametrize(("rows", "message"), [(2**40, "limit for one"), (2**30, "truncated")])
def test_an_array_header(data_from, rows, message):
    with zipfile.ZipFile("d.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 4)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match=message):
        data_from("d.npz")


def test_an_idx_header(data_from):
    Path("train-images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**12, 2**10, 2**10))
    with pytest.raises(InputError, match=r"would expand to 4\.0 GiB"):
        data_from(".")


def test_one_value_stretched_into_a_huge_tensor(data_from, model_from):
    layer = nn.Linear(1, 1)
    layer.weight = nn.Parameter(torch.zeros(1, dtype=torch.float16).expand(2**20, 2**20))
    torch.save(layer, "m.pt")
    torch.save(layer.weight, "d.pt")
    for load, path in ((model_from, "m.pt"), (data_from, "d.pt")):
        with pytest.raises(InputError, match="limit for one tensor"):
            load(path)


def test_archive_expansion(data_from, monkeypatch):
    np.savez_compressed("d.npz", x=np.zeros((2**10, 2**10), np.float32))
    assert len(data_from("d.npz").data) == 2**10
    monkeypatch.setattr(limits, "EXPANSION_RATIO_APPLIES_FROM", 2**20)
    with pytest.raises(InputError, match="would expand"):
        data_from("d.npz")


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_image_pixels(data_from, side):
    Image.new("L", (1, 1)).save("1.bmp")
    content = bytearray(Path("1.bmp").read_bytes())
    struct.pack_into("<2i", content, 18, side, side)
    Path("1.bmp").write_bytes(content)
    with pytest.raises(InputError, match="limit"):
        data_from(".")
    with pytest.raises(InputError, match="limit"):
        merge_preprocessing(None, (side, side), None, None)


def test_table_size(data_from, monkeypatch):
    Path("d.csv").write_text("1,2\n" * 10)
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 20)
    with pytest.raises(InputError, match=r"limit .* for a table"):
        data_from("d.csv")


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory. Tried to")])
def test_lack_of_memory_is_not_called_damage(data_from, monkeypatch, error):
    def fail(*_, **__):
        raise error

    np.save("d.npy", np.zeros((2, 2)))
    monkeypatch.setattr(np.lib.format, "read_array", fail)
    with pytest.raises(InputError, match=r"^d\.npy does not fit in memory"):
        data_from("d.npy")
