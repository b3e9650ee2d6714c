from types import SimpleNamespace

import pytest

from quantize_tool.assessment.advice import changes_to_try
from quantize_tool.job.choices import Choices
from quantize_tool.report.layers import LayerSummary, Summary
from quantize_tool.report.verdict import judge
from quantize_tool.targets.registry import find_target
from quantize_tool.tasks.classes import ACCURACY
from tests.report.test_verdict import score_of


@pytest.mark.parametrize(
    ("given", "layer", "max_drop", "changes"),
    [
        (set(), ("ttq", "float"), None, {"data": "YOUR_ROWS"}),
        ({"data", "scheme"}, ("ttq", "float"), None, {"scheme": None, "max_size": "3MB"}),
        ({"data"}, ("binary", "binary"), None, {"scheme": "ttq", "activations": "int8"}),
        ({"data", "max_size"}, ("twn", "int6"), None, {"max_size": "3MB"}),
        ({"data", "max_drop"}, ("ttq", "float"), 9, {"max_drop": 2}),
        ({"data"}, ("int8", "float"), None, {"keep": ["head=float"]}),
    ],
)
def test_the_advice_follows_what_the_run_lacked(given, layer, max_drop, changes):
    layers = Summary((LayerSummary("head", *layer, "", 9, 0.1, 9),), 9, 9, (), ())
    request = SimpleNamespace(
        given=given, max_drop=max_drop, choices=Choices(), target=find_target()
    )
    outcome = SimpleNamespace(
        summary=layers, quantized_bytes=2_000_000, error_shares={}, close_bytes=None
    )
    assert changes_to_try(judge(score_of(ACCURACY, 80, 74), "unseen"), request, outcome) == changes
    if "max_size" in changes:
        outcome.close_bytes = 2_500_000
        found = changes_to_try(judge(score_of(ACCURACY, 80, 74), "unseen"), request, outcome)
        assert found["max_size"] == "2.7MB"
