import json
import logging
from pathlib import Path

import pytest
import torch

from quantize_tool.inputs import ImagePreprocessing, Split
from quantize_tool.support.errors import InputError
from tests.detectors import COLOURS, save_coco, save_images, save_voc, save_yolo, scenes

PICTURES, OTHERS = scenes(3, [(48, 64)]), scenes(2, [(48, 64)], seed=1)


@pytest.fixture
def boxes_from(data_from):
    def load(path="set", **options):
        rows = data_from(path, **{"task": "detection", "class_names": COLOURS} | options).data
        images = (rows.take([row]).labels[0] for row in range(len(rows)))
        return [[[b[4], *b[:4]] for b in x.round().tolist() if b[4] >= 0] for x in images]

    return load


def drawn(pictures):
    return [list(map(list, boxes)) for _, boxes in pictures]


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("save", "boxes", "images", "given"),
    [
        (save_coco, "set/annotations/instances_{}2017.json", "set/{}2017", "set"),
        (save_coco, "set/{}/_annotations.coco.json", "set/{}", "set"),
        (save_coco, "set/{}.json", "set/images/{}", "set/train.json"),
        (save_voc, "set/{}/Annotations", "set/{}/JPEGImages", "set"),
        (save_voc, "set/{}", "set/{}", "set/train"),
        (save_yolo, "set/labels/{}", "set/images/{}", "set"),
        (save_yolo, "set/labels/{}", "set/images/{}", "set/images/train"),
        (save_yolo, "set/{}/labels", "set/{}/images", "set"),
        (save_yolo, "set/{}", "set/{}", "set"),
    ],
)
def test_every_layout_gives_the_same_boxes(boxes_from, save, boxes, images, given):
    for split, pictures in (("train", PICTURES), ("val", OTHERS * 2)):
        save(boxes.format(split), images.format(split), pictures)
    assert boxes_from(given) == drawn(PICTURES)


@pytest.mark.parametrize(
    "preprocessing",
    [
        ImagePreprocessing((96, 96)),
        ImagePreprocessing((24, 200), fit="within"),
        ImagePreprocessing((96, 96), channels=3).done_by(
            lambda image: torch.nn.functional.pad(
                torch.tensor(bytearray(image.tobytes())).view(48, 64, 3).permute(2, 0, 1) / 255,
                (0, 32, 0, 48),
            ),
            is_exact=False,
        ),
    ],
    ids=["padded", "within", "a library pads one side"],
)
def test_boxes_keep_their_place_and_their_proportions(data_from, preprocessing):
    save_yolo("set", "set", PICTURES[:1])
    batch = data_from("set", task="detection", preprocessing=preprocessing).data.take([0])
    *corners, label, _ = batch.labels[0, 0].tolist()
    rows, columns = torch.where(batch.args[0][0, int(label)] > 0.6)
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert corners == pytest.approx(list(map(int, seen)), abs=1)
    assert corners[2] - corners[0] == pytest.approx(corners[3] - corners[1], abs=0.01)


def test_names_are_matched_to_the_model_or_keep_the_sets_order(boxes_from, data_from):
    save_yolo("set/labels", "set/images", PICTURES)
    Path("set/data.yaml").write_text("names:\n  0: red\n  1: no\n")
    assert data_from("set", task="detection").class_names == ["red", "no"]
    found = boxes_from(class_names=["background", "No", "RED"])
    assert found == [[[2 - box[0], *box[1:]] for box in boxes] for boxes in drawn(PICTURES)]


@pytest.mark.parametrize("yes", ["1", "1.0", "true"])
def test_crowds_and_difficult_objects_are_marked(data_from, yes):
    save_coco("coco/boxes.json", "coco", PICTURES)
    save_voc("voc", "voc", PICTURES)
    edit("coco/boxes.json", '"iscrowd": 0', f'"iscrowd": {yes}')
    edit("voc/000.xml", "<difficult>0", f"<difficult>{yes}")
    for name in ("coco", "voc"):
        labels = data_from(name, task="detection").data.take(range(3)).labels
        assert labels[:, 0, 5].tolist() == [1, 0, 0]


def test_voc_lists_its_splits_and_may_count_from_zero(boxes_from, notices):
    pictures = [(PICTURES[0][0], [(1, 0, 0, 9, 9)]), *PICTURES]
    save_voc("set/Annotations", "set/JPEGImages", pictures, first=0)
    Path("set/Annotations/002.xml").unlink()
    Path("set/ImageSets/Main").mkdir(parents=True)
    Path("set/ImageSets/Main/train.txt").write_text("000\r\n002\r\n003\r\n")
    assert boxes_from() == drawn([pictures[0], pictures[3]])
    assert any("left out 1 image(s) without an XML file" in notice for notice in notices)


def test_a_set_of_trainval_and_test_is_not_fitted_on_its_test(boxes_from, notices):
    save_voc("voc/Annotations", "voc/JPEGImages", PICTURES + OTHERS)
    Path("voc/ImageSets/Main").mkdir(parents=True)
    Path("voc/ImageSets/Main/trainval.txt").write_text("000\n001\n002\n")
    Path("voc/ImageSets/Main/test.txt").write_text("003\n004\n")
    save_coco("coco/annotations/trainval.json", "coco/trainval", PICTURES)
    save_coco("coco/annotations/test.json", "coco/test", OTHERS)
    for name in ("voc", "coco"):
        assert boxes_from(name) == drawn(PICTURES)
        assert boxes_from(name, split=Split.EVALUATION) == drawn(OTHERS)
    assert f"Using the boxes in {Path('coco/annotations/trainval.json')}." in notices


