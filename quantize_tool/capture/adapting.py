"""Change the layers of a private copy into forms that a graph can hold."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from quantize_tool.capture.copying import lazy_names, private_copy
from quantize_tool.capture.dynamic import outputs_match
from quantize_tool.capture.packed_sequences import accept_padded_packs
from quantize_tool.capture.programs import free_program, is_program
from quantize_tool.capture.refusals import refuse_detector
from quantize_tool.schemes.weights import WeightQuantizer
from quantize_tool.support.errors import InputError

_NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


@dataclass(frozen=True)
class OwnQuantizer:
    """The quantizer of a `quantize_tool.nn` layer, which the conversion takes over."""

    scheme: str
    quantizer: WeightQuantizer


def runnable_copy(model: nn.Module) -> nn.Module:
    """A private copy that computes what the model does, when a `CallSignature` calls it."""
    if lazy := lazy_names(model):
        raise InputError(
            f"The lazy parameter {lazy[0]} has no value. Run the model once or load its trained "
            "weights first; if forward never calls that layer, delete it."
        )
    copied = private_copy(model)
    for module in copied.modules():
        accept_padded_packs(module)
    return copied


def adapted_copy(model: nn.Module, notes: list[str]) -> tuple[nn.Module, dict[str, OwnQuantizer]]:
    """The copy to capture, and the quantizers taken out of it, by the name of their weight."""
    copied = runnable_copy(model)
    if is_program(model):
        assert isinstance(copied, fx.GraphModule)
        free_program(copied)
        notes.append("An exported program trains in the mode that it was saved in.")
    own = {}
    for name, module in list(copied.named_modules()):
        refuse_detector(module)
        _adapt_norm(name, module, notes)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            module.weight.data = module.weight.data.renorm(module.norm_type, 0, module.max_norm)
            module.max_norm = None
            notes.append(f"The max_norm of {name} is applied once, and not again in training.")
        if getattr(getattr(module, "config", None), "use_cache", False):
            vars(module)["config"].use_cache = False
            notes.append("The key-value cache is switched off: the file takes whole sequences.")
        if isinstance(quantizer := getattr(module, "weight_quantizer", None), WeightQuantizer):
            quantizer = copy.deepcopy(quantizer)
            quantizer.stop_tracking(module.get_parameter("weight").detach().flatten(1))
            own[f"{name}.weight".lstrip(".")] = OwnQuantizer(str(module.scheme), quantizer)
            module.weight_quantizer = nn.Identity()
    return copied, own


def _adapt_norm(name: str, module: Any, notes: list[str]) -> None:
    if isinstance(module, _BatchNorm) and module.momentum is None:
        module.momentum = 0.1
        notes.append(f"{name} trains with momentum 0.1, as a graph cannot count its batches.")
    if type(module).forward is nn.SyncBatchNorm.forward:
        vars(module).update(forward=partial(_BatchNorm.forward, module), process_group=None)
        notes.append("SyncBatchNorm trains as BatchNorm does, on each process's own batch.")
    elif "FrozenBatchNorm" in type(module).__name__ and _is_plain_frozen_norm(module):
        # As the operator and not its formula, it is corrected by calibration like any BatchNorm.
        vars(module)["forward"] = partial(_frozen_norm, module)


def _frozen_norm(module: Any, x: Tensor) -> Tensor:
    mean, variance, weight, bias = (getattr(module, name) for name in _NORM_TENSORS)
    return functional.batch_norm(x, mean, variance, weight, bias, eps=getattr(module, "eps", 1e-5))


@torch.no_grad()
def _is_plain_frozen_norm(module: Any) -> bool:
    """Whether it is BatchNorm alone: each library writes its own, and some add an activation."""
    try:
        channels = len(module.running_mean)
        x = torch.linspace(-9, 9, 4, device=module.running_mean.device).view(1, 1, 2, 2)
        x = x.repeat(1, channels, 1, 1)
        return outputs_match([_frozen_norm(module, x)], [module.forward(x)])
    except (AttributeError, TypeError, RuntimeError, ValueError, AssertionError):
        return False
