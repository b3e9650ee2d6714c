import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader

from quantize_tool import inputs
from quantize_tool.inputs.datasets.image_files import read_header, read_image
from quantize_tool.support.errors import InputError
from tests.conversion_checks import Net

CLASSES = (np.arange(24).reshape(4, 6) % 3).astype("u1")


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_a_png_is(orientation, compression):
    image, exif = Image.fromarray(np.arange(24, dtype="u1").reshape(4, 6)), Image.Exif()
    exif[0x112] = orientation
    image.save("a.png", exif=exif)
    image.save("a.tif", exif=exif, compression=compression)
    with Image.open("a.png") as stored:
        upright = np.array(ImageOps.exif_transpose(stored))
    assert read_header(Path("a.tif")).size == upright.shape
    pixels = read_image(Path("a.tif"), inputs.ImagePreprocessing(channels=1))
    assert (255 * pixels[0]).round().tolist() == upright.tolist()


@pytest.fixture
def masks():
    Path("set/images").mkdir(parents=True)
    Path("set/masks").mkdir()
    Image.new("RGB", (6, 4)).save("set/images/a.png")
    return Path("set/masks")


@pytest.mark.parametrize(("name", "options"), [("a.webp", {}), ("a.tif", {"compression": "jpeg"})])
def test_a_lossy_mask_is_refused(data_from, masks, name, options):
    Image.fromarray(CLASSES).save(masks / name, **options)
    with pytest.raises(InputError, match="lossy"):
        data_from("set")


def test_a_lossless_webp_mask_is_read(batch_from, masks):
    Image.fromarray(CLASSES).save(masks / "a.webp", lossless=True, xmp=b"odd")
    assert batch_from("set").labels[0].tolist() == CLASSES.tolist()


def test_a_mask_of_few_grey_levels_keeps_its_values(batch_from, masks):
    (masks / "a.pgm").write_bytes(b"P5 6 4 2\n" + CLASSES.tobytes())
    assert batch_from("set").labels[0].tolist() == CLASSES.tolist()


def test_a_two_bit_mask_keeps_its_values(batch_from, masks):
    packed = np.packbits(np.unpackbits(CLASSES[..., None], axis=2)[..., 6:].reshape(4, 12), axis=1)
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 6, 4, 2, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(np.pad(packed, ((0, 0), (1, 0))).tobytes()),
        b"IEND",
    ]
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    (masks / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert batch_from("set").labels[0].tolist() == CLASSES.tolist()


def loaded(data, model, shape=None):
    return inputs.data_from(data, inputs.options_for(inputs.loaded_from(model), shape), print).data


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_flat_images_are_unflattened_as_they_were_flattened(order):
    images = nn.functional.interpolate(torch.randn(9, 3, 2, 2), 8, mode="bilinear")
    rows = loaded(images.permute(order).flatten(1), nn.Conv2d(3, 2, 1), (3, 8, 8))
    assert torch.equal(rows.take(range(9)).args[0], images)


def test_a_model_that_moves_the_channels_itself_gets_them_last():
    model = Net(lambda m, x: m.conv(x.permute(0, 3, 1, 2)), conv=nn.Conv2d(3, 2, 1))
    pixels = torch.randint(256, (4, 6, 6, 3), dtype=torch.uint8)
    assert torch.equal(loaded(pixels, model).take(range(4)).args[0], pixels / 255)


def test_rows_of_many_lengths_are_kept_whole():
    rows = torch.utils.data.Subset([torch.ones(2, 5 + n) for n in range(6)], range(6))
    for data in (rows, DataLoader(rows)):
        lengths = (batch.args[0].shape[2] for batch in loaded(data, nn.Conv1d(2, 2, 3)))
        assert sorted(lengths) == [5, 6, 7, 8, 9, 10]
