import math

import pytest

from quantize_tool.assessment.size_advice import smallest_close_size

#: Each further megabyte quarters the error.
CURVE = [(bits * 1_000_000, 4.0**-bits) for bits in range(1, 8)]


def estimate(excesses, curve=CURVE, weights=1):
    return smallest_close_size(excesses, curve, 3_000_000, weights)


@pytest.mark.parametrize(
    ("excesses", "megabytes"),
    [
        ({1 / 16: 0.5, 1 / 4: 2, 1: 3, 4: 9}, 4.5),
        ({1 / 4: -0.1, 1: -0.2, 4: 0.5, 16: 2}, 1.5),
        ({1 / 4: 1.1, 1: 0.5, 4: 2, 16: 0.9}, 2.5),
        ({1: 1, 4: math.inf}, 3),
        ({1: 4}, 4),
        ({1: 0.25}, 2),
        ({1 / 4: 4, 1: 5}, 5),
    ],
)
def test_it_is_where_the_drop_passes_its_limit_nearest_to_this_file(excesses, megabytes):
    assert estimate(excesses) == pytest.approx(megabytes * 1e6, rel=0.001)


def test_it_shrinks_less_where_the_codes_would_be_coarse():
    assert estimate({1: 0.1}, weights=8_000_000) > 1.1 * estimate({1: 0.1})


def test_there_is_no_estimate_without_evidence():
    assert estimate({1: 1000}) is None
    assert estimate({1: math.inf}) is None
    assert estimate({1: 0, 64: 0}) is None
    assert estimate({1: 2}, curve=[(10, 0), (20, 0)]) is None
    assert estimate({1: 100}, curve=CURVE[:4]) is None
