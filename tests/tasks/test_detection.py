"""The task, on outputs that the tests make up: each slot has a box and a logit for each class."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.fitting.curvature import task_noise
from quantize_tool.report.verdict import judge
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.errors import InputError
from quantize_tool.tasks.detection_decoding import Decoder
from quantize_tool.tasks.guessing import Hints, choose_task
from tests.task_samples import scored, values_of

ROWS, SLOTS = 40, 32
IMAGES = torch.rand(ROWS, 3, 16, 16)
#: Small, of class 0; large, of class 1; and a near miss.
BOXES = torch.tensor([[0.0, 0, 20, 20], [100, 100, 300, 300], [40, 40, 60, 60]])


class Slots(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Conv2d(3, 1, 1) for name in names})

    def forward(self, input):
        return {name: head(input) for name, head in self.heads.items()}


def decode(outputs, size):
    scores, labels = outputs["logits"].sigmoid().max(2)
    rows = zip(outputs["boxes"], scores, labels, scores > 0.05, strict=True)
    return [{"boxes": b[kept], "scores": s[kept], "labels": n[kept]} for b, s, n, kept in rows]


def outputs():
    logits, boxes = torch.full((ROWS, SLOTS, 2), -8.0), BOXES[2].repeat(ROWS, SLOTS, 1)
    logits[:, 0, 0], logits[:, 1, 1], logits[:, 2, 0], boxes[:, :3] = 3, 3, -0.5, BOXES
    return {"logits": logits, "boxes": boxes}


@pytest.fixture(scope="module")
def task_for():
    models = {}

    def choose(function=decode, given=None, labels=None, is_complete=False, **hints):
        given = given or outputs()
        if (names := tuple(given)) not in models:
            models[names] = qt.convert(Slots(names), (IMAGES[:2],)).eval()
        hints = Hints(decoder=function and Decoder(function, "mine", is_complete), **hints)
        sample = FeedBatch({"input": IMAGES}, labels)

        def run(feed):
            return {name: y[: len(feed["input"])] for name, y in given.items()}

        return choose_task(models[names], sample, hints, run)

    return choose


def test_boxes_are_found_again_by_size_and_none_may_be_made_up(task_for):
    changed = outputs()
    changed["boxes"][:10, 0] += 8  # Too far for a small box,
    changed["boxes"][:, 1] += 8  # and not for a large one.
    changed["logits"][:4, 1] = torch.tensor([3.0, -8])
    changed["logits"][:20, 2, 0] = 0.5
    found = values_of(scored(task_for(), changed, outputs(), given=IMAGES))
    assert found["share of boxes found again"] == pytest.approx(100 * 66 / 80)
    assert found["share of boxes that float finds too"] == pytest.approx(100 * 66 / 100)
    assert found["share of small boxes found again"] == 75
    assert found["share of large boxes found again"] == 90
    assert "share of medium boxes found again" not in found


def test_a_lost_class_decides_the_verdict_although_most_boxes_stay(task_for):
    original = outputs()
    original["logits"][:, 3:20, 1] = 3
    original["boxes"][:, 3:20] = BOXES[1] + 400 * torch.arange(1, 18)[:, None]
    changed = {name: x.clone() for name, x in original.items()}
    changed["logits"][:, 0] = -8
    task = replace(task_for(), scores_parts=True, class_names=["sign", "car"])
    score = scored(task, changed, original, given=IMAGES)
    assert score.headline.quantized > 90 and judge(score, "unseen").verdict == "broken"
    lost = {part.reading.measure.name for part in score.parts.suspects}
    assert lost == {"recall of class sign", "recall of boxes of size small"}


def test_labels_lead_and_may_be_padded(task_for):
    labels = torch.full((ROWS, 3, 5), -1.0)
    labels[:, :2] = torch.column_stack([BOXES[:2], torch.arange(2)])
    changed = outputs()
    changed["logits"][:, 1] = -8
    found = scored(task_for(labels=labels), changed, outputs(), labels, IMAGES).headline
    assert (found.measure.name, found.float_model, found.quantized) == ("box mAP", 100, 50)


def test_nothing_found_is_no_verdict_and_nan_finds_nothing(task_for):
    empty = outputs() | {"logits": torch.full((ROWS, SLOTS, 2), -8.0)}
    task = task_for(given=empty)
    assert judge(scored(task, empty, empty, given=IMAGES), "unseen").verdict == "unmeasured"
    damaged = outputs() | {"boxes": torch.full((ROWS, SLOTS, 4), torch.nan)}
    assert judge(scored(task, damaged, outputs(), given=IMAGES), "unseen").verdict == "broken"


def test_the_fit_weighs_what_is_found_and_near_misses_and_a_small_box_most(task_for):
    torch.manual_seed(0)
    leaves = {name: x.requires_grad_() for name, x in outputs().items()}
    task_noise(task_for(), leaves, FeedBatch({"input": IMAGES}, None)).backward()
    logits, boxes = (x.grad.square().mean((0, 2)) for x in leaves.values())
    assert logits[2] > logits[0] > 4 * logits[3:].mean()
    assert boxes[0] > 10 * boxes[1] and boxes[2] > 10 * boxes[3:].mean()


def test_the_distance_is_zero_for_equals_and_leads_back_to_float(task_for):
    task, batch, changed = task_for(), FeedBatch({"input": IMAGES}, None), outputs()
    assert task.distillation_loss(outputs(), outputs(), batch) == 0
    changed["boxes"][:, 0] += 2
    changed["boxes"].requires_grad_()
    distance = task.distillation_loss(changed, outputs(), batch)
    assert distance > 10 * task.raw.distillation_loss(changed, outputs(), batch)
    distance.backward()
    assert (changed["boxes"].grad[:, 0] > 0).all() and not changed["boxes"].grad[:, 1:].any()


def test_a_decoder_in_numpy_scores_alike_and_leaves_the_fit_to_the_raw_outputs(task_for):
    def in_numpy(outputs, size):
        rows = ([each[key] for key in each] for each in decode(outputs, size))
        return [torch.column_stack(row).numpy() for row in rows]

    changed = outputs()
    changed["logits"][:10, 0] = -8
    task = task_for(in_numpy)
    score = scored(task, changed, outputs(), given=IMAGES)
    assert not task.read and score.distillation_loss > 0
    assert values_of(score)["share of boxes found again"] == 87.5


def test_outputs_that_the_decoder_does_not_read(task_for):
    original = outputs() | {"landmarks": torch.randn(ROWS, SLOTS, 10)}
    changed = original | {"landmarks": original["landmarks"].clone()}
    changed["landmarks"][:, :2] = 0
    score = scored(task_for(given=original), changed, original, given=IMAGES)
    assert (score.headline.output, judge(score, "unseen").verdict) == ("landmarks", "broken")
    score = scored(task_for(given=original, is_complete=True), changed, original, given=IMAGES)
    assert (score.distillation_loss, judge(score, "unseen").verdict) == (0, "close")


def test_the_report_draws_confident_boxes_on_the_picture(task_for):
    task, batch = task_for(), FeedBatch({"input": torch.zeros(1, 3, 160, 320)}, None)
    one = {name: x[:1] for name, x in outputs().items()}
    lost = one | {"logits": torch.full((1, SLOTS, 2), -1.0)}
    values, expected = task.values(lost, batch), task.values(one, batch)
    ours, original = task.shown(values, expected, batch, str)
    assert original.shape[2] == 2 * original.shape[1] and not ours.any()
    scale = original.shape[2] / 320
    assert original[:, -3, int(100 * scale)].any() and not original[:, -3, int(200 * scale)].any()
    assert task.changes(values, expected, batch).tolist() == [2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda outputs, size: outputs["anchors"], r"mine failed \(.*anchors.*\(height, width\)"),
        (lambda outputs, size: decode(outputs, size)[0], "no list of 40 image"),
        (lambda outputs, size: [{"boxes": BOXES}] * ROWS, "lacks scores"),
        (lambda outputs, size: [{"boxes": BOXES, "scores": [1]}] * ROWS, r"shapes \[3, 4\], \[1\]"),
        (lambda outputs, size: [{"boxes": BOXES, "scores": [3] * 3}] * ROWS, "the score 3"),
    ],
)
def test_a_faulty_decoder_is_named(task_for, function, message):
    with pytest.raises(InputError, match=message):
        task_for(function)


def test_detection_without_a_decoder_asks_for_one(task_for):
    with pytest.raises(InputError, match=r"decode='FILE\.py:NAME'"):
        task_for(None, chosen="detection")


def test_labels_that_are_no_boxes(task_for):
    with pytest.raises(InputError, match="a row for each box"):
        task_for().targets(torch.zeros(ROWS))
    with pytest.raises(InputError, match=r"Row 7 .* must lie beyond"):
        task_for().targets(torch.tensor([[[30.0, 30, 10, 10, 0]]]), [7])
    assert not task_for(labels=torch.zeros(ROWS), has_own_labels=True).reads_labels
