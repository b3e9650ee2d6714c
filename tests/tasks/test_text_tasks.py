"""The three text tasks from a user's files to the verdict, checked on the written file."""

import csv
import html
import json
from pathlib import Path

import onnxruntime
import pytest
import torch
from seqeval.metrics import f1_score
from sklearn.metrics import ndcg_score
from torchmetrics.functional.text import squad

import quantize_tool as qt
from tests import text_models as tiny

pytestmark = pytest.mark.slow
TOKENIZER = tiny.tokenizer()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return name


def both_models(task, result):
    """The float model and the file, each as a call on one tokenized row."""
    model, session = tiny.model(task), onnxruntime.InferenceSession(result.files["onnx"])

    @torch.no_grad()
    def original(row):
        return [y[0] for y in model(**{n: torch.tensor([x]) for n, x in row.items()}).values()]

    def file(row):
        outputs = session.run(None, {x.name: [row[x.name]] for x in session.get_inputs()})
        return [torch.from_numpy(y[0]) for y in outputs]

    return original, file


def figures(result, measure):
    (found,) = (figure for figure in result.quality.measures if figure.measure == measure)
    return [found.float_model, found.quantized]


def test_a_reranker_is_fitted_and_scored_by_its_queries():
    queries, passages = tiny.texts(12, 3, 3), tiny.texts(150, 4, 9, seed=1)
    # The first query has more passages than a batch, and the others' rows are far apart.
    asked = [queries[0]] * 40 + queries[1:] * 10
    rows = [
        (q, f"<b> {p}", n % 7 % 3) for n, (q, p) in enumerate(zip(asked, passages, strict=True))
    ]
    scored = table("scored.csv", "query,passage,relevance", [*rows, ("lu lu", "ba", 1)])
    fit = table("fit.csv", "query,passage,relevance", [(f"ko {q}", p, r) for q, p, r in rows])
    result = qt.quantize(
        tiny.saved("ranking", "model"), fit, "ttq", eval_data=scored, epochs=1, batch_size=16
    )

    def ndcg(run, query):
        own = [row for row in rows if row[0] == query]
        scores = [float(run(TOKENIZER(query, passage))[0]) for _, passage, _ in own]
        return 100 * ndcg_score([[row[2] for row in own]], [scores], k=10)

    expected = [sum(ndcg(run, q) for q in queries) / 12 for run in both_models("ranking", result)]
    assert (result.quality.task, result.quality.measure) == ("ranking", "nDCG@10")
    assert figures(result, "nDCG@10") == pytest.approx(expected) and result.losses
    assert any("1 of 13 queries have one passage" in note for note in result.notes)
    page = Path(result.files["rows"]).read_text()
    assert "1. &lt;b&gt; " in page and "<b> " not in page and any(q in page for q in queries)


def test_a_tagger_is_scored_by_its_entities():
    sentences = [text.split() for text in tiny.texts(60, 3, 12)]

    def tags(run, words):
        row = TOKENIZER(words, is_split_into_words=True)
        classes = run(row)[0].argmax(-1)
        return [tiny.TAGS[classes[row.word_to_tokens(n).start]] for n in range(len(words))]

    model = tiny.model("tagging")
    truth = [tags(lambda row: model(torch.tensor([row["input_ids"]]))[0], x) for x in sentences]
    truth = [["O", *marked[1:]] for marked in truth]
    lines = ("\n".join(map("{} {}".format, *each)) for each in zip(sentences, truth, strict=True))
    Path("dev.txt").write_text("\n\n".join(lines))
    data = tiny.texts(40, 3, 60, seed=1)
    result = qt.quantize(tiny.saved("tagging", "model"), data, "ttq", eval_data="dev.txt", epochs=1)
    before, after = ([tags(run, x) for x in sentences] for run in both_models("tagging", result))
    assert (result.quality.task, result.quality.rows) == ("tagging", 60)
    expected = [100 * f1_score(truth, found) for found in (before, after)]
    assert figures(result, "entity F1") == pytest.approx(expected) and expected[0] != expected[1]
    assert result.quality.measures[1].quantized == pytest.approx(100 * f1_score(before, after))
    assert "(PER)" in Path(result.files["rows"]).read_text()


