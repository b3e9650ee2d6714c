"""What a model holds beside its layers, and how it is called."""

import math
import threading
from collections import deque

import pytest
import torch
from torch import nn

import quantize_tool as qt
from tests.conversion_checks import Net, call, float_outputs, mlp

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
ACTIVATIONS = {}


def check_graph(model, example, other):
    """The graph follows the model on other inputs, and conversion has left the model working."""
    converted = qt.convert(model.eval(), example)
    torch.testing.assert_close(float_outputs(converted, other), call(model, other))
    return converted


def test_a_model_made_in_inference_mode_is_tuned_and_exported_there(path):
    with torch.inference_mode():
        model = nn.Sequential(mlp(), nn.BatchNorm1d(3)).eval()
        converted = qt.convert(model, (x := X + 1,))
        assert qt.finetune(converted, [(x, x.argmax(1) % 3)], teacher=model, epochs=1).losses
        qt.export(converted, (x,), path)
    converted.train()(X).sum().backward()


def test_attributes_that_cannot_be_copied_are_shared(tmp_path):
    def forward(m, x):
        with m.tools["lock"]:
            return m.net(x) * m.settings.pi

    with (tmp_path / "log.txt").open("w") as log:
        tools = {"lock": threading.Lock(), "log": log, "steps": (step for step in range(3))}
        check_graph(Net(forward, net=mlp(), settings=math, tools=tools), (X,), (X + 1,))


def _through_the_model(model):
    return lambda _, __, output: model.kept.__setitem__("hidden", output)


def _through_a_closure(model):
    kept = model.kept
    return lambda _, __, output: kept.__setitem__("hidden", output)


def _through_a_global(model):
    model.kept = ACTIVATIONS
    return lambda _, __, output: ACTIVATIONS.__setitem__("hidden", output)


@pytest.mark.parametrize("hook", [_through_the_model, _through_a_closure, _through_a_global])
def test_hooks_that_hold_activations(hook):
    model, log = Net(lambda m, x: (m.net(x), m.kept["hidden"]), net=mlp(), kept={}), []
    model.net[2].register_forward_hook(hook(model))
    model.net[0].register_forward_hook(lambda _, __, output: log.append(output))
    held = model(X)[1]
    converted = qt.convert(model.eval(), (X,))
    qt.finetune(converted, [X], teacher=model, epochs=0)
    assert model.kept["hidden"] is held and len(log) == 1
    check_graph(model, (X,), (X[:3] + 1,))


def _grid_in_a_list(m, x):
    if m.grids[0].shape != x.shape[2:]:
        m.grids[0] = torch.arange(x.shape[2])[:, None] + torch.arange(x.shape[3]) / 2
    return m.conv(x) + m.grids[0]


def _grid_by_shape(m, x):
    if m.shape != x.shape:
        m.shape, m.grid = x.shape, torch.arange(x.shape[3]) / 2
    return m.conv(x) + m.grid


@pytest.mark.parametrize("forward", [_grid_in_a_list, _grid_by_shape])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_cached_grid_follows_the_input_size(forward, has_run):
    model = Net(forward, conv=nn.Conv2d(2, 2, 1), grids=[torch.empty(0)], shape=None)
    example = (torch.randn(2, 2, 4, 4),)
    if has_run:
        model(*example)
    check_graph(model, example, (torch.randn(3, 2, 6, 5),))


class Streaming(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind, self.recent, self.previous = mlp(), kind, deque(maxlen=2), None
        self.register_buffer("level", torch.zeros(4))

    def reset(self):
        self.previous = None

    def forward(self, x):
        if self.kind == "previous":
            change = x - (x if self.previous is None else self.previous)
            self.previous = x
        elif self.kind == "recent":
            self.recent.append(x)
            change = self.recent[0]
        else:
            change = self.level.add_(x.mean(0))
        return self.net(x + change)


@pytest.mark.parametrize(
    ("kind", "line"),
    [("previous", "self.previous = x"), ("recent", "self.recent.app"), ("level", "self.level.add")],
)
def test_streaming_state_is_refused_with_its_line(kind, line):
    model = nn.Sequential(Streaming(kind))
    with pytest.raises(
        qt.InputError, match=rf"keeps 0.{kind} at .*`.*{line}.*return the new state"
    ):
        qt.convert(model, (X,))
    assert model[0].previous is None and not model[0].recent and not model[0].level.any()


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, views):
        first, second = views.values() if isinstance(views, dict) else views
        return self.net(first - second)


@pytest.mark.parametrize("views", [[X, X * 2], {"left": X, "right": X * 2}])
def test_a_list_or_dict_as_the_one_argument(views):
    model, labels = Listed().eval(), torch.arange(8) % 3
    converted = qt.convert(model, views)
    assert torch.equal(converted(views), qt.convert(model, (views,))(views))
    for batch in (views, (views,), (views, labels)):
        assert qt.finetune(converted, [batch], teacher=model, epochs=1).losses


def test_a_torchvision_detector_is_refused_and_the_way_out_works():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3, 8))
    backbone.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    model = detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors).eval()
    images = torch.rand(2, 3, 32, 32)
    for example in ((images,), (list(images),)):
        with pytest.raises(qt.InputError, match=r"one by one at .*retinanet.py.*model.backbone"):
            qt.convert(model, example)
    raw = Net(lambda m, x: m.model.head([m.model.backbone(x)]), model=model)
    check_graph(raw, (images,), (torch.rand(3, 3, 32, 32),))
