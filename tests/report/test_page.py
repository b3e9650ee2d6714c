from collections import OrderedDict
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.report.changed_rows import Cell, ChangedRow, ChangedRows
from quantize_tool.report.distributions import Distribution, distributions
from quantize_tool.report.figures import Int8Peer, Quality
from quantize_tool.report.layers import LayerSummary, Summary
from quantize_tool.report.outcome import Outcome
from quantize_tool.report.page import render, render_rows
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.scoring import score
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


def test_a_path_in_a_rows_text_is_shown_as_the_model_got_it(tmp_path):
    text = f"Where is {tmp_path}/a.txt?"
    outcome = SimpleNamespace(files={"onnx": "m.onnx"}, quality=SimpleNamespace(data="rows"))
    assert text in Page(render_rows(outcome, [ChangedRow(1, 0, (Cell(text),))])).text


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


def test_the_first_screen_sets_the_file_beside_float_and_int8_and_says_where_it_loses():
    labels = torch.arange(60) % 3
    teacher, lengths = 4 * torch.eye(3)[labels], torch.arange(60)[:, None] // 30 + 1
    student = teacher.clone()
    student[32::6] = teacher[0]
    feed = {"attention_mask": (torch.arange(2) < lengths).long()}
    task = replace(task_for(teacher, labels), scores_parts=True, class_names=["a", "b", NAME])
    found = score(
        task,
        [FeedBatch(feed, labels)],
        lambda _: {"output": student},
        lambda _: {"output": teacher},
    )
    quality = Quality.from_score(found, "classes", "output", "rows")
    drops = {figure.measure: round(figure.drop, 1) for figure in quality.breakdown}
    assert list(drops.items()) == [
        (f"IoU of class {NAME}", 25),
        ("IoU of class a", 20),
        ("IoU of class b", 0),
        ("accuracy on the 30 shortest rows", 0),
        ("accuracy on the 30 longest rows", 16.7),
    ]
    checks = SimpleNamespace(
        batch_sizes=[1], kernels_checked=0, largest_difference=0, tolerance=0, input_shapes={}
    )
    outcome = Outcome("mixed", Summary((), 9, 9, (), ()), checks, {"onnx": "m.onnx"}, 2000, 32000)
    times = {"float": 1668, "quantized": 4, "kernels": 2}
    outcome = replace(outcome, quality=quality, latency_ms=times, size_advice="Estimate: 3kB")
    page = Page(render(replace(outcome, int8=Int8Peer("static", 8000, 99, 3)), {}))
    top = "".join(page.text.partition("Scheme mixed")[0].split())
    for cells in ("Accuracy100.00%91.67%99.00%", "2.0kB,16.0xsmaller8.0kB", "1,670ms2ms3ms", "3kB"):
        assert cells in top
    assert "Wherethelossfalls" in top and "img" not in page.tags
    assert page.text.index("Run it") < page.text.index("Layers")
