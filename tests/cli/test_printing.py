import pytest
import torch


@pytest.mark.parametrize("line", ["inspect odd.pt", "convert odd.pt --plain-rounding --keep x"])
def test_names_from_a_model_cannot_steer_the_terminal(command, line):
    model = torch.nn.Sequential()
    for name in ("first", "\x1b[2J\nVerdict: close", "last"):
        model.add_module(name, torch.nn.Linear(4, 4))
    torch.save(model, "odd.pt")
    ran = command(line)
    assert r"\x1b[2J\nVerdict" in ran.out + ran.err and "\x1b" not in ran.out + ran.err
