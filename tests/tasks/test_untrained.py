import pytest
import torch
from torch import nn
from transformers import BertConfig, BertModel

import quantize_tool as qt
from quantize_tool.graph.running import Runner
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.guessing import choose_task
from quantize_tool.tasks.scoring import score


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.spare, self.head = nn.Linear(6, 32), nn.Linear(32, 8), nn.Linear(32, 1)

    def forward(self, x):
        hidden = self.body(x).relu()
        return {"spare": self.spare(hidden), "price": self.head(hidden)}


def task_of(model, feed):
    converted, batch = qt.convert(model.eval(), feed).eval(), FeedBatch(feed, None)
    return choose_task(converted, batch), Runner(converted)(feed).outputs, batch


@pytest.mark.parametrize(
    ("change", "is_idle"),
    [
        (lambda model: None, True),
        (lambda model: (model.spare.weight.normal_(0, 0.02), model.spare.bias.zero_()), True),
        (lambda model: model.spare.weight.mul_(1 - 1e-4), False),
        (lambda model: model.spare.half().float(), False),
        (lambda model: model.head.reset_parameters(), False),
    ],
)
def test_only_a_head_that_no_step_has_touched_is_left_aside(change, is_idle):
    torch.manual_seed(0)
    model = TwoHeads()
    with torch.no_grad():
        model.head.weight.normal_()
        change(model)
    task, outputs, batch = task_of(model, {"x": torch.randn(40, 6)})
    damaged = outputs | {"spare": -outputs["spare"]}
    found = score(task, [batch], lambda _: damaged, lambda _: outputs)
    assert (found.drop == 0, found.distillation_loss == 0) == (is_idle, is_idle)


def test_berts_pooler_has_no_say_in_an_embedding():
    config = BertConfig(vocab_size=20, hidden_size=12, num_hidden_layers=1, intermediate_size=16)
    task, outputs, batch = task_of(BertModel(config), {"input_ids": torch.randint(20, (40, 5))})
    damaged = outputs | {"pooler_output": -outputs["pooler_output"]}
    found = score(task, [batch], lambda _: damaged, lambda _: outputs)
    assert (found.drop, found.distillation_loss) == pytest.approx((0, 0), abs=1e-4)
    assert {reading.output for reading in found.readings} == {"last_hidden_state"}