def test_a_voc_object_with_several_boxes_keeps_them_all(boxes_from):
    save_voc("set", "set", PICTURES[:1])
    second = "<bndbox><xmin>2</xmin><ymin>3</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    edit("set/000.xml", "</object>", f"{second}<part>{second}</part></object>")
    ((first,),) = drawn(PICTURES[:1])
    assert boxes_from() == [[first, [first[0], 1, 2, 9, 9]]]


@pytest.mark.parametrize("save", [save_voc, save_yolo])
def test_boxes_that_match_no_image_at_all_are_not_passed_over(data_from, notices, save):
    save("set/labels", "set/images", PICTURES)
    for file in list(Path("set/labels").iterdir()):
        file.rename(file.with_stem(f"{file.stem}.png"))
    assert data_from("set", task="detection").data.take([0]).labels is None
    assert any("no labels" in notice and "000.png." in notice for notice in notices)


def test_an_empty_yolo_file_shows_nothing_and_raises_no_alarm(boxes_from, monkeypatch):
    save_yolo("set/labels", "set/images", PICTURES)
    Path("set/labels/000.txt").write_text("")
    logged = []
    monkeypatch.setattr(logging.Logger, "handle", lambda _, record: logged.append(record.msg))
    assert boxes_from() == [[], *drawn(PICTURES[1:])]
    assert not logged


def test_yolo_as_people_save_it(boxes_from):
    save_yolo("set/labels", "set/images", PICTURES)
    Path("set/labels/000.txt").unlink()
    for name, old, new, encoding in (("001", ".", ",", "utf-8-sig"), ("002", " ", "\t", "utf-16")):
        file = Path(f"set/labels/{name}.txt")
        file.write_text("\n" + file.read_text().replace(old, new), encoding, newline="\r\n")
    assert boxes_from() == [[], *drawn(PICTURES[1:])]


def coco_with(change):
    save_coco("set/boxes.json", "set", PICTURES)
    content = json.loads(Path("set/boxes.json").read_text())
    change(content)
    Path("set/boxes.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("key", "field", "value", "message"),
    [
        ("annotations", "bbox", [50, 2, 20, 9], r"Entry 2 \(id 2\) of the annotations .* outside"),
        ("annotations", "bbox", [9, 9, -5, 5], "Entry 2 .* ends before it starts"),
        ("annotations", "bbox", [1, 2, "x", 4], "Entry 2 .* 'x' where a number"),
        ("annotations", "bbox", None, "Entry 2 .* has no bbox"),
        ("annotations", "image_id", 99, "Entry 2 .* no image has that id"),
        ("annotations", "category_id", 99, "Entry 2 .* no category has that id"),
        ("images", "file_name", "gone.png", r"Entry 2 \(id 11\) .*gone\.png does not exist"),
        ("images", "width", 640, "Entry 2 .* width of 640.* is 64 wide"),
        ("images", "id", 10, "Entry 2 .* id of an earlier one"),
    ],
)
def test_bad_coco_names_the_entry(boxes_from, key, field, value, message):
    coco_with(lambda content: content[key][1].update({field: value}))
    with pytest.raises(InputError, match=message):
        boxes_from()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0.9 0.5 0.4 0.2", "lies outside its image"),
        ("0 32 24 10 10", "shares of the sides"),
        ("0 0.5 0.5 0.1", "4 value"),
        ("2 0.5 0.5 0.1 0.1", "class 2, but the model's are 0 to 1"),
        ("0 nan 0.5 0.1 0.1", "where a number"),
    ],
)
def test_bad_yolo_names_the_line(boxes_from, line, message):
    save_yolo("set/labels", "set/images", PICTURES)
    Path("set/labels/001.txt").write_text(f"1 0.5 0.5 1.004 1\n{line}\n")
    with pytest.raises(InputError, match=rf"Line 2 of set.labels.001\.txt .*{message}"):
        boxes_from()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<xmax>", "<xmax>9", r"Object 1 of set.001\.xml has a box that lies outside"),
        ("<xmin>", "<xmin>?", r"Object 1 of set.001\.xml, xmin, has '\?"),
        ("<object>", "<object><name>red</name></object><object>", "Object 1 .* has no bndbox"),
        ("</object>", "", r"Cannot read set.001\.xml .*line"),
    ],
)
def test_bad_voc_names_the_object(boxes_from, old, new, message):
    save_voc("set", "set", PICTURES)
    edit("set/001.xml", old, new)
    with pytest.raises(InputError, match=message):
        boxes_from()


def test_an_export_that_failed_is_not_taken_for_no_labels(boxes_from):
    save_images("set", PICTURES)
    Path("set/_annotations.coco.json").touch()
    with pytest.raises(InputError, match=r"Cannot read set._annotations\.coco\.json"):
        boxes_from()


@pytest.mark.parametrize("save", [save_voc, save_yolo])
def test_boxes_whose_image_is_missing(boxes_from, save):
    save("set/labels", "set/images", PICTURES)
    Path("set/images/001.png").unlink()
    with pytest.raises(InputError, match=r"no image of the same name: set.labels.001\."):
        boxes_from()


def test_without_a_decoder_a_folder_gives_its_images_and_says_so(data_from, notices):
    save_coco("set/_annotations.coco.json", "set", PICTURES)
    assert data_from("set").data.take([0]).labels is None
    assert any("seems to hold boxes" in notice and "--decode" in notice for notice in notices)
    with pytest.raises(InputError, match=r"holds COCO boxes.*--decode"):
        data_from("set/_annotations.coco.json")


def test_large_images_come_a_few_at_a_time_unless_told_otherwise(data_from):
    save_images("set", PICTURES)
    options = {"task": "detection", "preprocessing": ImagePreprocessing((640, 640))}
    assert data_from("set", **options).data.batch_limit == 5
    assert data_from("set", batch_size=16, **options).data.batch_limit is None
