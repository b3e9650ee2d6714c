"""For each task a small model, trained on real data, quantized, and scored again from its file."""

import math
import pydoc_data.topics
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn import metrics
from torch import nn
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

import quantize_tool as qt
from quantize_tool import tasks
from quantize_tool.graph import conversion
from tests.trained_models import split, trained

pytestmark = pytest.mark.slow

TRAIN, FIT, TEST = slice(2000), slice(128), slice(2000, 2200)
IMAGES, CLASSES = split("train")
PIXELS = F.avg_pool2d((IMAGES - IMAGES.min()) / (IMAGES.max() - IMAGES.min()), 2)
NOISY = PIXELS + 0.1 * torch.randn(PIXELS.shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def train(model, x, y, loss, steps=120):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(TRAIN.stop, (steps, 32)):
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


def convolutions(outputs):
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(8, outputs, 1))


def dense(outputs):
    layers = nn.Flatten(), nn.Linear(196, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(32, outputs))


def run_file(result, *inputs):
    session = qt.open_session(result.files["onnx"])
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def check(model, x, y, name, measure, independent, **keywords):
    """Both of the reported figures are what `independent` makes of the two models' outputs."""
    result = qt.quantize(
        model, (x[FIT], y[FIT]), eval_data=(x[TEST], y[TEST]), epochs=1, **keywords
    )
    with torch.no_grad():
        outputs = model(x[TEST]), run_file(result, x[TEST])[0]
    expected = [independent(y[TEST], getattr(output, "logits", output)) for output in outputs]
    quality = result.quality
    assert (quality.task, quality.measure) == (name, measure)
    assert [quality.float_model, quality.quantized] == pytest.approx(expected, abs=1e-4, rel=1e-6)
    return result


def test_classes():
    def accuracy(labels, logits):
        return 100 * metrics.accuracy_score(labels, logits.argmax(1))

    check(trained().eval(), IMAGES, CLASSES, "classes", "accuracy", accuracy)


def test_multilabel():
    kinds = [(0, 2, 4, 6), (5, 7, 9), (2, 4, 9)]
    labels = torch.stack([torch.isin(CLASSES, torch.tensor(kind)) for kind in kinds], 1).float()
    model = train(dense(3), PIXELS, labels, F.binary_cross_entropy_with_logits)

    def precision(labels, logits):
        return 100 * metrics.average_precision_score(labels, logits)

    check(model, PIXELS, labels, "multilabel", "mean average precision", precision)


def test_segmentation():
    masks = torch.bucketize(PIXELS[:, 0], torch.tensor([0.1, 0.6]))
    masks[:, 0] = 255
    model = train(convolutions(3), NOISY, masks, nn.CrossEntropyLoss(ignore_index=255))

    def iou(masks, logits):
        known = masks != 255
        return 100 * metrics.jaccard_score(masks[known], logits.argmax(1)[known], average="macro")

    result = check(model, NOISY, masks, "segmentation", "mean IoU", iou)
    assert Path(result.files["rows"]).read_text("utf-8").count("data:image/png") == 18


def test_regression_of_images():
    def psnr(clean, found):
        return -10 * math.log10(metrics.mean_squared_error(clean.flatten(), found.flatten()))

    model = train(convolutions(1), NOISY, PIXELS, F.mse_loss)
    check(model, NOISY, PIXELS, "regression", "PSNR", psnr)


def test_embedding():
    model = train(dense(10), PIXELS, CLASSES, F.cross_entropy)
    same = (CLASSES[::2] == CLASSES[1::2]).float()
    pairs = torch.stack([torch.arange(len(same)), same], 1).repeat_interleave(2, 0)

    def spearman(pairs, vectors):
        cosines = F.cosine_similarity(vectors[::2], vectors[1::2])
        return 100 * stats.spearmanr(cosines, pairs[::2, 1]).statistic

    check(model, PIXELS, pairs, "embedding", "Spearman", spearman, task="embedding")


def test_language_model():
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore")
    tokens = torch.tensor(list(text[: 16 * TEST.stop])).reshape(-1, 16)

    def entropy(tokens, logits):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])

    def perplexity(tokens, logits):
        chances = logits[:, :-1].flatten(0, 1).double().softmax(1)
        return math.exp(metrics.log_loss(tokens[:, 1:].flatten(), chances, labels=range(128)))

    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=128, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    )
    train(model, tokens, tokens, lambda outputs, labels: entropy(labels, outputs.logits), 60)
    check(model, tokens, tokens, "language-model", "perplexity", perplexity)


def test_an_encoder_gains_its_sentence_embedding_and_keeps_it_in_the_checkpoint():
    config = BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    model, mask = BertModel(config).eval(), (torch.arange(9) < torch.randint(2, 10, (40, 1))).long()
    texts = {"input_ids": torch.randint(1, 50, (40, 9)) * mask, "attention_mask": mask}
    result = qt.quantize(model, texts, "int8", task="embedding", plain_rounding=True)
    names = [output.name for output in qt.open_session(result.files["onnx"]).get_outputs()]
    assert names == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    states, _, vectors = run_file(result, *texts.values())
    torch.testing.assert_close(vectors, (states * mask[..., None]).sum(1) / mask.sum(1)[:, None])
    assert result.quality.measure == "neighbours kept" and "sentence_embedding" not in model(
        **texts
    )
    restored = qt.load(result.files["checkpoint"], model)
    torch.testing.assert_close(restored(**texts)["sentence_embedding"], vectors, atol=1e-4, rtol=0)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 2, 2)
        self.up, self.head = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x):
        x = self.first(x).relu()
        return self.head(torch.cat([x, self.up(self.down(x).relu()).relu()], 1))


