import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn import metrics, neighbors

from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks import losses
from tests.task_samples import scored, task_for, values_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noisy(x, spread=1.0):
    return x + spread * torch.randn_like(x)


def test_skewed_classes_also_get_balanced_accuracy():
    labels = torch.tensor([0] * 150 + [1] * 30 + [2] * 20)
    teacher = noisy(3.0 * F.one_hot(labels))
    student, task = noisy(teacher), task_for(teacher, labels)
    found, guesses = values_of(scored(task, student, teacher, labels)), student.argmax(1)
    assert found == pytest.approx(
        {
            "accuracy": 100 * metrics.accuracy_score(labels, guesses),
            "balanced accuracy": 100 * metrics.balanced_accuracy_score(labels, guesses),
            "agreement": 100 * metrics.accuracy_score(teacher.argmax(1), guesses),
            "KL divergence": stats.entropy(teacher.softmax(1), student.softmax(1), axis=1).mean(),
        },
        abs=1e-4,
    )
    assert "balanced accuracy" not in values_of(
        scored(task, student, teacher, torch.arange(200) % 3)
    )


def test_the_standard_error_is_that_of_the_paired_difference():
    labels = torch.randint(4, (2000,))
    teacher = noisy(2.0 * F.one_hot(labels))
    student = noisy(teacher)
    found = scored(task_for(teacher, labels), student, teacher, labels, batch_size=500)
    differences = (teacher.argmax(1) == labels).float() - (student.argmax(1) == labels).float()
    assert found.drop == pytest.approx(100 * float(differences.mean()), abs=1e-4)
    assert found.standard_error == pytest.approx(100 * stats.sem(differences), rel=0.3)


def test_probabilities_are_not_taken_for_logits():
    logits, labels = torch.randn(9, 3), torch.randint(3, (9,))
    task, batch = task_for(logits.softmax(1), labels), FeedBatch({"input": logits}, labels)
    found = task.label_loss({"output": logits.softmax(1)}, batch)
    torch.testing.assert_close(found, F.cross_entropy(logits, labels))


def test_mean_average_precision_with_ties_and_a_label_that_never_occurs():
    labels = (torch.rand(90, 5) < torch.tensor([0.5, 0.2, 0.1, 0.3, 0])).float()
    teacher = noisy(4 * labels - 2)
    student = noisy(teacher).round()
    found = values_of(scored(task_for(teacher, labels), student, teacher, labels))
    assert found == pytest.approx(
        {
            "mean average precision": 100
            * metrics.average_precision_score(labels[:, :4], student[:, :4]),
            "agreement on the positives": 100
            * metrics.jaccard_score(teacher > 0, student > 0, average="micro"),
        }
    )


def test_mean_iou_ignores_255_and_scales_small_logits_up():
    images, teacher = torch.rand(20, 3, 16, 16), 4 * torch.randn(20, 5, 4, 4)
    student = noisy(teacher)
    masks, guesses = (F.interpolate(x, 16, mode="bilinear").argmax(1) for x in (teacher, student))
    masks[:, :3] = 255
    task = task_for(teacher, masks.byte(), images)
    found, known = scored(task, student, teacher, masks.byte(), images).headline, masks != 255
    expected = metrics.jaccard_score(masks[known], guesses[known], average="macro")
    assert (found.float_model, found.quantized) == pytest.approx((100, 100 * expected))


def test_a_single_mask_is_scored_on_its_object_alone():
    images, masks = torch.rand(20, 1, 16, 16), torch.rand(20, 16, 16) < 0.04
    teacher = (12.0 * masks - 6)[:, None]
    student = teacher.where(torch.rand_like(teacher) < 0.5, -6)
    expected = 100 * metrics.jaccard_score(masks.flatten(), student.flatten() > 0)
    for labels in (masks.float()[:, None], 255 * masks, None):
        found = scored(task_for(teacher, labels, images), student, teacher, labels, images)
        assert found.headline.quantized == pytest.approx(expected)


def test_r_squared_is_the_mean_over_the_columns():
    labels = torch.randn(50, 2) * torch.tensor([1, 9]) + torch.tensor([100, 0])
    student = noisy(labels)
    found = scored(task_for(labels, labels), student, labels, labels).headline
    assert found.quantized == pytest.approx(100 * metrics.r2_score(labels, student), abs=1e-4)


