from collections import OrderedDict
from html.parser import HTMLParser

import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.report.distributions import distributions
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.page import render

NAME = "<img src=x>[red]"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_names_are_text_and_the_page_stands_alone(tmp_path):
    layers = {NAME: nn.Linear(10, 4), "kept": nn.Linear(4, 4)}
    layers[NAME].weight.data = torch.tensor([1.0, -1, 0, 0, 0] * 8).reshape(4, 10)
    example = (torch.randn(2, 10),)
    model = qt.convert(
        nn.Sequential(OrderedDict(layers)), example, "twn", quantize_all=True, keep=["kept=float"]
    )
    summary = qt.summary(model)
    assert [(row.weights, row.zeros, row.bytes) for row in summary.layers] == [
        (40, 0.6, 4 * (2 + 8)),
        (16, None, 64),
    ]
    assert NAME in str(summary)
    validation = qt.export(model, example, tmp_path / "m.onnx")
    outcome = Outcome(
        "twn",
        summary,
        validation,
        {"onnx": f"{NAME}.onnx"},
        900,
        9000,
        notes=(NAME,),
        losses=(2, 1, 0.5),
    )
    page = Page(render(outcome, distributions(model)))
    assert not {"img", "script", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 2
    for expected in (
        NAME,
        "10.0x smaller",
        "kept by 'kept'",
        "60%",
        "qt.open_session",
        "[batch, 10]",
    ):
        assert expected in page.text
