import pytest
import torch
from quantize_tool.search.sensitivity import _local_errors

from quantize_tool.formats.codecs import CODECS


@pytest.mark.parametrize("has_inputs", [True, False])
@pytest.mark.parametrize("dead", [0, 1e-15, 1e-10])
def test_dead_rows_do_not_change_how_widths_compare(has_inputs, dead):
    torch.manual_seed(0)
    rows, x = torch.randn(32, 48), torch.randn(500, 48)

    def errors(weight):
        problem = weight[None, None], (x.T @ x / len(x))[None, None]
        found = _local_errors(weight, problem if has_inputs else None, [*CODECS.values()])
        return [error / found[1] for error in found]

    assert errors(torch.cat([rows, dead * rows[:4]])) == pytest.approx(errors(rows), rel=0.01)
