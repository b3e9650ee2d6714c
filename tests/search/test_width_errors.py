import pytest
import torch

from quantize_tool.fitting.sketches import LayerCurvature
from quantize_tool.formats.codecs import widths
from quantize_tool.search.width_errors import errors_by_codec


@pytest.mark.parametrize("inputs", [torch.eye(48)[None, None], torch.ones(1, 1, 48)])
@pytest.mark.parametrize("dead", [0, 1e-15, 1e-10])
def test_wider_is_better_and_dead_rows_change_nothing(inputs, dead):
    torch.manual_seed(0)
    rows = torch.randn(32, 48)

    def errors(weight):
        importance = torch.ones(1, len(weight))
        found = LayerCurvature(
            inputs, importance, torch.zeros(1, 48), importance, torch.tensor(1e6)
        )
        return errors_by_codec(weight, found, [*widths(), None])

    assert errors(rows) == sorted(errors(rows), reverse=True)
    # Signs keep 2 / π of a Gaussian's energy.
    assert errors(rows)[0] == pytest.approx(
        float(rows.square().sum()) * (1 - 2 / torch.pi) / 2, rel=0.1
    )
    assert errors(torch.cat([rows, dead * rows[:4]])) == pytest.approx(errors(rows), rel=0.01)