def answer(run, question, context):
    """By trying every span of every window that the tokenizer itself makes."""
    room = tiny.POSITIONS - 3 - len(TOKENIZER.tokenize(question))
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    windows = TOKENIZER(
        question, context, truncation="only_second", max_length=32, stride=room // 3, **options
    )
    spans = []
    for number, offsets in enumerate(windows["offset_mapping"]):
        starts, ends = run({name: windows[name][number] for name in TOKENIZER.model_input_names})
        inside = [at for at, part in enumerate(windows.sequence_ids(number)) if part == 1]
        sums = (starts[:, None] + ends).tolist()
        spans += [
            (sums[a][b], context[offsets[a][0] : offsets[b][1]])
            for a in inside
            for b in inside
            if a <= b
        ]
    return max(spans)[1]


def test_a_reader_is_scored_by_its_answers_over_all_windows():
    rows = list(zip(tiny.texts(30, 2, 4), tiny.texts(30, 8, 90, seed=1), strict=True))
    model = tiny.model("question-answering")

    def original(row):
        return [y[0] for y in model(**{n: torch.tensor([x]) for n, x in row.items()}).values()]

    right = [[answer(original, *row)[:14].strip(), row[1][-2:]] for row in rows]
    paragraphs = [
        {"context": context, "qas": [{"question": q, "answers": [{"text": x} for x in texts]}]}
        for (q, context), texts in zip(rows, right, strict=True)
    ]
    Path("dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    fit = [(q, f"ko {context}", context[-2:]) for q, context in rows]
    result = qt.quantize(
        tiny.saved("question-answering", "model"),
        table("fit.csv", "question,context,answer", fit),
        "ttq",
        eval_data="dev.json",
        epochs=1,
        batch_size=3,
    )
    runs = both_models("question-answering", result)
    before, after = ([answer(run, *row) for row in rows] for run in runs)

    def scores(found, wanted):
        predictions = [{"id": str(n), "prediction_text": x} for n, x in enumerate(found)]
        targets = [{"id": str(n), "answers": {"text": x}} for n, x in enumerate(wanted)]
        return {name: float(value) for name, value in squad(predictions, targets).items()}

    assert (result.quality.task, result.quality.rows) == ("question-answering", 30)
    for ours, theirs in (("answer F1", "f1"), ("exact match", "exact_match")):
        expected = [scores(found, right)[theirs] for found in (before, after)]
        assert figures(result, ours) == pytest.approx(expected, rel=1e-5)
    kept = scores(after, [[x] for x in before])["f1"]
    assert figures(result, "F1 on float's spans")[1] == pytest.approx(kept, rel=1e-5) and kept < 99
    page = html.unescape(Path(result.files["rows"]).read_text())
    assert any(f">{a}<" in page and f">{b}<" in page for a, b in zip(before, after, strict=True))


def test_the_earlier_tasks_still_take_a_reranker_and_a_tagger():
    rows = [(f"b{'aeio'[n % 4]}", text, n % 5) for n, text in enumerate(tiny.texts(24, 3, 6))]
    plain = {"scheme": "int8", "plain_rounding": True}
    scored = table("pairs.csv", "query,passage,score", rows)
    result = qt.quantize(tiny.saved("ranking", "a"), eval_data=scored, task="regression", **plain)
    assert (result.quality.task, result.quality.measure) == ("regression", "R²")
    tokens = dict(TOKENIZER(tiny.texts(24, 3, 6), padding=True, return_tensors="pt"))
    tokens["labels"] = tiny.model("tagging")(**tokens).logits.argmax(-1)
    result = qt.quantize(tiny.saved("tagging", "b"), eval_data=tokens, **plain)
    assert (result.quality.task, result.quality.measure) == ("classes", "accuracy")
