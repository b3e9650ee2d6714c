import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from quantize_tool.inputs import ImagePreprocessing, Split
from quantize_tool.support.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), dtype=np.uint8)
X = PIXELS.astype(np.float32) / 255
Y = np.array([2, 0, 1, 2])
TENSORS = {"x": torch.from_numpy(X), "y": torch.from_numpy(Y)}


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.savez(file, x=X, y=Y),
        lambda file: np.savez_compressed(file, X, Y),
        lambda file: np.savez(file, X=X.astype(">f4"), Y=Y.astype(np.uint16)),
        lambda file: np.savez(file, images=np.asfortranarray(X), labels=Y),
        lambda file: np.savez(file, x=X, y=np.array(["c", "a", "b", "c"])),
        lambda file: np.savez(file, x_train=X, y_train=Y, x_test=X[:1], y_test=Y[:1]),
        lambda file: torch.save(TENSORS, file),
        lambda file: torch.save((X, Y.tolist()), file),
        lambda file: file.write(safetensors.torch.save(TENSORS)),
    ],
)
def test_every_container_gives_the_same_rows(batch_from, save):
    with Path("data.bin").open("wb") as file:
        save(file)
    batch = batch_from("data.bin")
    torch.testing.assert_close((batch.args[0], batch.labels), (TENSORS["x"], TENSORS["y"]))


@pytest.mark.parametrize(
    ("stored", "options", "notice"),
    [
        (X.astype(np.float64), {}, "float64"),
        (PIXELS, {}, "0..255"),
        (PIXELS.transpose(0, 2, 3, 1), {"channels": 3}, "channels"),
        (X.transpose(0, 2, 3, 1), {"sample_shape": (3, 5, 6)}, "channels"),
        (X.reshape(4, -1), {"sample_shape": (3, 5, 6)}, "reshaped"),
    ],
)
def test_conversions_are_made_and_announced(batch_from, notices, stored, options, notice):
    np.save("x.npy", stored)
    batch = batch_from("x.npy", **options)
    torch.testing.assert_close(batch.args[0], TENSORS["x"])
    assert batch.args[0].is_contiguous() and batch.labels is None and notice in " ".join(notices)


def test_a_first_convolution_over_rows_is_not_taken_for_colours(batch_from):
    np.save("x.npy", X)
    assert batch_from("x.npy", channels=6).args[0].shape == X.shape


@pytest.mark.parametrize("stored", [PIXELS, PIXELS.astype(np.float32), X, (X - 0.5) / 0.25])
def test_pixels_are_normalised_exactly_once(batch_from, stored):
    np.save("x.npy", stored)
    batch = batch_from("x.npy", preprocessing=ImagePreprocessing(None, (0.5,), (0.25,)))
    torch.testing.assert_close(batch.args[0], (TENSORS["x"] - 0.5) / 0.25)


def test_small_grey_images_suit_an_rgb_model(batch_from):
    np.save("x.npy", np.full((2, 5, 5), 51, np.uint8))
    preprocessing = ImagePreprocessing((8, 8), (0.0, 0.1, 0.2), (1.0,), 3, 0.9)
    (images,) = batch_from("x.npy", sample_shape=(3, 8, 8), preprocessing=preprocessing).args
    torch.testing.assert_close(images, torch.tensor([0.2, 0.1, 0]).view(3, 1, 1).expand(2, 3, 8, 8))


@pytest.mark.parametrize(
    ("stored", "integer_input", "dtype"),
    [
        (np.int32, None, torch.int64),
        (np.uint8, True, torch.int64),
        (np.float32, True, torch.int64),
        (np.int64, False, torch.float32),
    ],
)
def test_whole_numbers_take_the_type_that_the_model_does(batch_from, stored, integer_input, dtype):
    np.save("x.npy", np.array([[1, 200]], stored))
    (values,) = batch_from("x.npy", integer_input=integer_input).args
    assert values.dtype == dtype and values.tolist() == [[1, 200]]


def test_several_inputs_go_by_name_even_when_one_is_called_y(batch_from, notices):
    np.savez("d.npz", y=X + 1, x=X, labels=Y, ids=Y)
    batch = batch_from("d.npz", input_names=("x", "y", "mask"), required_inputs=2)
    torch.testing.assert_close(batch.kwargs, {"x": TENSORS["x"], "y": TENSORS["x"] + 1})
    assert batch.labels.tolist() == Y.tolist() and "left out ids" in notices[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": X}, "holds a, b, but the model takes x"),
        ({"x": X, "y": Y[:3]}, "x has 4, y has 3"),
        ({"x": X[:0]}, "no rows"),
        ({"x": np.array([[0, 1], [np.nan, 1], [0, np.inf]])}, "at row 1, 2"),
        ({"x": X, "y": [0, 1, np.nan, 1]}, "labels.*row 2"),
        ({"x": np.array([[1], [1, 2]], dtype=object)}, "pickled"),
        ({"x": np.array(["a"])}, "as numbers"),
    ],
)
def test_bad_arrays(data_from, arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        data_from("d.npz")


def test_the_fingerprint_follows_the_content_not_the_name(data_from):
    changed = X.copy()
    changed[2, 1, 1, 1] += 1
    for name, values in (("a.npz", X), ("b.npz", X), ("c.npz", changed)):
        np.savez(name, x=values)
    first, same, other = (data_from(name).fingerprint for name in ("a.npz", "b.npz", "c.npz"))
    assert first == same != other


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    ("split", "rows"), [(Split.TRAINING, slice(0, 3)), (Split.EVALUATION, slice(3, 4))]
)
def test_an_idx_folder(batch_from, split, rows):
    images, labels = PIXELS[:, 0], Y.astype(np.uint8)
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images[:3])))
    Path("train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(labels[:3])))
    Path("t10k-images.idx3-ubyte").write_bytes(idx_bytes(images[3:]))
    Path("t10k-labels.idx1-ubyte").write_bytes(idx_bytes(labels[3:]))
    batch = batch_from(".", channels=1, split=split)
    torch.testing.assert_close(batch.args[0], TENSORS["x"][rows, :1])
    torch.testing.assert_close(batch.labels, TENSORS["y"][rows])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_idx_file(data_from, pack):
    Path("train-images-idx3-ubyte").write_bytes(pack(idx_bytes(PIXELS[:, 0]))[:-20])
    with pytest.raises(InputError, match="truncated"):
        data_from(".")
