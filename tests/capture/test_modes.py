"""Forward methods as people write them."""

import dataclasses
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from tests.conversion_checks import Net, check_conversion, flat, free_axes, notes


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extra: dict
    missing: None = None


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(20, 8), nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, ids, features, mask=None, *, scale=1.0, unused=None):
        if features.dim() == 2 and features.shape[-1] == 6:
            features = features[:, None]
        hidden = self.table(ids) + self.mix(features)
        if mask is not None:
            hidden = hidden * mask[..., None]
        hidden = F.dropout(hidden, 0.5, self.training)
        logits = self.head(hidden.mean(1)) * scale
        return Result(logits, {"pair": (hidden, logits.argmax(1))})


def test_keywords_several_inputs_and_structured_outputs(path):
    ids, features, mask = torch.randint(20, (1, 5)), torch.randn(1, 6), torch.ones(1, 5)
    example = {"ids": ids, "features": features, "mask": mask, "scale": 2.0}
    converted = check_conversion(Busy(), example, path, modes_agree=False)
    assert free_axes(path) == [[0, 1], [0], [0, 1]]
    session = qt.open_session(path)
    assert [value.shape[0] for value in session.get_inputs()] == ["batch"] * 3
    assert [v.name for v in session.get_outputs()] == ["logits", "extra_pair_0", "extra_pair_1"]

    result = converted(ids, features, mask, scale=2.0)
    assert isinstance(result, Result) and result.missing is None
    assert (result.extra["pair"][0] != 0).all()
    assert (converted.train()(**example).extra["pair"][0] == 0).any()
    with pytest.raises(qt.InputError, match=r"scale=2\.0, which cannot change"):
        converted(ids, features, mask, scale=3.0)
    with pytest.raises(qt.InputError, match=r"converted for the inputs \(ids, features, mask\)"):
        converted(ids, features, scale=2.0)


def test_len_keeps_the_batch_free(path):
    model = Net(
        lambda m, x: m.head(F.dropout(m.norm(m.conv(x)), 0.1, m.training).view(len(x), -1)),
        conv=nn.Conv2d(1, 4, 3),
        norm=nn.BatchNorm2d(4),
        head=nn.Linear(64, 3),
    )
    converted = check_conversion(model, (torch.randn(1, 1, 6, 6),), path, modes_agree=False)
    assert free_axes(path) == [[0]]
    assert converted.norm.num_batches_tracked == 1
    with pytest.raises(qt.InputError, match=r"converted for \[any, 1, 6, 6\]"):
        converted(torch.randn(1, 1, 7, 7))


def test_sizes_too_intricate_to_follow_are_fixed_with_a_note():
    def forward(m, x):
        for _ in range(5):
            x = m.conv(F.pad(x, (0, (math.ceil(x.shape[2] / 2) - 1) * 2 + 3 - x.shape[2])))
            x = x[..., : max(x.shape[2] - x.shape[2] % 3, 1)]
        return x

    converted = qt.convert(Net(forward, conv=nn.Conv1d(2, 2, 3, 2)), (torch.randn(2, 2, 400),))
    assert "Only the batch size is free" in notes(converted) and "intricate" in notes(converted)


def test_adaptive_pooling_exports(path):
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, 2)
    )
    check_conversion(model, (torch.randn(2, 1, 9, 9),), path)


def test_a_branch_on_values_names_the_line():
    def forward(m, x):
        if x.sum() > 0:
            x = -x
        return m.a(x)

    line = forward.__code__.co_firstlineno + 1
    message = f"branches on a tensor's values at {__file__}:{line} (`if x.sum() > 0:`)"
    with pytest.raises(qt.InputError, match=re.escape(message)):
        qt.convert(Net(forward, a=nn.Linear(4, 4)), (torch.randn(2, 4),))


def assigns_data(m, x):
    x = m.a(x)
    x.data = x.data.sign()
    return x


