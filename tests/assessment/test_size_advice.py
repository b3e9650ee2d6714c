from dataclasses import replace

import pytest

from quantize_tool.assessment.size_advice import smallest_close_size
from quantize_tool.report.verdict import judge
from quantize_tool.tasks.classes import ACCURACY
from quantize_tool.tasks.measures import AGREEMENT, Reading
from quantize_tool.tasks.regression import R_SQUARED_AGREEMENT, SI_SDR_AGAINST_FLOAT
from quantize_tool.tasks.scoring import Score

#: Each further megabyte is a bit for each weight, which quarters the error.
CURVE = [(bits * 1_000_000, 4.0**-bits) for bits in range(1, 8)]


def estimate(*readings, rows="unseen", curve=CURVE):
    score = Score(readings[0], readings, 0, 5000)
    return smallest_close_size(score, judge(score, rows), curve, 3_000_000)


def against_float(measure, value):
    return Reading("output", measure, measure.perfect, value, 0, True, True)


@pytest.mark.parametrize(
    ("reading", "megabytes"),
    [
        (against_float(AGREEMENT, 90), 4),
        (against_float(AGREEMENT, 97.5), 2),
        (against_float(R_SQUARED_AGREEMENT, 92), 4),
        (against_float(SI_SDR_AGAINST_FLOAT, 22 - 12.04), 5),
        (Reading("output", ACCURACY, 80, 72, 0, False, True), 4),
        (Reading("output", ACCURACY, 80, 80.3, 0.5, False, True), 2),
    ],
)
def test_each_kind_of_measure_follows_the_error_in_its_own_way(reading, megabytes):
    assert estimate(reading) == pytest.approx(megabytes * 1e6, rel=0.001)


def test_the_measure_with_the_least_room_decides():
    other = replace(against_float(AGREEMENT, 95), output="other")
    assert estimate(against_float(AGREEMENT, 97.5), other) == pytest.approx(3e6, rel=0.001)


def test_there_is_no_estimate_without_evidence():
    assert estimate(against_float(AGREEMENT, 90), rows="synthetic") is None
    assert estimate(against_float(AGREEMENT, 5)) is None
    assert estimate(against_float(AGREEMENT, 90), curve=[(10, 0), (20, 0)]) is None
    assert estimate(against_float(AGREEMENT, float("nan"))) is None
