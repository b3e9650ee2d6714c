import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.fitting.weighing import Weighing
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import float_view, state_of
from quantize_tool.run.run import Run
from quantize_tool.support.batches import Batch
from quantize_tool.tasks.guessing import choose_task


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(500, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return self.head((self.table(input_ids) * attention_mask[..., None]).mean(1))


@pytest.mark.parametrize(("scheme", "rows"), [("coded:1e-6", 120), ("twn", 40)])
def test_a_fit_for_bits_weighs_few_texts_twice_more_with_swapped_tokens(scheme, rows):
    tokens = torch.randint(500, (40, 6))
    feed = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    model = qt.convert(Reader().eval(), feed, scheme, quantize_all=True)
    reference = float_view(model.quantization.capture, state_of(model))
    feeder = Feeder(reference, [Batch((), feed)], 40)
    weighing = Weighing(feeder, choose_task(reference, feeder.first), 0, False)
    assert weighing.curvature(model.quantization.plan, Run()).rows == rows
