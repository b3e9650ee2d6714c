import math

import pytest

from quantize_tool.training.loop import beats


@pytest.mark.parametrize(
    ("score", "checks", "wins"),
    [
        (89.5, [(0, 90.0)], True),
        (88.5, [(0, 90.0)], False),
        (89.5, [(0, 80.0), (10, 90.0)], False),
        (90.0, [(0, 80.0), (10, 90.0)], True),
        (math.nan, [(0, 80.0)], False),
    ],
)
def test_calibration_alone_is_kept_only_if_clearly_better(score, checks, wins):
    assert beats(score, 0.5, checks) == wins
