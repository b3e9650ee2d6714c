"""Programs saved by `torch.export.save` (.pt2)."""

from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from quantize_tool.inputs.messages import explained, trust_fix
from quantize_tool.inputs.models.source import LoadedModel
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError


def load_program(path: Path, *, trust: bool) -> LoadedModel:
    if not trust:
        raise InputError(f"{path} is a .pt2 program, and loading one can run code. {trust_fix()}")
    fix = f"Export it again on the CPU with torch {torch.__version__}, or pass the model itself."
    with explained(f"Cannot load the program in {path}", fix), path.open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), "cpu")
        module = program.module()
    for name, weight in module.named_parameters():
        if weight.is_floating_point() and weight.dtype != torch.float32:
            raise InputError(
                f"{name} in {path} is {weight.dtype}, and a program's types are fixed. Export "
                "model.float() instead."
            )
    return LoadedModel(module, example=_example(program), is_program=True)


def _example(program: ExportedProgram) -> Batch | None:
    args, kwargs = program.example_inputs or ((), {})
    values = [*args, *kwargs.values()]
    if values and all(isinstance(value, Tensor) for value in values):
        return Batch(tuple(args), dict(kwargs))
    return None
