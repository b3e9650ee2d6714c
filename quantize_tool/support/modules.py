"""Small things done to any of the user's modules: unwrap it, vet it, hold it in eval mode."""

import contextlib
from collections.abc import Iterator

from torch import jit, nn

from quantize_tool.support.errors import InputError


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers, in any order."""
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    while isinstance(model, wrappers) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


def refuse_torchscript(model: nn.Module) -> None:
    for name, part in model.named_modules():
        if isinstance(part, jit.ScriptModule):
            raise InputError(
                f"{f'The layer {name}' if name else 'The model'} is TorchScript, whose layers "
                "cannot be replaced. Build it from its Python class, without torch.jit.script or "
                "trace, and give that the weights with load_state_dict(scripted.state_dict())."
            )


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for the block; each submodule then gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
