import json

import numpy as np
import pytest

import quantize_tool as qt
from quantize_tool.inputs import DataOptions
from quantize_tool.inputs.examples.loading import load_examples
from quantize_tool.inputs.models.generating import Writes

PAIRS = [("A dog runs fast.", "Ein Hund läuft schnell."), ("Two men cook.", "Zwei Männer kochen.")]
CHAT = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"})


def read(spec, writes, **options):
    options = DataOptions(("input_ids",), tokenizer=object(), **options)
    found = load_examples(spec, writes, options, "the data", lambda _: None)
    return found and [(each.source, each.reference) for each in found.examples]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def table(header, delimiter=",", rows=PAIRS):
    return "\r\n".join(map(delimiter.join, [*([header] if header else []), *rows]))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", table(("source", "target")), {}),
        ("a.csv", table(("en", "de"), ";"), {}),
        ("a.csv", table(("English", "German")), {}),
        ("a.csv", table(("en", "note", "de"), rows=[(a, "checked", b) for a, b in PAIRS]), {}),
        ("a.txt", table(None, "\t"), {}),
        ("a.csv", table(("target", "source"), rows=[p[::-1] for p in PAIRS]), {}),
        ("a.csv", table(("x", "y"), rows=[p[::-1] for p in PAIRS]), {"target_column": "x"}),
        ("a.jsonl", lines({"translation": {"en": a, "de": b}} for a, b in PAIRS), {}),
        (
            "a.jsonl",
            lines({"translation": {"de": b, "en": a}} for a, b in PAIRS),
            {"text_column": "en", "target_column": "de"},
        ),
    ],
)
def test_pairs_as_people_save_them(tmp_path, name, content, options):
    (tmp_path / name).write_text(content, "utf-8-sig")
    assert read(str(tmp_path / name), Writes.TRANSLATION, **options) == PAIRS


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": "a"},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
    ],
)
def test_chats(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(lines([row]))
    assert read(str(tmp_path / "a.jsonl"), Writes.CONTINUATION) == [(CHAT, None)]


def test_instructions_keep_their_inputs(tmp_path):
    rows = [{"instruction": "Add up", "input": x, "output": "It is four"} for x in ("2 and 2", "")]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    found = read(str(tmp_path / "a.json"), Writes.CONTINUATION)
    assert found == read(str(tmp_path / "a.json"), Writes.TRANSLATION)
    assert found == [("Add up\n\n2 and 2", "It is four"), ("Add up", "It is four")]


def test_a_message_without_text_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([{"messages": CHAT}, {"messages": [{"role": "user"}]}]))
    with pytest.raises(qt.InputError, match=r"Line 2 of .* message, number 1, without"):
        read(str(tmp_path / "a.jsonl"), Writes.CONTINUATION)


def test_lists_in_memory_and_what_is_left_to_other_readers(tmp_path):
    assert read(PAIRS, Writes.TRANSLATION) == PAIRS
    assert read([list(CHAT)], Writes.CONTINUATION) == [(CHAT, None)]
    assert read([" a ", ""], Writes.CONTINUATION) == [("a", None)]
    (tmp_path / "a.jsonl").write_text(lines([{"input_ids": [1, 2]}]))
    assert read(str(tmp_path / "a.jsonl"), Writes.CONTINUATION) is None
    assert read([(np.zeros(2), np.zeros(2))], Writes.CONTINUATION) is None


@pytest.fixture
def recordings(tmp_path):
    soundfile, paths = pytest.importorskip("soundfile"), [tmp_path / f"{n}.1.wav" for n in "ab"]
    for path in paths:
        soundfile.write(path, np.zeros(80), 8000)
    return paths


@pytest.mark.parametrize(
    "files",
    [
        {"a.1.txt": "\ufeffone\r\ntwo\r\n", "b.1.txt": "três", "README.txt": "About"},
        {"19.trans.txt": "b.1 três\na.1 one two\n"},
        {"metadata.csv": "file_name,transcription\nb.1.wav,três\na.1.wav,one two"},
        {"metadata.csv": "a.1.wav;one two\nb.1.wav;três"},
    ],
)
def test_transcripts(tmp_path, recordings, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content, "utf-8")
    assert read(str(tmp_path), Writes.LETTERS) == [
        *zip(recordings, ("one two", "três"), strict=True)
    ]


def test_missing_transcripts_and_recordings_are_named(tmp_path, recordings):
    (tmp_path / "a.1.txt").write_text("one")
    with pytest.raises(qt.InputError, match=r"1 of the 2 recordings have no transcript: .*b\.1"):
        read(str(tmp_path), Writes.TRANSCRIPT)
    found = read(str(tmp_path), Writes.TRANSCRIPT, target_column="none")
    assert found == [(path, None) for path in recordings]
    (tmp_path / "list.csv").write_text("path,text\na.1.wav,one\nc.wav,two")
    with pytest.raises(qt.InputError, match=r"Line 3 of .*c\.wav does not exist"):
        read(str(tmp_path / "list.csv"), Writes.TRANSCRIPT)


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (("source", "target"), [("", b) for _, b in PAIRS], "no texts that it answers"),
        (("en", "de", "fr"), [(*pair, pair[0]) for pair in PAIRS], "which column .* references"),
    ],
)
def test_columns_that_leave_a_doubt_are_refused(tmp_path, header, rows, message):
    (tmp_path / "a.csv").write_text(table(header, rows=rows), "utf-8")
    with pytest.raises(qt.InputError, match=message):
        read(str(tmp_path / "a.csv"), Writes.TRANSLATION)
