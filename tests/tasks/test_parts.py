"""For each task, the loss that its users fear most, which the average over all rows hides."""

import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage, stats

from quantize_tool.report.verdict import judge, sentence
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.classes import Classes
from quantize_tool.tasks.language_model import LanguageModel
from quantize_tool.tasks.objects import object_numbers
from quantize_tool.tasks.parts import chance_of_excess, chance_of_share
from quantize_tool.tasks.row_groups import row_sizes
from tests.task_samples import scored, task_for

with_and_without_labels = pytest.mark.parametrize("has_labels", [True, False])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noisy(x, spread=0.03):
    return x + spread * torch.randn_like(x)


def logits_of(labels, classes):
    return noisy(6.0 * F.one_hot(labels, classes) - 3, 1)


def verdict(task, student, teacher, labels=None, **feed):
    task = replace(task, scores_parts=True)
    score = scored(task, student, teacher, labels, batch_size=96, **feed)
    return sentence(judge(score, "unseen", task.chance()), score, "rows", "")


def check(task, broken, teacher, labels, named, **feed):
    """A slightly rounded model is close, and so is the broken one on average, but not in part."""
    assert verdict(task, noisy(teacher), teacher, labels, **feed).startswith("Verdict: close.")
    average = scored(task, broken, teacher, labels, batch_size=96, **feed)
    assert judge(average, "unseen").verdict == "close"
    text = verdict(task, broken, teacher, labels, **feed)
    assert text.startswith(("Verdict: broken.", "Verdict: degraded.")) and named in text


@with_and_without_labels
def test_a_lost_class_is_named(has_labels):
    labels = torch.arange(600) % 60
    teacher, given = logits_of(labels, 60), labels if has_labels else None
    task = replace(task_for(teacher, given), class_names=[f"bird{n}" for n in range(60)])
    check(task, teacher.index_fill(1, torch.tensor(7), -20), teacher, given, "class bird7 is 0.00%")


def test_a_class_that_only_the_file_gives():
    teacher = logits_of(torch.arange(600) % 2, 3) - torch.tensor([0, 0, 9])
    broken = teacher.clone()
    broken[:15, 2] = 20
    check(task_for(teacher, chosen="classes"), broken, teacher, None, "class 2")


@with_and_without_labels
def test_a_lost_tag(has_labels):
    mask = (torch.arange(30) < torch.randint(10, 31, (200, 1))).long()
    labels = torch.multinomial(torch.tensor([85, 7, 7, 0.3]), 6000, True).view(200, 30)
    teacher = logits_of(labels, 4)
    task = Classes(output="output", classes=4, has_positions=True, follows_tokens=True, untagged=0)
    broken, labels = teacher - torch.tensor([0, 0, 0, 20]), labels if has_labels else None
    text = verdict(task, broken, teacher, labels, attention_mask=mask)
    assert text.startswith("Verdict: broken.")
    assert ("Balanced accuracy" if has_labels else "class 3") in text
    good = noisy(teacher).where(mask[..., None] > 0, 0)
    assert verdict(task, good, teacher, labels, attention_mask=mask).startswith("Verdict: close.")


@pytest.mark.parametrize("known", ["labels", "task", "nothing"])
def test_a_lost_label(known):
    labels = (torch.rand(900, 12) < torch.tensor([0.15] * 11 + [0.02])).float()
    teacher = noisy(8 * labels - 4, 0.5)
    teacher[:, -1] -= 2  # It is seldom the largest, and its ranking survives a shift.
    labels, chosen = labels if known == "labels" else None, "multilabel" * (known == "task")
    task = task_for(teacher, labels, chosen=chosen or None)
    broken = teacher - 4 * F.one_hot(torch.tensor(11))
    check(task, broken, teacher, labels, "column 11" if known == "nothing" else "label 11")


def test_a_single_logit_that_is_taken_for_a_regression():
    teacher = 8 * torch.randn(2000, 1) - 17
    check(task_for(teacher), teacher.clamp(max=-0.1), teacher, None, "positive values")


@with_and_without_labels
@pytest.mark.parametrize("channels", [1, 2])
def test_lost_small_objects(has_labels, channels):
    images, large = torch.rand(24, 3, 48, 48), torch.zeros(24, 48, 48, dtype=torch.int64)
    large[:, :20] = 1
    masks = large.clone()
    masks[:, 30:33, 9:12] = 1
    teacher, broken = (logits_of(x, 2).movedim(3, 1)[:, -channels:] for x in (masks, large))
    teacher, broken = (x + 2 * x.sign() for x in (teacher, broken))
    labels = masks if has_labels else None
    task = task_for(teacher, labels, images, chosen="segmentation")
    check(task, broken, teacher, labels, "objects of up to 16 pixels", given=images)


