import torch

import quantize_tool as qt
from quantize_tool.batches import Batch, TensorRows
from quantize_tool.training.feeding import Feeder, Sample, hold_out
from quantize_tool.training.teacher import Teacher
from tests.trained_models import split, trained


def test_remembered_outputs_belong_to_their_rows_and_need_no_input():
    model, x = trained(), split("train")[0][:200]
    student = qt.convert(model, (x,))
    training, held_out = hold_out(TensorRows(Batch((x,), {}, torch.arange(200))), seed=0)
    feeder = Feeder(student, training, 16)
    teacher = Teacher.of(student, model, feeder.first)
    teacher.remember(feeder)
    sample = next(feeder.shuffled(seed=3))
    remembered = teacher(Sample({}, None, sample.rows)).outputs["output"]
    torch.testing.assert_close(remembered, model(sample.feed["input"]), rtol=1e-4, atol=1e-4)
    numbers = [part.take(range(len(part))).labels.tolist() for part in (training, held_out)]
    assert sorted(numbers[0] + numbers[1]) == list(range(200))
