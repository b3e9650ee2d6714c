from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from quantize_tool.inputs import ImagePreprocessing, map_labels
from quantize_tool.support.errors import InputError

CLASSES = np.random.default_rng(0).integers(0, 3, (4, 6), dtype=np.uint8)
PICTURE = CLASSES * 100


def save(name, pixels, mode=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    if mode == "P":
        image.putpalette([200, 0, 0, 0, 200, 0, 0, 0, 200])
    (image.convert(mode) if mode else image).save(name)


@pytest.mark.parametrize(
    ("image", "mask", "mode"),
    [
        ("images/a.jpg", "masks/a.png", None),
        ("train/Images/deep/a.png", "train/labels/deep/a_mask.png", "RGB"),
        ("images/training/a.png", "annotations/training/a.png", "P"),
    ],
)
def test_masks_hold_class_indices(data_from, image, mask, mode):
    save(f"set/{image}", PICTURE)
    save(f"set/{mask}", CLASSES, mode)
    loaded = data_from("set")
    assert torch.equal(loaded.data.take([0]).labels[0], torch.tensor(CLASSES).long())
    assert loaded.task_hint == "segmentation" and Path("set", mask) in loaded.files


@pytest.mark.parametrize(
    ("stored", "count_from_one", "expected"),
    [
        ([0, 1, 255], False, [0, 1, -100]),
        ([0, 255, 255], False, [0, 1, 1]),
        ([0, 1, 255], True, [-100, 0, -100]),
    ],
)
def test_what_255_means(batch_from, stored, count_from_one, expected):
    for folder in ("images", "masks"):
        save(f"set/{folder}/a.png", np.array([stored], np.uint8))
    preprocessing = ImagePreprocessing(masks_count_from_one=count_from_one)
    assert batch_from("set", preprocessing=preprocessing).labels.tolist() == [[expected]]


@pytest.mark.parametrize("fit", ["cover", "stretch", "pad"])
def test_a_mask_is_cut_where_its_image_is(batch_from, fit):
    save("set/images/a.png", PICTURE + 50)
    save("set/masks/a.png", CLASSES)
    preprocessing = ImagePreprocessing((9, 9), crop_ratio=0.75, interpolation="nearest", fit=fit)
    batch = batch_from("set", preprocessing=preprocessing)
    brightness = (batch.args[0][:, 0] * 255).round().long()
    assert torch.equal(batch.labels, torch.where(brightness == 0, -100, brightness // 100))


def test_the_one_mask_with_a_stray_class_is_checked_before_training(data_from):
    for index in range(3):
        save(f"set/images/{index}.png", PICTURE)
        save(f"set/masks/{index}.png", CLASSES + 5 * (index == 2))
    largest = []
    map_labels(data_from("set").data, lambda labels, _: largest.append(labels.max()))
    assert largest == [7]


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("masks/other.png", CLASSES, r"no match in set.masks: set.images.b\.png"),
        ("masks/b.png", CLASSES.T, r"b\.png is 6x4 but its image .* is 4x6"),
        ("masks/b.jpg", CLASSES, "JPEG"),
        ("masks/b.png", np.stack([CLASSES, PICTURE, PICTURE], -1), "in colour"),
        ("masks/a.bmp", CLASSES, "same name"),
    ],
)
def test_masks_that_do_not_match(data_from, name, pixels, message):
    for each in ("images/a.png", "images/b.png", "masks/a.png"):
        save(f"set/{each}", CLASSES)
    save(f"set/{name}", pixels)
    with pytest.raises(InputError, match=message):
        data_from("set")


@pytest.mark.parametrize("folders", [("inputs", "targets"), ("lr", "hr")])
def test_target_images_may_be_larger(data_from, folders):
    large = PICTURE.repeat(2, 0).repeat(2, 1)
    save(f"set/{folders[0]}/a.png", PICTURE)
    save(f"set/{folders[1]}/a.png", large)
    loaded = data_from("set", preprocessing=ImagePreprocessing(mean=(0.5,), std=(0.5,)))
    expected = torch.tensor(large)[None, None] / 127.5 - 1
    torch.testing.assert_close(loaded.data.take([0]).labels, expected)
    assert loaded.task_hint == "regression"
    save(f"set/{folders[1]}/a.png", large[1:])
    with pytest.raises(InputError, match="is 7x12 but its input"):
        data_from("set")


def test_noisy_and_clean_are_classes_to_a_classifier(batch_from):
    for folder in ("clean", "noisy"):
        save(f"set/{folder}/a.png", PICTURE)
    assert batch_from("set", outputs=2).labels.tolist() == [0, 1]


def test_arrays_with_masks_are_not_cropped(batch_from):
    np.savez("d.npz", x=PICTURE[None, None], y=CLASSES[None])
    batch = batch_from("d.npz", preprocessing=ImagePreprocessing((4, 4), crop_ratio=0.5))
    whole = batch_from("d.npz", preprocessing=ImagePreprocessing((4, 4)))
    assert torch.equal(batch.args[0], whole.args[0])


def test_voc_has_masks_for_only_some_images(batch_from, notices):
    for number in range(3):
        save(f"set/JPEGImages/{number}.jpg", PICTURE)
    for number in (0, 2):
        save(f"set/SegmentationClass/{number}.png", CLASSES + number)
        save(f"set/SegmentationObject/{number}.png", CLASSES)
    assert batch_from("set").labels.amax((1, 2)).tolist() == [2, 4]
    assert any("masks for 2 of 3 images" in notice for notice in notices)
    Path("set/ImageSets/Segmentation").mkdir(parents=True)
    Path("set/ImageSets/Segmentation/train.txt").write_text("2\n")
    assert batch_from("set").labels.amax((1, 2)).tolist() == [4]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("DIV2K_valid_LR_bicubic/X2/080{}x2.png", "DIV2K_valid_HR/080{}.png"),
        ("noisy_trainset_28spk/{}.png", "clean_trainset_28spk/{}.png"),
        ("input/{}.png", "output/{}.png"),
        ("input/{}_noisy.png", "target/{}_clean.png"),
        ("noisy/{}_noisy.png", "clean/{}_clean.png"),
        ("{}_noisy.png", "{}_clean.png"),
        ("{}.png", "{}_target.png"),
    ],
)
def test_inputs_and_targets_as_sets_name_them(batch_from, before, after):
    for number in (1, 2):
        save(f"set/{before.format(number)}", PICTURE + number)
        save(f"set/{after.format(number)}", PICTURE + 10 * number)
    batch = batch_from("set")
    found = [(255 * x.amin((1, 2, 3))).round().tolist() for x in (batch.args[0], batch.labels)]
    assert found == [[1, 2], [10, 20]]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("noisy/{}.png", "clean/{}.png"),
        ("{}_noisy.png", "{}_clean.png"),
        ("{}.png", "{}_mask.png"),
    ],
)
def test_one_missing_partner_does_not_turn_the_answers_into_inputs(data_from, before, after):
    for number in range(3):
        save(f"set/{before.format(number)}", PICTURE)
        save(f"set/{after.format(number)}", CLASSES)
    Path("set", after.format(1)).unlink()
    with pytest.raises(InputError, match=r"1 file\(s\) have no match .*1(_noisy)?\.png"):
        data_from("set")