class Detector(nn.Module):
    """A box, and the chances of background and of an object, for each pixel as an anchor."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.boxes = convolutions(8), nn.Conv2d(8, 2, 1), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        boxes, scores = (head(self.body(x)).flatten(2).mT for head in (self.boxes, self.head))
        return boxes, scores.softmax(-1)


@pytest.mark.parametrize("network", [UNet, Detector])
def test_a_model_that_loses_its_few_objects_is_broken(network, monkeypatch):
    bright, contrasted = (PIXELS > 0.85).float(), 8 * (PIXELS - 0.5)

    def marks(outputs):
        return (outputs[1][..., 1] > 0.5 if network is Detector else outputs[0] > 0).flatten()

    def loss(outputs, wanted):
        if network is UNet:
            return F.binary_cross_entropy_with_logits(outputs, wanted)
        return F.nll_loss(outputs[1].flatten(0, 1).clamp(min=1e-9).log(), wanted.flatten().long())

    def damaged(*args):
        quantized = build(*args)
        quantized.head.bias.data[-1] -= 3
        return quantized

    model, build = train(network(), contrasted, bright, loss, 150), conversion.build
    monkeypatch.setattr("quantize_tool.job.job.build", damaged)
    result = qt.quantize(model, scheme="int8", plain_rounding=True, eval_data=contrasted[TEST])
    outputs = model(contrasted[TEST])
    before = marks(outputs if network is Detector else [outputs])
    after = marks(run_file(result, contrasted[TEST]))
    assert (before == after).float().mean() > 0.9 and result.verdict == "broken"
    assert result.quality.quantized == pytest.approx(100 * metrics.jaccard_score(before, after))


class Tagger(nn.Module):
    """Marks four words, and reads where a token stands."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(200, 8), nn.Embedding(24, 8)
        self.head = nn.Linear(8, 3)
        with torch.no_grad():
            self.words.weight[:, :3] = 4 * torch.eye(3)[[0] * 170 + [1] * 29 + [2]]
            self.places.weight.mul_(0.1)
            self.head.weight.copy_(torch.eye(3, 8))

    def forward(self, input_ids, attention_mask):
        places = self.places(torch.arange(input_ids.shape[1]))
        return {"logits": self.head(self.words(input_ids) + places) * attention_mask[..., None]}


@pytest.mark.parametrize(
    ("damage", "verdict", "named"),
    [
        (lambda model: None, "close", "Agreement is"),
        (lambda model: model.head.bias.data[2:].sub_(9), "broken", "class 2 is 0.00%"),
        (lambda model: model.places.weight.data[12:, 1].add_(9), "broken", "longest rows"),
    ],
)
def test_a_tagger_must_keep_its_rare_tag_and_its_long_rows(damage, verdict, named, monkeypatch):
    def damaged(*args):
        damage(quantized := build(*args))
        return quantized

    mask = (torch.arange(24) < torch.tensor([24] * 8 + [12] * 1992)[:, None]).long()
    texts = {"input_ids": torch.randint(200, mask.shape) * mask, "attention_mask": mask}
    build = conversion.build
    monkeypatch.setattr("quantize_tool.job.job.build", damaged)
    result = qt.quantize(
        Tagger().eval(), scheme="int8", keep=["places=float"], plain_rounding=True, eval_data=texts
    )
    assert result.quality.quantized > 99
    assert result.verdict == verdict and named in result.verdict_text


ANGLES = """
from dataclasses import dataclass

from quantize_tool.tasks.measures import Measure, mean_of, points, row_sums
from quantize_tool.tasks.task import Task

DEGREES = Measure("angle error", mean_of, points(1, 10), " deg", lower_is_better=True, perfect=0)


@dataclass(frozen=True, kw_only=True)
class Angles(Task):
    name = "angles"

    @classmethod
    def likelihood(cls, clues):
        return 0

    def loss(self, values, targets, batch):
        return 1 - (values - targets).cos().mean()

    def against_labels(self, values, targets, batch):
        return {DEGREES: row_sums((values - targets).cos().acos().rad2deg())}

    against_float = against_labels
"""


def test_a_new_task_is_one_file(tmp_path, monkeypatch):
    Path("angles.py").write_text(ANGLES)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    angles = 3 * PIXELS.mean((2, 3))

    def degrees(angles, found):
        return float((found - angles).cos().acos().rad2deg().double().mean())

    try:
        model = train(dense(1), PIXELS, angles, F.mse_loss, 30)
        check(model, PIXELS, angles, "angles", "angle error", degrees, task="angles")
    finally:
        sys.modules.pop("quantize_tool.tasks.angles", None)
