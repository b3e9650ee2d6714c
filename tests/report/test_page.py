from collections import OrderedDict
from html.parser import HTMLParser
from types import SimpleNamespace

import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.report.changed_rows import ChangedRows
from quantize_tool.report.distributions import Distribution, distributions
from quantize_tool.report.figures import Quality
from quantize_tool.report.layers import LayerSummary, Summary
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.page import render, render_rows
from quantize_tool.support.batches import FeedBatch
from tests.task_samples import scored, task_for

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


def test_changed_rows_and_both_plots_are_shown_and_their_text_stays_text():
    teacher = 4 * torch.eye(3)[[0, 1, 2, 0]]
    student, ids = teacher[[0, 2, 2, 0]] * torch.tensor([[1], [1], [0.9], [1]]), torch.eye(4).long()
    task = task_for(teacher, teacher.argmax(1))
    tokenizer = SimpleNamespace(decode=lambda tokens, **_: f"{NAME} {tokens}")
    changed = ChangedRows(task, {"input_ids": 0}, ["cat", "dog", "<b>ox"], tokenizer)
    changed.observe(FeedBatch({"input_ids": ids}, None), {"output": student}, {"output": teacher})
    assert [row.number for row in changed.rows] == [1, 2]
    assert [cell.text for cell in changed.rows[0].cells] == [
        *(f"{NAME} [0, 1, 0, 0]", "dog (96%)", "<b>ox (96%)")
    ]
    outcome = Outcome(
        "mixed",
        Summary((LayerSummary("stem", "ttq", "float", "", 9, 0.5, 9),), 9, 9, (), ()),
        SimpleNamespace(
            batch_sizes=[1], kernels_checked=0, largest_difference=0, tolerance=0, input_shapes={}
        ),
        {"onnx": "m.onnx"},
        2000,
        quality=Quality.from_score(scored(task, student, teacher), "classes", "output", "rows"),
        losses=(2, 1),
        verdict="broken",
        verdict_text=f"Verdict: broken. {NAME}",
        error_shares={"stem": 0.375},
        size_curve=((1000, 0.5), (4000, 0.01)),
    )
    page = Page(render(outcome, {"stem": Distribution((1, 2), (), 0.1)}))
    assert not {"img"} & set(page.tags) and page.tags.count("svg") == 3
    assert page.text.index(outcome.verdict_text) < page.text.index("Scheme mixed")
    for expected in ("37.5%", "this file, 2.0 kB", "KL divergence"):
        assert expected in page.text
    rows = Page(render_rows(outcome, changed.rows)).text
    assert "<b>ox (96%)" in rows and "of your own rows" in rows and "<b>ox" not in page.text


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
