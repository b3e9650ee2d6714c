"""A private copy of the user's model, ready for capture."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from quantize_tool.capture.programs import free_program, is_program
from quantize_tool.schemes.weights import WeightQuantizer
from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.wrappers import unwrapped


@dataclass(frozen=True)
class OwnQuantizer:
    """The quantizer of a `quantize_tool.nn` layer, which the conversion takes over."""

    scheme: str
    quantizer: WeightQuantizer


def copy_model(model: nn.Module, notes: list[str]) -> tuple[nn.Module, dict[str, OwnQuantizer]]:
    """The copy shares tensor memory with the model, but nothing else; do not write to it."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"Cannot convert a {type(model).__name__}. Pass a plain torch.nn.Module.")
    model = unwrapped(model)
    memo: dict[int, object] = {}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InputError(f"The lazy parameter {name} has no value. Run the model once first.")
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise InputError(f"{name} is {parameter.dtype}. Call model.float() first.")
        memo[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
    for module in model.modules():
        # Old-style weight_norm keeps a computed tensor, which deepcopy refuses.
        computed = [v for v in vars(module).values() if isinstance(v, Tensor) and not v.is_leaf]
        memo |= {id(tensor): tensor.detach() for tensor in computed}
    try:
        copied = copy.deepcopy(model, memo)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({first_line(error)}). Remove the attribute that "
            "copy.deepcopy refuses, such as an open file or a lock."
        ) from error
    if is_program(model):
        assert isinstance(copied, fx.GraphModule)
        free_program(copied)
        notes.append("An exported program trains in the mode that it was saved in.")
    own = {}
    for name, module in list(copied.named_modules()):
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.momentum is None:
            module.momentum = 0.1
            notes.append(f"{name} trains with momentum 0.1, as a graph cannot count its batches.")
        if isinstance(module, nn.Embedding) and module.max_norm is not None:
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


def named_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each parameter and buffer under its first name, and that name for all of its names."""
    first_names: dict[int, str] = {}
    state: dict[str, Tensor] = {}
    aliases = {}
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        aliases[name] = first_names.setdefault(id(tensor), name)
        state[aliases[name]] = tensor
    return state, aliases
