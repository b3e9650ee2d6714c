"""At every size, a converted model and its file give the model's result or refuse."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from tests.conversion_checks import Net, float_outputs, notes


def windowed(threshold, window):
    def forward(m, x):
        hidden = m.a(x)
        scores = hidden @ hidden.mT
        if x.shape[1] > threshold:
            steps = torch.arange(x.shape[1])
            scores = scores.masked_fill((steps[:, None] - steps).abs() > window, -1e9)
        return scores.softmax(-1) @ hidden

    return forward


def doubled_if(condition):
    return lambda m, x: m.a(x) * (2 if condition(*x.shape[:-1]) else 1)


def in_chunks(length):
    return lambda m, x: torch.cat([m.a(part).cumsum(1) for part in x.split(length, 1)], 1)


def padded(m, x):
    return m.a(F.pad(x, (0, 0, 0, -x.shape[1] % 8)) if x.shape[1] % 8 else x)


def pair(forward, *sizes):
    model = Net(forward, a=nn.Linear(4, 4)).eval()
    return model, qt.convert(model, (torch.randn(2, *sizes, 4),), "int8")


@pytest.mark.parametrize(
    ("forward", "example", "taken", "refused"),
    [
        (windowed(20, 20), [9], [[1], [20], [21], [300]], []),
        (windowed(20, 20), [40], [[1], [20], [300]], []),
        (windowed(16, 100), [9], [[17], [300]], []),
        (windowed(9000, 9000), [9], [[300]], [[9001]]),
        (lambda m, x: m.a(x[:, -30:] if x.shape[1] > 30 else x), [9], [[30], [31], [99]], []),
        (padded, [9], [[8], [15], [64]], []),
        (doubled_if(lambda _, n: n > 20), [9], [[1], [20]], [[21]]),
        (doubled_if(lambda _, n: n > 5), [9], [[6], [99]], [[5]]),
        (doubled_if(lambda _, n: n == 77), [9], [[76]], [[77]]),
        (doubled_if(lambda _, n: n % 8), [12], [[9], [15]], [[8], [16]]),
        (doubled_if(lambda _, n: n % 8), [16], [[16]], [[15], [17]]),
        (doubled_if(lambda _, h, w: h > w), [6, 6], [[9, 9]], [[9, 8]]),
        (doubled_if(lambda _, h, w: h * w > 400), [6, 6], [[20, 20]], [[21, 20]]),
        (doubled_if(lambda _, h, w: h * w > 400), [6, 8], [[6, 8]], [[30, 30]]),
        (in_chunks(32), [9], [[32]], [[33]]),
        (in_chunks(9000), [9], [[9000]], [[9001]]),
    ],
)
def test_other_sizes_are_right_or_refused(forward, example, taken, refused):
    model, converted = pair(forward, *example)
    for sizes in taken:
        x = torch.randn(3, *sizes, 4)
        torch.testing.assert_close(float_outputs(converted, (x,))[0], model(x))
    for sizes in refused:
        with pytest.raises(qt.InputError, match="converted"):
            converted(torch.randn(1, *sizes, 4))
    assert ("axis 1 of args_0" in notes(converted)) == bool(refused)


def test_a_batch_too_large_to_try_is_bounded():
    _, converted = pair(doubled_if(lambda rows, _: rows > 5000), 3)
    assert len(converted(torch.randn(5000, 3, 4))) == 5000
    with pytest.raises(qt.InputError, match="axis 0 of args_0 must be at most 5000"):
        converted(torch.randn(5001, 3, 4))


@pytest.mark.parametrize("length", [None, torch.export.Dim.AUTO])
def test_a_program_keeps_the_lengths_that_it_was_saved_for(length, tmp_path):
    model, x = Net(windowed(20, 20), a=nn.Linear(4, 4)).eval(), torch.randn(2, 9, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=(({1: length},),))
    torch.export.save(program, tmp_path / "model.pt2")
    converted = qt.convert(torch.export.load(tmp_path / "model.pt2").module(), (x,))
    assert len(converted(torch.randn(5, 20 if length else 9, 4))) == 5
    with pytest.raises(qt.InputError, match="converted"):
        converted(torch.randn(2, 21, 4))
