import pytest

from quantize_tool.decoding.measures import TEXT_MEASURES, loops
from quantize_tool.decoding.writer import Answer

TEXTS = ["Ein Hund läuft.", "", "Zwei Männer stehen am Herd"]
REFERENCES = ["Ein Hund rennt.", "Eine Katze", "Zwei Männer stehen vor dem Herd."]


def value(task, texts, references):
    measure = TEXT_MEASURES[task]
    return measure.on_references.value(measure.statistics(texts, references))


def test_chrf_is_that_of_the_whole_corpus():
    expected = pytest.importorskip("sacrebleu").corpus_chrf(TEXTS, [REFERENCES]).score
    assert value("translation", TEXTS, REFERENCES) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("texts", "references", "rate"),
    [
        (TEXTS, REFERENCES, 100 * 5 / 11),
        ([" Well-known, isn't it?"], ["WELL KNOWN ISN'T IT"], 0),
        (["a b", "noise here"], ["a b", ""], 100),
        (["今天下雨"], ["今天下雪"], 25),
    ],
)
def test_the_word_error_rate_counts_words_alone(texts, references, rate):
    pytest.importorskip("jiwer")
    assert value("transcription", texts, references) == pytest.approx(rate)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ([5] * 16, True),
        ([5] * 15, False),
        ([1, 2, *[3, 4, 5, 6, 7, 8] * 3, 9], True),
        ([*range(10)] * 2, False),
        ([], False),
    ],
)
def test_loops_are_looked_for_in_what_was_written(written, expected):
    assert loops(Answer("", [*[0] * 20, *written], len(written))) == expected