def test_a_lost_class_of_pixels():
    images, masks = torch.rand(20, 3, 32, 32), (torch.arange(32) // 2).expand(20, 32, 32)
    teacher = 12.0 * F.one_hot(masks).movedim(3, 1)
    broken = teacher.clone()
    broken[:, 5, :14] = -1
    check(task_for(teacher, given=images), broken, teacher, None, "class 5", given=images)


def test_a_class_that_a_detector_no_longer_marks():
    marks = torch.multinomial(torch.tensor([96, 2, 2, 0.2]), 12000, True).view(60, 200)
    scores, images = (12.0 * F.one_hot(marks)[..., 1:] - 6).sigmoid(), torch.rand(60, 3, 8, 8)
    teacher = torch.cat([50 * torch.rand(60, 200, 4), scores], 2).mT
    task, broken = task_for(teacher, given=images), teacher.clone()
    broken[:, -1] *= 0.45
    assert verdict(task, teacher * 1.001, teacher).startswith("Verdict: close.")
    assert "marked class 2" in verdict(task, broken, teacher)


def mask_with_few_long_rows(rows=600, long=8):
    lengths = torch.cat([torch.randint(4, 12, (rows - long,)), torch.full((long,), 24)])
    return (torch.arange(24) < lengths[torch.randperm(rows), None]).long()


@with_and_without_labels
def test_a_classifier_that_fails_on_long_rows(has_labels):
    mask, labels = mask_with_few_long_rows(), torch.randint(4, (600,))
    teacher, labels = logits_of(labels, 4), labels if has_labels else None
    broken = teacher.where(mask[:, -1:] == 0, -teacher)
    check(task_for(teacher, labels), broken, teacher, labels, "longest rows", attention_mask=mask)


def test_a_language_model_that_fails_late_in_long_rows():
    mask, tokens = mask_with_few_long_rows(), torch.randint(20, (600, 24))
    teacher = 0.6 * logits_of(tokens.roll(-1, 1), 20)
    task = LanguageModel(
        output="output", classes=20, has_positions=True, follows_tokens=True, tokens="input"
    )
    broken = teacher * (torch.arange(24) < 16)[:, None]
    check(task, broken, teacher, None, "Perplexity on the", given=tokens, attention_mask=mask)


def test_an_embedding_that_fails_on_long_rows_or_on_a_rare_kind():
    mask, teacher = mask_with_few_long_rows(), torch.randn(600, 16)
    task = task_for(teacher, chosen="embedding")
    broken = teacher.where(mask[:, -1:] == 0, noisy(teacher, 0.8))
    check(task, broken, teacher, None, "longest rows", attention_mask=mask)
    check(task, torch.cat([teacher[:-12], torch.randn(12, 16)]), teacher, None, "gross error")


@with_and_without_labels
def test_a_regression_that_cuts_its_peaks(has_labels):
    teacher = torch.randn(3000, 1)
    labels = noisy(teacher, 0.1) if has_labels else None
    check(task_for(teacher, labels), teacher.clamp(-2.2, 2.2), teacher, labels, "gross error")


def test_long_rows_whose_values_hardly_vary_raise_no_alarm():
    mask = mask_with_few_long_rows()
    teacher = torch.randn(600, 1) * (1.001 - mask[:, -1:])
    text = verdict(task_for(teacher), noisy(teacher), teacher, attention_mask=mask)
    assert text.startswith("Verdict: close.")


@with_and_without_labels
def test_luck_among_a_thousand_classes_raises_no_alarm(has_labels):
    labels, mask = torch.arange(0, 1000, 2), mask_with_few_long_rows(500)
    for _ in range(5):
        teacher = noisy(4.0 * F.one_hot(labels, 1000), 1)
        student, given = noisy(teacher), labels if has_labels else None
        assert (student.argmax(1) != teacher.argmax(1)).any()
        text = verdict(task_for(teacher, given), student, teacher, given, attention_mask=mask)
        assert text.startswith("Verdict: close.") and "of the 1,000 classes" in text


@pytest.mark.parametrize(
    ("positives", "is_lost", "word", "said"),
    [
        (0, False, "unmeasured", "one class only"),
        (1, True, "unmeasured", "too few to tell"),
        (1, False, "close", "too few of class 1 to tell"),
        (4, True, "broken", "matches in 0 of 4 cases"),
    ],
)
def test_too_few_of_a_class_are_said_to_be_so(positives, is_lost, word, said):
    teacher = logits_of((torch.arange(400) < positives).long(), 2)
    text = verdict(task_for(teacher), teacher - torch.tensor([0, 20 * is_lost]), teacher)
    assert text.startswith(f"Verdict: {word}.") and said in text


def test_the_bounds_are_never_below_the_exact_chances():
    for count in (2, 3, 10, 32):
        for lost in range(1, count + 1):
            exact = stats.binom.sf(lost - 1, count, 0.2)
            assert exact <= chance_of_share(lost / count, 0.2, count) * (1 + 1e-6)
            assert stats.t.sf(lost, count - 1) <= chance_of_excess(lost, 1, count)
    assert chance_of_share(1, 0.2, 5) == pytest.approx(0.2**5)


@pytest.mark.parametrize("size", [(40,), (30, 40), (8, 9, 10)])
def test_objects_are_those_that_scipy_finds(size):
    masks = (torch.rand(3, *size) < 0.55).long()
    numbers = object_numbers(masks, len(size))
    expected = torch.cat([torch.from_numpy(ndimage.label(x)[0][x > 0]) for x in masks.numpy()])
    expected += 10_000 * torch.where(masks)[0]
    pairs = torch.stack([numbers[masks > 0], expected]).unique(dim=1)
    assert pairs.shape[1] == len(expected.unique()) == len(pairs[0].unique())


def test_a_row_is_as_long_as_what_precedes_its_padding():
    tokens, images = torch.tensor([[4, 0, 5, 0], [4, 0, 0, 0]]), torch.zeros(2, 3, 5, 5)
    feeds = {"x": tokens}, {"x": tokens[..., None] * torch.ones(2)}, {"x": images}
    sizes = [row_sizes(FeedBatch(feed, None)).tolist() for feed in feeds]
    assert sizes == [[3, 1], [6, 2], [75, 75]]


def test_a_score_can_be_sent_to_another_process():
    teacher = torch.randn(9, 4)
    score = scored(task_for(teacher), -teacher, teacher)
    assert pickle.loads(pickle.dumps(score)).drop == score.drop == 100
