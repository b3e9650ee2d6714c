import torch
from torch import nn

import quantize_tool as qt
from tests.conversion_checks import notes, quantized_layers


def test_a_program_saved_in_train_mode_exports_for_inference(tmp_path, path):
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(64, 3)
    )
    x = torch.randn(4, 1, 6, 6)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module()
    code = module.code

    converted = qt.convert(module, (x,))
    assert module.code == code
    assert quantized_layers(converted) == {"0", "4"}
    assert "mode that it was saved in" in notes(converted)
    torch.testing.assert_close(converted.eval()(x[:3]), model.eval()(x[:3]), atol=0.02, rtol=0)
    assert not torch.equal(converted.train()(x), converted(x))
    assert converted.get_buffer("1.running_mean").any()
    qt.export(converted, (x,), path)
    assert b"BatchNormalization" not in path.read_bytes()
