import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.assessment import assessor
from quantize_tool.fitting import curvature


@pytest.mark.parametrize(("is_large", "batches"), [(False, [8] * 5), (True, [2] * 8)])
def test_int8_is_calibrated_on_fewer_large_rows_at_once_and_in_all(
    is_large, batches, tmp_path, monkeypatch
):
    seen, write_int8 = [], assessor.write_int8

    def watched(source, target, feeds):
        seen.extend(feeds)
        return write_int8(source, target, seen)

    monkeypatch.setattr(assessor, "write_int8", watched)
    if is_large:
        monkeypatch.setattr(curvature, "_MOST_VALUES", 1)
        monkeypatch.setattr(assessor, "_INT8_ROWS", assessor._INT8_ROWS._replace(work=1))
    model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.Flatten(), nn.Linear(24, 3)).eval()
    data, output = torch.randn(40, 1, 8), tmp_path / "m.onnx"
    outcome = qt.quantize(model, data=data, output=output, plain_rounding=True)
    assert outcome.int8.form == "static"
    assert [len(feed["input"]) for feed in seen] == batches


def test_the_size_advice_points_at_where_the_verdict_turns(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 64)).eval()
    rows = {"data": torch.randn(2048, 256), "eval_data": torch.randn(1024, 256)}

    def at(size):
        options = {"task": "regression", "activations": "float", "epochs": 0, **rows}
        return qt.quantize(model, max_size=int(size), output=tmp_path / f"{size}.onnx", **options)

    estimate = at(130_000).close_bytes
    assert [at(share * estimate).verdict for share in (0.85, 1.15)] == ["degraded", "close"]
