import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from quantize_tool.inputs import Split
from quantize_tool.support.errors import InputError

GREYS = [10, 20, 30]


def png(grey):
    Image.new("L", (4, 4), grey).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def embedded(contents):
    return [{"bytes": content, "path": "gone.png"} for content in contents]


def save_parquet(path, names=None, **columns):
    features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
    facts = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns, metadata=facts), path)


@pytest.fixture
def photos():
    Path("set/my photos").mkdir(parents=True)
    for grey in [*GREYS, 1, 2, 3]:
        Path(f"set/my photos/{grey}.png").write_bytes(png(grey))


def greys_of(batch):
    return (255 * batch.args[0][:, 0, 0, 0]).round().tolist()


@pytest.mark.parametrize(
    ("model_names", "labels"),
    [(None, [1, 0, 1]), (["Cat", "bird", "dog"], [0, 2, 0]), (["this", "that"], [1, 0, 1])],
)
def test_images_in_parquet_with_their_class_names(batch_from, model_names, labels):
    images = embedded(map(png, GREYS))
    save_parquet("a.parquet", ["dog", "cat"], image=images, file=["a.png"] * 3, label=[1, 0, 1])
    batch = batch_from("a.parquet", class_names=model_names)
    assert (greys_of(batch), batch.labels.tolist()) == (GREYS, labels)


def test_a_hub_folder_gives_all_parts_of_the_split(batch_from):
    for name, grey, label in (("train-0", 10, 0), ("train-1", 20, 1), ("test-0", 30, -1)):
        image = embedded([png(grey)])
        save_parquet(f"set/data/{name}-of-2.parquet", ["a", "b"], image=image, label=[label])
    batch, withheld = batch_from("set"), batch_from("set", split=Split.EVALUATION)
    assert (greys_of(batch), batch.labels.tolist()) == ([10, 20], [0, 1])
    assert (greys_of(withheld), withheld.labels) == ([30], None)


def test_recordings_and_masks_in_parquet(batch_from):
    soundfile = pytest.importorskip("soundfile")
    sounds = []
    for kind in ("WAV", "FLAC"):
        soundfile.write(file := io.BytesIO(), np.full(8, 0.25), 8000, format=kind)
        sounds.append(file.getvalue())
    save_parquet("sounds.parquet", audio=embedded(sounds), word=["yes", "no"])
    batch = batch_from("sounds.parquet")
    assert (batch.args[0].tolist(), batch.labels.tolist()) == ([[0.25] * 8] * 2, [1, 0])
    save_parquet("masks.parquet", annotation=embedded([png(2)]), image=embedded([png(10)]))
    batch = batch_from("masks.parquet")
    assert (greys_of(batch), batch.labels.unique().tolist()) == ([10], [2])


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.csv", "path,label", "my photos/{}.png,{}"),
        ("a.csv", "Pets\nPhoto;Breed", "my photos\\{}.png;{}"),
        ("a.csv", "", "{}.png,{}"),
        ("a.txt", "", "{}.png {}"),
        ("a.tsv", "id\tfile\tnote\tclass", "7\tset/my photos/{}.png\tblurred\t{}"),
        ("a.jsonl", "", '{{"file_name": "{}.png", "label": "{}"}}'),
    ],
)
def test_a_table_of_paths_with_labels(photos, data_from, name, header, row):
    rows = map(row.format, GREYS, ["dog", "cat", "Dog"])
    Path("set", name).write_text("\n".join([header, *rows]))
    loaded = data_from(f"set/{name}")
    batch = loaded.data.take(range(len(loaded.data)))
    assert (greys_of(batch), batch.labels.tolist()) == (GREYS, [1, 0, 1])
    assert loaded.class_names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("table", "own", "other"),
    [
        ("set/test.csv", "set/test", "set/train"),
        ("set/train_images.csv", "set/train/images", "set/test/images"),
        ("set/annotations/train.csv", "set/train/images", "set/test/images"),
        ("set/test/labels.csv", "set/test", "set"),
    ],
)
def test_another_splits_files_of_the_same_names_are_never_read(batch_from, table, own, other):
    for folder in (own, other, Path(table).parent):
        Path(folder).mkdir(parents=True, exist_ok=True)
    for grey in GREYS:
        Path(own, f"{grey}.png").write_bytes(png(grey))
        Path(other, f"{grey}.png").write_bytes(png(0))
    Path(table).write_text("file,label\n10.png,a\n20.png,b\n30.png,a\n")
    assert greys_of(batch_from(table)) == GREYS
    Path(own, "20.png").unlink()
    with pytest.raises(InputError, match=r"Line 3 .*20\.png does not exist"):
        batch_from(table)


def test_paths_alone_and_with_numbers(photos, batch_from):
    Path("set/a.txt").write_text("my photos/10.png\nmy photos/20.png\n")
    assert (greys_of(batch := batch_from("set/a.txt")), batch.labels) == ([10, 20], None)
    Path("set/a.csv").write_text("file;age;size\n10.png;1,5;3\n20.png;2;4\n")
    assert batch_from("set/a.csv").labels is None
    assert batch_from("set/a.csv", label_column="age").labels.tolist() == [1.5, 2]


def test_a_column_of_target_files(photos, data_from):
    Path("set/a.csv").write_text("first,second\n1.png,10.png\n2.png,20.png\n")
    with pytest.raises(InputError, match="Say which are the targets with --target-column"):
        data_from("set/a.csv")
    loaded = data_from("set/a.csv", target_column="first")
    batch = loaded.data.take([0, 1])
    assert (greys_of(batch), loaded.task_hint) == ([10, 20], "regression")
    assert (255 * batch.labels[:, 0, 0, 0]).round().tolist() == [1, 2]
    Path("set/a.csv").write_text("clean_path,noisy_path\n1.png,10.png\n")
    assert greys_of(data_from("set/a.csv").data.take([0])) == [10]


def test_features_beside_a_files_name_stay_a_table_of_numbers(batch_from):
    Path("a.csv").write_text("file,pitch,tempo,label\na.wav,1,2,0\nb.wav,3,4,1\n")
    assert batch_from("a.csv", features=2).args[0].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("gone.png,cat", {}, r"Line 3 of set.a\.csv, column 'file', names the file gone\.png"),
        ("~gone.png,cat", {}, "Line 3 .* names the file ~gone"),
        (",cat", {}, "Line 3 .* column 'file', has no usable value"),
        ("20.png,", {}, "Line 3 .* column 'label', has no usable value"),
        ("20.png,cat", {"target_column": "label"}, "must be one column of files"),
    ],
)
def test_a_bad_row_is_named(photos, data_from, row, options, message):
    Path("set/a.csv").write_text(f"file,label\n10.png,dog\n{row}\n30.png,dog\n")
    with pytest.raises(InputError, match=message):
        data_from("set/a.csv", **options)


@pytest.mark.parametrize(
    ("second", "label", "message"),
    [
        (b"junk", 0, "Cannot read the image in row 2 of a.parquet, column 'image'"),
        (png(1), 2, "Row 2 of a.parquet, column 'label', has the class 2"),
    ],
    ids=["image", "label"],
)
def test_a_bad_row_of_parquet_is_named(data_from, second, label, message):
    save_parquet("a.parquet", ["a", "b"], image=embedded([png(1), second]), label=[0, label])
    with pytest.raises(InputError, match=message):
        data_from("a.parquet")