def test_images_and_waveforms_are_scored_in_decibels():
    images, waves = torch.rand(10, 3, 8, 8), torch.randn(10, 1, 500)
    student = noisy(images, 0.1)
    found = values_of(scored(task_for(images, images, images), student, images, images))
    expected = -10 * math.log10(metrics.mean_squared_error(images.flatten(), student.flatten()))
    assert [found["PSNR"], found["PSNR against float"]] == pytest.approx([expected] * 2)
    student = 3 * noisy(waves, 0.2)
    found = values_of(scored(task_for(waves, waves, waves), student, waves, waves))
    squares = F.cosine_similarity(student, waves, -1).double().square()
    expected = float(10 * (squares / (1 - squares)).log10().mean())
    assert [found["SI-SDR"], found["SI-SDR against float"]] == pytest.approx([expected] * 2, 1e-5)


def test_embeddings_are_scored_by_pairs_and_by_neighbours():
    teacher, scores = torch.randn(120, 16), torch.randint(6, (60,)).float()
    student, order = noisy(teacher, 0.4), torch.randperm(120)
    labels = torch.stack([torch.arange(60.0), scores], 1).repeat_interleave(2, 0)
    task = task_for(teacher, labels, chosen="embedding")
    found = values_of(scored(task, student[order], teacher[order], labels[order]))
    graphs = [neighbors.kneighbors_graph(x, 10, metric="cosine") for x in (student, teacher)]
    cosines = F.cosine_similarity(student[::2], student[1::2])
    assert found == pytest.approx(
        {
            "Spearman": 100 * stats.spearmanr(cosines, scores).statistic,
            "neighbours kept": 100 * graphs[0].multiply(graphs[1]).sum() / 1200,
            "cosine": 100 * float(F.cosine_similarity(student, teacher).mean()),
        }
    )


def test_the_worst_output_leads_where_there_are_no_labels():
    teacher = {"logits": 5 * torch.randn(40, 6), "depth": torch.randn(40, 1)}
    student = teacher | {"depth": noisy(teacher["depth"], 0.7)}
    found = scored(task_for(teacher), student, teacher).headline
    expected = 100 * metrics.r2_score(teacher["depth"], student["depth"])
    assert (found.output, found.quantized) == ("depth", pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize("form", ["softmax", "logits", "sigmoid", "joined"])
def test_a_detector_is_scored_on_what_either_model_marks(form):
    faces, boxes = torch.rand(30, 200) < 0.02, torch.randn(30, 200, 4)
    kept = faces & (torch.rand(30, 200) < 0.3)

    def outputs(marked, boxes):
        logit = (12.0 * marked - 6)[..., None]
        if form == "joined":
            return {"output": torch.cat([boxes, logit.sigmoid()], -1).transpose(1, 2)}
        pair = torch.cat([-logit, logit], -1)
        scores = {"softmax": pair.softmax(-1), "logits": pair, "sigmoid": logit.sigmoid()}[form]
        return {"output_0": boxes, "output_1": scores}

    teacher, images = outputs(faces, boxes), torch.rand(30, 3, 8, 8)
    task = task_for(teacher, given=images)
    found = scored(task, outputs(kept, boxes), teacher).headline
    assert found.quantized == pytest.approx(100 * float(kept.sum() / faces.sum()))
    moved = scored(task, outputs(faces, boxes + faces[..., None]), teacher)
    assert values_of(moved)["R² on the foreground"] < 20


def test_a_model_that_gives_nan_has_lost_everything():
    teacher = torch.randn(20, 1)
    assert scored(task_for(teacher), teacher * np.nan, teacher).drop == math.inf


def test_a_divergence_in_chunks_has_the_same_value_and_gradient(monkeypatch):
    logits, expected = torch.randn(3, 7, 11, requires_grad=True), torch.randn(3, 7, 11)
    monkeypatch.setattr(losses, "_CHUNK", 50)
    whole = F.kl_div(logits.log_softmax(-1), expected.softmax(-1), reduction="sum")
    chunked = losses.divergences(logits, expected).sum()
    torch.testing.assert_close(chunked, whole)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (chunked, whole)))
