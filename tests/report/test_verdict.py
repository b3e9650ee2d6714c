from dataclasses import replace

import pytest

from quantize_tool.report.verdict import excess, judge, sentence
from quantize_tool.tasks.classes import ACCURACY
from quantize_tool.tasks.language_model import PERPLEXITY
from quantize_tool.tasks.measures import AGREEMENT, Reading
from quantize_tool.tasks.parts import Part, Parts
from quantize_tool.tasks.regression import PSNR, SI_SDR_AGAINST_FLOAT
from quantize_tool.tasks.scoring import Score


def score_of(measure, float_model, quantized, error=0.0, rows=1000, others=()):
    headline = Reading("logits", measure, float_model, quantized, error, measure is AGREEMENT, True)
    return Score(headline, (headline, *others), 0.1, rows)


@pytest.mark.parametrize(
    ("score", "rows", "verdict"),
    [
        (score_of(ACCURACY, 80, 78.5, 0.5), "unseen", "close"),
        (score_of(ACCURACY, 80, 74, 1), "unseen", "degraded"),
        (score_of(ACCURACY, 80, 40, 2), "unseen", "broken"),
        (score_of(ACCURACY, 20, 10, 1), "unseen", "broken"),
        (score_of(ACCURACY, 80, float("nan")), "unseen", "broken"),
        (score_of(ACCURACY, 80, 80, 0, rows=20), "unseen", "unmeasured"),
        (score_of(ACCURACY, 80, 79, 4), "unseen", "unmeasured"),
        (score_of(AGREEMENT, 100, 100), "synthetic", "unmeasured"),
        (score_of(AGREEMENT, 100, 20), "synthetic", "broken"),
        (score_of(AGREEMENT, 100, 100), "random", "unmeasured"),
        (score_of(AGREEMENT, 100, 100, rows=90), "fitted", "unmeasured"),
        (score_of(PERPLEXITY, 40, 41), "unseen", "close"),
        (score_of(PERPLEXITY, 40, 90), "unseen", "broken"),
        (score_of(PSNR, 30, 29), "unseen", "degraded"),
        (None, "unseen", "unmeasured"),
    ],
)
def test_the_drop_and_the_rows_decide(score, rows, verdict):
    assert judge(score, rows).verdict == verdict


def test_a_broken_second_output_decides_and_is_named():
    score = score_of(ACCURACY, 80, 80, others=[Reading("age", AGREEMENT, 100, 50, 2, True, True)])
    assert sentence(judge(score, "unseen"), score, "rows", "this") == (
        "Verdict: broken. Agreement of age is 50.00% against 100.00% in float, a drop of "
        "50.00 ± 2 points, on 1,000 rows. Try: this"
    )


def test_labels_that_the_float_model_only_guesses_cannot_reassure():
    score = score_of(
        ACCURACY, 10, 10, others=[Reading("logits", AGREEMENT, 100, 30, 2, True, False)]
    )
    assert judge(score, "unseen", chance=10).verdict == "broken"


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (score_of(ACCURACY, 80, 79, 0.5), 0.5),
        (score_of(ACCURACY, 80, 80, others=[Reading("age", AGREEMENT, 100, 88, 2, True, True)]), 2),
        (score_of(ACCURACY, 80, float("nan")), float("inf")),
        (score_of(PERPLEXITY, 40, 46), 3),
    ],
)
def test_the_excess_is_above_one_just_where_the_verdict_is_not_close(score, expected):
    assert excess(score) == pytest.approx(expected)
    assert (judge(score, "unseen").verdict == "close") == (expected <= 1)


def test_the_excess_of_decibels_grows_with_the_squared_error():
    reading = Reading("y", SI_SDR_AGAINST_FLOAT, SI_SDR_AGAINST_FLOAT.perfect, 12, 0, True, True)
    assert excess(Score(reading, (reading,), 0.1, 1000)) == pytest.approx(10)


def test_a_part_that_may_be_luck_counts_for_the_excess_as_it_withholds_close():
    part = Part(Reading("logits", AGREEMENT, 100, 85, 6, True, True), 0.5, "Of 16 rows.")
    score = replace(score_of(AGREEMENT, 100, 99), parts=Parts((part,)))
    assert (judge(score, "unseen").verdict, excess(score)) == ("unmeasured", 3)
