import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from quantize_tool.graph.feeding import Feeder, hold_out
from quantize_tool.support.batches import Batch, FeedBatch, TensorRows
from quantize_tool.training.teacher import Teacher
from tests.conversion_checks import Net
from tests.trained_models import split, trained


def test_remembered_outputs_belong_to_their_rows_and_need_no_input():
    model, x = trained(), split("train")[0][:200]
    student = qt.convert(model, (x,))
    training, held_out = hold_out(TensorRows(Batch((x,), {}, torch.arange(200))), seed=0)
    feeder = Feeder(student, training, 16)
    teacher = Teacher.of(student, model, feeder.first)
    teacher.remember(feeder)
    sample = next(feeder.shuffled(seed=3))
    remembered = teacher(FeedBatch({}, None, sample.rows)).outputs["output"]
    torch.testing.assert_close(remembered, model(sample.feed["input"]), rtol=1e-4, atol=1e-4)
    numbers = [part.take(range(len(part))).labels.tolist() for part in (training, held_out)]
    assert sorted(numbers[0] + numbers[1]) == list(range(200))


def _always_dropping(layers, x):
    return Net(lambda m, x: m.layers(F.dropout(x)), layers=layers)


def _program_in_train_mode(layers, x):
    free = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(layers.train(), (x,), dynamic_shapes=free).module()


def _wrapped_twice(layers, x):
    return nn.DataParallel(torch.compile(layers))


@pytest.mark.parametrize("make", [_always_dropping, _program_in_train_mode, _wrapped_twice])
def test_the_targets_are_the_float_models_in_eval_mode(make):
    layers, x = trained(), split("train")[0][:8]
    expected = layers.eval()(x)
    model = make(layers, x)
    student = qt.convert(model, (x,))
    sample = Feeder(student, [x], 8).first
    teacher = Teacher.of(student, model, sample)
    assert teacher.has_features
    torch.testing.assert_close(teacher(sample).outputs["output"], expected, rtol=1e-4, atol=1e-4)


def _counting(m, x):
    m.calls += 1
    m.seen.append(x)
    m.layer.weight.data.clamp_(-0.1, 0.1)
    return m.layer(x)


@pytest.mark.parametrize("is_another_network", [False, True])
def test_the_teacher_is_left_as_it_is(is_another_network):
    teacher, x = Net(_counting, layer=nn.Linear(4, 2), seen=[]), torch.randn(8, 4)
    teacher.register_buffer("calls", torch.zeros(()))
    before = {name: tensor.clone() for name, tensor in teacher.state_dict().items()}
    model = Net(lambda m, x: m.other(x), other=nn.Linear(4, 2)) if is_another_network else teacher
    qt.finetune(qt.convert(model, (x,)), [x], teacher=teacher, epochs=1)
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert teacher.training and not teacher.seen


def test_a_converted_model_can_be_the_teacher():
    model, x = nn.Linear(4, 2), torch.randn(8, 4)
    student, wider = qt.convert(model, (x,), quantize_all=True), qt.convert(model, (x,), "int8")
    sample = Feeder(student, [x], 8).first
    torch.testing.assert_close(
        Teacher.of(student, wider, sample)(sample).outputs["output"], wider(x)
    )