def remembers(m, x):
    m.total = getattr(m, "total", 0) + 1
    return m.a(x) * m.total


class OldStyle(torch.autograd.Function):
    def forward(self, x):
        return x.sign()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.a(x.view(2, 4)), "runs only at the example's batch size at .*test_modes"),
        (
            lambda m, x: torch.stack([m.a(row) for row in x]),
            "fixes its batch size .* at .*test_modes",
        ),
        (
            lambda m, x: m.a(x) * (2 if x.shape[0] > 16 else 1),
            "for a batch of 17 .* at .*test_modes",
        ),
        (lambda m, x: m.a(x.T), r"does not run on inputs of this shape \(args_0 \[2, 4\]"),
        (lambda m, x: (m.a(x), object()), "returns a object"),
        (lambda m, x: m.a(x) + torch.randn_like(x), r"random numbers in eval mode \(randn_like"),
        (remembers, "another result when it is called again"),
        (lambda m, x: m.a(x) * (2 if x.shape[0] == 8 else 1), "for a batch of 8 "),
        (
            lambda m, x: torch.cond(x.sum() > 0, lambda h: -h, lambda h: 2 * h, (m.a(x),)),
            "torch.where",
        ),
        (
            lambda m, x: torch.cond(x.shape[0] > 4, lambda h: -h, lambda h: 2 * h, (m.a(x),)),
            "torch.where",
        ),
        (assigns_data, r"assigns to `.data` at .*test_modes.py"),
        (lambda m, x: OldStyle()(m.a(x)), "@staticmethod"),
    ],
)
def test_what_cannot_be_captured_is_explained(forward, message):
    with pytest.raises(qt.InputError, match=message):
        qt.convert(Net(forward, a=nn.Linear(4, 4)), (torch.randn(2, 4),))


def test_dropout_that_ignores_the_mode_is_off_in_eval_mode():
    model = Net(lambda m, x: F.dropout(m.a(x)), a=nn.Linear(4, 40))
    converted = qt.convert(model, example := (torch.randn(2, 4),))
    assert flat(converted.eval(), example).all() and not flat(converted.train(), example).all()
    assert "is now off in eval mode" in notes(converted)


def test_a_cache_does_not_freeze_a_parameter():
    def forward(m, x):
        return m.a(x) + m.cache.setdefault("shift", m.shift.exp())

    model = Net(forward, a=nn.Linear(4, 4), shift=nn.Parameter(torch.zeros(4)), cache={})
    converted = qt.convert(model.eval(), (x := torch.randn(2, 4),))
    before = converted(x)
    converted.shift.data.fill_(-torch.inf)
    torch.testing.assert_close(converted(x), before - 1)


def test_a_tuple_argument_cannot_change_in_silence():
    model = Net(lambda m, x, axes: m.a(x).sum(axes), a=nn.Linear(4, 4))
    with torch.inference_mode():
        converted = qt.convert(model, (x := torch.randn(2, 4, 4), (1,)))
    converted(x.clone(), [1]).sum().backward()
    with pytest.raises(qt.InputError, match="cannot change"):
        converted(x, (2,))


def test_train_mode_falls_back_with_a_note():
    def forward(m, x):
        return x if m.training and torch.rand([]) < 0.1 else m.a(x)

    converted = qt.convert(Net(forward, a=nn.Linear(4, 4)), example := (torch.randn(2, 4),))
    assert "Training uses eval mode" in notes(converted)
    assert torch.equal(flat(converted.train(), example), flat(converted.eval(), example))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_by_name():
    x = torch.randn(8, 4)
    scripted = torch.jit.trace(nn.Linear(4, 4), x)
    for model, who in (
        (scripted, "model"),
        (nn.Sequential(nn.Linear(4, 4), scripted), "layer 1"),
    ):
        for function in (qt.convert, qt.quantize):
            with pytest.raises(qt.InputError, match=f"{who} is TorchScript.*load_state_dict"):
                function(model, x)
