"""Modules that only say how another module is run."""

from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers, in any order."""
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    while isinstance(model, wrappers) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model
