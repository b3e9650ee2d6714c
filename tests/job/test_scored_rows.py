from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from quantize_tool.graph.plan import make_plan
from quantize_tool.inputs import LoadedModel, Split
from quantize_tool.job.choices import Choices
from quantize_tool.job.fitting import fit
from quantize_tool.job.opening import open_job
from quantize_tool.job.request import Request
from quantize_tool.job.sources import Sources
from quantize_tool.run.run import Run
from quantize_tool.schemes.recipe import Recipe
from quantize_tool.support.listener import Listener
from quantize_tool.training.settings import Settings
from tests.inputs.conftest import tokenizer  # noqa: F401
from tests.job.test_pixel_check import opened


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(8, 8), nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask):
        return self.head((self.words(input_ids) * attention_mask[..., None]).sum(1))


def test_held_out_texts_are_scored_whole_and_in_small_batches(tokenizer):  # noqa: F811
    texts = ["good film " * (100 + n) for n in range(120)]
    loaded = LoadedModel(Bag().eval(), tokenizer=tokenizer)
    job = open_job(Sources("model", data={Split.TRAINING: texts}, batch_size=8), loaded, Listener())
    assert job.feeder(job.rows(Split.TRAINING)).first.feed["input_ids"].shape == (8, 128)
    request = Request(job.sources, Choices(), Settings(epochs=1), torch.device("cpu"))
    fitted = fit(job, make_plan(job.captured, recipe := Recipe("int8")), recipe, request, Run())
    masks = [batch.feed["attention_mask"] for batch in job.feeder(fitted.rows.data)]
    assert fitted.rows.name == "held-out training rows" and sum(map(len, masks)) == 10
    assert all(mask.sum(1).min() >= 200 and mask.numel() <= 8 * 128 for mask in masks)


@pytest.mark.parametrize(("pool", "lengths"), [(True, [40, 90]), (False, [40])])
def test_longer_clips_are_scored_whole_if_the_model_takes_them(pool, lengths):
    soundfile = pytest.importorskip("soundfile")
    for folder, clips in (("fit", (40, 30)), ("test", (20, 90, 40))):
        Path(folder).mkdir()
        for samples in clips:
            soundfile.write(f"{folder}/{samples}.wav", np.sin(np.arange(samples)) / 2, 8000)
    middle = nn.AdaptiveAvgPool1d(1) if pool else nn.Identity()
    model = nn.Sequential(
        nn.Conv1d(1, 4, 1), middle, nn.Flatten(), nn.Linear(4 if pool else 160, 3)
    )
    job, _ = opened(model.eval(), {Split.TRAINING: "fit", Split.EVALUATION: "test"})
    assert [b.feed["input"].shape[2] for b in job.feeder(job.rows(Split.EVALUATION))] == lengths


@pytest.mark.parametrize(("stretch", "rows"), [(1, 6), (4, 2)])
def test_rows_that_grow_large_in_the_model_are_scored_a_few_at_a_time(stretch, rows, monkeypatch):
    monkeypatch.setattr("quantize_tool.graph.architecture._MOST_INPUT_VALUES", 128)
    model = nn.Sequential(
        nn.Upsample(scale_factor=stretch), nn.Conv1d(1, 2, 1, stretch), nn.Flatten()
    )
    data = {Split.EVALUATION: torch.randn(6, 1, 16)}
    job = open_job(Sources("model", data=data), LoadedModel(model.eval()), Listener())
    assert len(job.feeder(job.rows(Split.EVALUATION)).first) == rows
