"""Whole conversions of detectors, and the checks of their decoders and labels."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import quantize_tool as qt
from quantize_tool.inputs import Split
from quantize_tool.job.opening import open_job
from quantize_tool.job.preflight import check_job
from quantize_tool.job.sources import Sources
from quantize_tool.support.listener import Listener, RecordingListener
from quantize_tool.tasks.detection_decoding import Decoder
from quantize_tool.training.settings import Settings
from tests import detectors

pytest.importorskip("torchvision")
SIZES = ((64, 64), (50, 90), (90, 60))


@pytest.fixture(scope="module")
def grid():
    return detectors.trained_grid()


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked(model, decode=detectors.decode, **options):
    detectors.save_coco("set/_annotations.coco.json", "set", detectors.scenes(12))
    decoder, listener = Decoder(decode, "mine"), RecordingListener(Listener())
    sources = Sources(model, data={Split.EVALUATION: "set"}, decoder=decoder, **options)
    check_job(
        open_job(sources, sources.load_model(listener), listener, False), Settings(), listener
    )
    return " ".join(listener.notes)


@pytest.mark.slow
def test_a_named_function_scores_what_the_file_finds_in_padded_images(grid):
    detectors.save_voc("voc/Annotations", "voc/JPEGImages", detectors.scenes(30, SIZES))
    detectors.save_images("photos", detectors.scenes(16, SIZES, seed=2))
    options = {"eval_data": "voc", "resize": 64, "classes": "red,green", "listener": Listener()}
    result = qt.quantize(
        grid, "photos", "int8", decode="tests.detectors:decode", epochs=1, **options
    )
    figures = {figure.measure: figure for figure in result.quality.measures}
    assert (result.quality.task, result.quality.measure) == ("detection", "box mAP")
    assert figures["box mAP at IoU 0.5"].float_model > 75 and result.verdict == "close"
    result = qt.quantize(
        grid, None, "binary", decode=detectors.decode, plain_rounding=True, **options
    )
    assert result.verdict == "broken"
    assert "data:image/png" in Path(result.files["onnx"]).with_suffix(".rows.html").read_text()


@pytest.mark.slow
def test_classes_in_another_order_stop_the_run(grid):
    with pytest.raises(qt.InputError, match=r"'red' as class 0, not 1.*--classes"):
        checked(grid, classes="green,red")


@pytest.mark.slow
def test_a_decoder_is_checked_by_its_boxes(grid, monkeypatch):
    def in_shares(outputs, size):
        return [each | {"boxes": each["boxes"] / 64} for each in detectors.decode(outputs, size)]

    with pytest.raises(qt.InputError, match=r"mine gives boxes such as \(0\..* in pixels"):
        checked(grid, in_shares)
    monkeypatch.setattr("torchvision.ops.batched_nms", lambda x, *_: torch.arange(len(x)).repeat(2))
    assert "repeat another" in checked(grid)


def test_a_decoder_and_another_task_clash():
    with pytest.raises(qt.InputError, match="--decode is for detection"):
        Sources("model.pt", task="classes", decoder=Decoder(detectors.decode, "mine"))


@pytest.mark.slow
def test_detr_is_scored_as_its_own_processor_sees_each_image():
    pytest.importorskip("transformers")
    model, processor = detectors.detr()
    model.save_pretrained("detr"), processor.save_pretrained("detr")
    pictures = detectors.scenes(9, SIZES)
    detectors.save_images("photos/some class", pictures[:5])
    detectors.save_images("photos/the other", pictures[5:])
    options = {"plain_rounding": True, "save_pretrained": "saved"}
    result = qt.quantize("detr", None, "int4", eval_data="photos", listener=Listener(), **options)
    saved = type(processor).from_pretrained("saved")
    assert json.loads(Path("saved/config.json").read_text())["id2label"]["1"] == "green"
    session, counts = qt.open_session("saved/onnx/model.onnx"), []
    for image, _ in pictures:
        pixels = saved(image, return_tensors="pt")["pixel_values"]
        with torch.no_grad():
            original = model(pixels)
        logits, boxes = session.run(["logits", "pred_boxes"], {"pixel_values": pixels.numpy()})
        ours = type(original)(logits=torch.tensor(logits), pred_boxes=torch.tensor(boxes))
        found = (saved.post_process_object_detection(x)[0] for x in (original, ours))
        counts.append(found_again(*found))
    hits, total = np.sum(counts, 0)
    assert result.quality.task == "detection" and 0 < hits < total
    assert result.quality.quantized == pytest.approx(100 * hits / total)


def found_again(original, ours):
    from torchvision.ops import box_iou

    table = box_iou(ours["boxes"], original["boxes"])
    table *= ours["labels"][:, None] == original["labels"]
    for row in ours["scores"].argsort(descending=True):
        if table[row].max() >= 0.5:
            table[:, table[row].argmax()] = -1
    return int((table < 0).all(0).sum()), len(original["boxes"])
