"""A private float32 copy of the user's model, which can be run without touching theirs."""

import copy
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from quantize_tool.capture.holdings import CONTAINERS, closure_of, globals_of, held_by, is_copyable
from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.modules import refuse_torchscript


def other_precisions(model: nn.Module) -> frozenset[torch.dtype]:
    """The floating-point types of the model's parameters, other than float32."""
    found = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return frozenset(found - {torch.float32})


@torch.inference_mode(False)
def private_copy(model: nn.Module, tensors: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A copy whose float32 parameters share the model's memory, so do not write to them.

    `tensors` gives replacements, by the id of the tensor that each replaces.
    """
    refuse_torchscript(model)
    held, widened = held_by(model), other_precisions(model)
    memo: dict[int, Any] = {id(dtype): torch.float32 for dtype in widened} | dict(tensors or {})
    functions = [value for value in held.values() if isinstance(value, FunctionType)]
    for key, value in held.items():
        if isinstance(value, Tensor) and key not in memo and _needs_own_copy(value, widened):
            memo[key] = _copied_tensor(value, widened)
        elif not is_copyable(value):
            memo[key] = value
    for function in functions:
        # A hook goes on writing to the list or dict that it knows, so the copy must read that one.
        seen = (*closure_of(function).values(), *globals_of(function).values())
        memo |= {id(value): value for value in seen if id(value) in held and _is_store(value)}
    rebound = [_Rebound(function, held) for function in functions]
    memo |= {id(found.original): found.function for found in rebound}
    try:
        copied = copy.deepcopy(model, memo)
        for found in rebound:
            found.point_at_copies(memo)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({first_line(error)}). Remove the attribute that "
            "copy.deepcopy refuses."
        ) from error
    for module in copied.modules():
        _finish_lazy(module)
    return copied


def _needs_own_copy(tensor: Tensor, widened: frozenset[torch.dtype]) -> bool:
    """Whether deepcopy would take too much memory, keep an unusable kind of tensor, or refuse."""
    if isinstance(tensor, nn.Parameter) or is_lazy(tensor):
        return True
    return tensor.dtype in widened or tensor.is_inference() or not tensor.is_leaf


def _copied_tensor(tensor: Tensor, widened: frozenset[torch.dtype]) -> Tensor:
    dtype = torch.float32 if tensor.dtype in widened else tensor.dtype
    if is_lazy(tensor):
        lazy: Any = type(tensor)
        return cast(Tensor, lazy(tensor.requires_grad, device=tensor.device, dtype=dtype))
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().to(dtype, copy=True)
    return nn.Parameter(tensor.detach().to(dtype, copy=tensor.is_inference()), tensor.requires_grad)


def _is_store(value: Any) -> bool:
    """Whether it is a container for results, and not for parts of the model."""
    return isinstance(value, CONTAINERS) and not any(
        isinstance(part, nn.Module | nn.Parameter) for part in held_by(value).values()
    )


class _Rebound:
    """A function, such as a hook, that refers to the copy wherever it referred to the model."""

    def __init__(self, original: FunctionType, held: Mapping[int, Any]) -> None:
        def is_part(value: Any) -> bool:
            owner = value.__self__ if isinstance(value, MethodType) else value
            is_object = hasattr(owner, "__dict__") or isinstance(owner, CONTAINERS)
            return id(owner) in held and is_object and not isinstance(owner, type | FunctionType)

        self.original = self.function = original
        self._cells = {n: value for n, value in closure_of(original).items() if is_part(value)}
        self._globals = {
            name: value
            for name, value in globals_of(original).items()
            if isinstance(value, nn.Module) and is_part(value)
        }
        if self._cells or self._globals:
            cells = enumerate(original.__closure__ or ())
            self.function = FunctionType(
                original.__code__,
                dict(original.__globals__) if self._globals else original.__globals__,
                original.__name__,
                original.__defaults__,
                tuple(CellType() if number in self._cells else cell for number, cell in cells),
            )
            self.function.__kwdefaults__ = original.__kwdefaults__
            vars(self.function).update(vars(original))

    def point_at_copies(self, memo: dict[int, Any]) -> None:
        for number, value in self._cells.items():
            (self.function.__closure__ or ())[number].cell_contents = copy.deepcopy(value, memo)
        for name, value in self._globals.items():
            self.function.__globals__[name] = copy.deepcopy(value, memo)


def _finish_lazy(module: Any) -> None:
    """Make a lazy layer with loaded weights an ordinary one, as its first call would."""
    if "_initialize_hook" in vars(module) and not module.has_uninitialized_params():
        for name in ("_initialize_hook", "_load_hook"):
            vars(module).pop(name).remove()
        module.__class__ = module.cls_to_become or type(module)


def lazy_names(model: nn.Module) -> list[str]:
    return [name for name, tensor in named_state(model)[0].items() if is_lazy(tensor)]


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
