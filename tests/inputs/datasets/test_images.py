from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from quantize_tool.inputs import ImagePreprocessing, Split, merge_preprocessing
from quantize_tool.support.errors import InputError

GREY = np.random.default_rng(0).integers(0, 256, (4, 6), dtype=np.uint8)
CLEAN = Image.fromarray(GREY).convert("RGB")


def save(name, image=CLEAN, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)


def test_ordinary_files_read_like_clean_ones(batch_from, notices):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    save("set/a/clean.png")
    save("set/a/UPPER.BMP")
    save("set/a/deeper/grey.png", CLEAN.convert("L"))
    save("set/b/alpha.png", CLEAN.convert("RGBA"))
    save("set/b/deep.png", Image.fromarray(GREY.astype(np.uint16) * 257))
    save("set/b/rotated.png", CLEAN.transpose(Image.Transpose.ROTATE_90), exif=sideways)
    save("set/.ipynb_checkpoints/copy.png")
    for stray in ("set/.DS_Store", "set/a/._clean.png", "set/b/Thumbs.db"):
        Path(stray).write_text("stray")
    Path("set/a/loop").symlink_to("..")
    batch = batch_from("set")
    torch.testing.assert_close(batch.args[0], (torch.from_numpy(GREY) / 255).expand(6, 3, 4, 6))
    assert batch.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert "skipped 5" in notices[0] and "1 RGBA" in " ".join(notices)


@pytest.mark.parametrize("size", [(50, 37), (37, 61)])
def test_resize_and_crop_match_torchvision(batch_from, size):
    transforms = pytest.importorskip("torchvision.transforms")
    image = Image.fromarray(np.random.default_rng(1).integers(0, 256, (*size, 3), dtype=np.uint8))
    save("flat/one.png", image)
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    expected = transforms.CenterCrop(14)(transforms.Resize(16)(image))
    expected = transforms.Normalize(mean, std)(transforms.ToTensor()(expected))
    batch = batch_from("flat", preprocessing=ImagePreprocessing((14, 14), mean, std, 3, 0.875))
    torch.testing.assert_close(batch.args[0][0], expected)
    assert batch.labels is None


def test_folders_are_matched_to_the_models_classes(batch_from, data_from):
    for name in ("Great_Dane", "n01440764"):
        save(f"set/{name}/1.png")
    names = ["n01440764 tench, Tinca tinca", "cat", "great dane"]
    assert batch_from("set", class_names=names).labels.tolist() == [2, 0]
    save("set/zebra/1.png")
    with pytest.raises(InputError, match="classes that the model does not: 'zebra'"):
        data_from("set", class_names=names)


def test_train_and_val_are_not_classes(data_from):
    for name in ("train/cat/1.png", "train/dog/1.png", "train/dog/2.png", "val/dog/1.png"):
        save(f"set/{name}")
    train = data_from("set")
    held_out = data_from("set", split=Split.VALIDATION, class_names=train.class_names)
    assert (len(train.data), train.class_names) == (3, ["cat", "dog"])
    assert len(held_out.data) == 1 and held_out.data.take([0]).labels.tolist() == [1]


def test_pixels_are_read_when_they_are_taken(data_from):
    save("flat/1.png")
    before = data_from("flat", channels=1)
    save("flat/1.png", Image.new("RGB", CLEAN.size, "white"))
    assert torch.equal(before.data.take([0]).args[0], torch.ones(1, 1, 4, 6))
    assert data_from("flat", channels=1).fingerprint != before.fingerprint


def test_bad_folders_stop_before_training(data_from):
    Path("flat").mkdir()
    with pytest.raises(InputError, match="no images"):
        data_from("flat")
    save("flat/1.png")
    save("flat/2.png", CLEAN.resize((9, 9)))
    with pytest.raises(InputError, match=r"2\.png is 9x9\. Add --resize"):
        data_from("flat")
    with pytest.raises(InputError, match="--mean has 2 values"):
        data_from("flat", preprocessing=ImagePreprocessing((4, 4), (0.1, 0.2)))
    Path("flat/3.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"3\.jpg.*Remove or replace"):
        data_from("flat", sample_shape=(3, 4, 4))


def test_flags_win_over_the_models_config():
    from_model = ImagePreprocessing((8, 8), (0.5,), (0.5,), 3)
    merged = merge_preprocessing(from_model, (4, 6), None, [2])
    assert merged == ImagePreprocessing((4, 6), (0.5,), (2.0,), 3)
    assert merge_preprocessing(None, None, None, None) is None


@pytest.mark.parametrize("flags", [((0, 4), None, None), (None, [np.nan], None), (None, None, [0])])
def test_bad_flags(flags):
    with pytest.raises(InputError, match="takes"):
        merge_preprocessing(None, *flags)


@pytest.mark.parametrize("name", ["1.png", "1.tif", "1.pgm"])
def test_16_bit_grey_keeps_every_level(batch_from, notices, name):
    levels = np.array([[0, 100, 128, 4095]], np.uint16)
    save(f"flat/{name}", Image.fromarray(levels))
    assert batch_from("flat").args[0].flatten().tolist() == pytest.approx(levels[0] / 65535)
    assert "if white is 4095" in " ".join(notices)


@pytest.mark.parametrize(
    ("dtype", "options"), [("u2", {"tiffinfo": {339: 2}}), ("i4", {}), ("f4", {})]
)
def test_pixels_of_unknown_range_are_refused(data_from, dtype, options):
    save("flat/1.tif", Image.fromarray(GREY.astype(dtype)), **options)
    with pytest.raises(InputError, match="range the file does not state"):
        data_from("flat")
