"""Compare a hand-written backward pass with a reference."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from quantize_tool.capture.refusals import NEW_STYLE, is_old_style_call
from quantize_tool.capture.structure import tensors_in
from quantize_tool.schemes.estimators import SURROGATES, check_estimator
from quantize_tool.support.errors import InputError, first_line
from quantize_tool.support.seeding import forked_generators, seed_torch

_TOLERANCE = 1e-2
_STEP = 1e-3
#: Finite differences take two runs for each element, so large tensors are sampled.
_MOST_ELEMENTS = 256
Tensors = Mapping[str, Tensor]
#: All of the outputs in one vector, from the tensors by name.
Flat = Callable[[Tensors], Tensor]


@dataclass(frozen=True)
class GradientReport:
    """Findings by input or parameter name. It is true only if every gradient is known correct."""

    correct: tuple[str, ...]
    wrong: dict[str, str]
    unchecked: dict[str, str]

    def __bool__(self) -> bool:
        return not self.wrong and not self.unchecked

    def __str__(self) -> str:
        lines = [f"{name}: WRONG. {why}" for name, why in self.wrong.items()]
        lines += [f"{name}: not checked. {why}" for name, why in self.unchecked.items()]
        return "\n".join([*lines, *(f"{name}: correct" for name in self.correct)])


def check_gradients(
    function: Any, *inputs: Any, surrogate: str | Callable[..., Any] | None = None
) -> GradientReport:
    """Say which gradients of an autograd.Function class, a module or a callable are wrong.

    Every floating-point input and trainable parameter is checked. If some inputs have
    `requires_grad`, the others count as constants. Nothing that is passed in changes.

    Args:
        function: What to check.
        inputs: Its arguments. Let them cover each region of the function, such as |x| > 1.
        surrogate: The reference: "identity", "clipped" or "bireal" of the first input, or a
            callable of the same inputs, followed for a module by its parameters. By default the
            reference is finite differences of the function itself.

    Example:
        >>> bool(qt.check_gradients(qt.nn.Sign(), x[:4], surrogate="clipped"))
        True
    """
    names = _input_names(function, len(inputs))
    arguments = dict(zip(names, inputs, strict=True))
    parameters = dict(function.named_parameters()) if isinstance(function, nn.Module) else {}
    floats = {n: x for n, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}
    checked = {n: x for n, x in floats.items() if x.requires_grad} or floats
    checked = checked | {name: p for name, p in parameters.items() if p.requires_grad}
    if not checked:
        raise InputError("There is no gradient to check. Pass floating-point tensors as inputs.")

    def run(tensors: Tensors) -> Tensor:
        return _flatten(_call(function, arguments, tensors))

    def run_surrogate(tensors: Tensors) -> Tensor:
        values = [tensors.get(name, x) for name, x in (arguments | parameters).items()]
        if isinstance(surrogate, str):
            return _flatten(SURROGATES[check_estimator(surrogate)](values[0]))
        assert surrogate is not None
        return _flatten(surrogate(*values))

    with forked_generators():
        return _compare(run, run_surrogate if surrogate else None, checked)


def _is_function(function: Any) -> bool:
    return isinstance(function, type) and issubclass(function, torch.autograd.Function)


def _input_names(function: Any, count: int) -> list[str]:
    if isinstance(function, torch.autograd.Function):
        raise InputError(f"Pass the class {type(function).__name__}, not an instance. {NEW_STYLE}")
    takes_context = False
    if _is_function(function):
        for method in ("forward", "backward"):
            if inspect.isfunction(inspect.getattr_static(function, method)):
                raise InputError(f"{function.__name__}.{method} is not static. {NEW_STYLE}")
        takes_context = function.setup_context is torch.autograd.Function.setup_context
    try:
        listed = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [p.name for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD][takes_context:]
    except (TypeError, ValueError):  # Built-in functions have no signature.
        names = []
    return [names[index] if index < len(names) else f"input {index}" for index in range(count)]


def _in_double(x: Tensor) -> Tensor:
    """Apple's GPUs have no float64, so their tensors go to the CPU."""
    x = x.cpu() if x.is_mps else x
    return x.double() if x.is_floating_point() else x


def _call(function: Any, arguments: Mapping[str, Any], tensors: Tensors) -> Any:
    """Run on copies, all in the type of `tensors`, and with the same random numbers each time."""
    seed_torch(0)
    is_double = all(tensor.dtype == torch.float64 for tensor in tensors.values())

    def copied(named: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: tensors.get(name, value) for name, value in named.items()}
        return found | {
            name: _in_double(x).clone() if is_double else x.clone()
            for name, x in found.items()
            if isinstance(x, Tensor)
        }

    args = tuple(copied(arguments).values())
    if isinstance(function, nn.Module):
        state = dict(function.named_parameters()) | dict(function.named_buffers())
        return functional_call(function, copied(state), args)
    return function.apply(*args) if _is_function(function) else function(*args)


def _flatten(result: Any) -> Tensor:
    return torch.cat([x.flatten() for x in tensors_in(result) if x.is_floating_point()])


def _gradients(run: Flat, tensors: Tensors, upstream: Tensor) -> dict[str, Tensor]:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    with torch.enable_grad():
        output = run(leaves)
    if not output.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    found = torch.autograd.grad(
        output, list(leaves.values()), upstream.to(output, copy=True), materialize_grads=True
    )
    return dict(zip(leaves, found, strict=True))


@torch.no_grad()
def _finite_differences(run: Flat, tensors: Tensors, name: str, upstream: Tensor) -> Tensor:
    """NaN for the elements that are not sampled, or that lie at a jump or a kink."""
    exact = {key: _in_double(tensor.detach()) for key, tensor in tensors.items()}
    values, centre = exact[name].flatten(), run(exact)
    step = _STEP * (float(values.square().mean().sqrt()) or 1)

    def slope(index: int, distance: float) -> float:
        moved = values.clone()
        moved[index] += distance
        change = run(exact | {name: moved.reshape(exact[name].shape)}) - centre
        return float((change * upstream.to(change.device)).sum()) / distance

    slopes = torch.full_like(values, torch.nan)
    for index in torch.randperm(len(values))[:_MOST_ELEMENTS].tolist():
        right, left = slope(index, step), slope(index, -step)
        if abs(right - left) <= _TOLERANCE * (abs(right) + abs(left)):
            slopes[index] = (right + left) / 2
    return slopes.reshape(exact[name].shape)


def _mismatch(found: Tensor, expected: Tensor) -> str:
    found, expected = found.cpu(), expected.cpu()
    known = ~expected.isnan()
    gap = torch.where(known, (found - expected).abs().nan_to_num(torch.inf), 0)
    if gap.max() <= _TOLERANCE * expected[known].abs().max():
        return ""
    if torch.allclose(-found[known].double(), expected[known].double(), rtol=_TOLERANCE, atol=1e-6):
        return "It has the opposite sign of the reference."
    index = tuple(int(i) for i in torch.unravel_index(gap.argmax(), gap.shape))
    return f"At {list(index)} it is {found[index]:.4g}, but the reference is {expected[index]:.4g}."


def _compare(run: Flat, run_surrogate: Flat | None, tensors: Tensors) -> GradientReport:
    try:
        with torch.no_grad():
            output = run(tensors)
        # Well beyond 1, so that a clamp on the gradient shows.
        upstream = 3 * torch.randn(len(output), generator=torch.Generator().manual_seed(1))
        upstream = upstream.to(output)
        found = _gradients(run, tensors, upstream)
        scaled = _gradients(run, tensors, upstream / -4)
    except (RuntimeError, TypeError, ValueError) as error:
        fix = NEW_STYLE if is_old_style_call(error) else "Correct it, or the inputs."
        raise InputError(f"The function does not run: {first_line(error)} {fix}") from error
    try:
        expected = (
            _gradients(run_surrogate, tensors, upstream)
            if run_surrogate
            else {name: _finite_differences(run, tensors, name, upstream) for name in tensors}
        )
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The reference does not run: {first_line(error)} Finite differences need a function "
            "that works in float64; a surrogate takes the inputs, then a module's parameters."
        ) from error
    wrong, unchecked = {}, {}
    for name, gradient in found.items():
        is_flat = not expected[name].nan_to_num().any()
        if not gradient.isfinite().all():
            wrong[name] = "It is not finite."
        elif _mismatch(-4 * scaled[name], gradient):
            wrong[name] = (
                "It is not proportional to the incoming gradient. Multiply that by a factor "
                "computed from the input; do not clamp it or leave it out."
            )
        elif is_flat and not run_surrogate and gradient.any():
            unchecked[name] = "The function is flat in it. Name a surrogate to compare with."
        elif is_flat and not run_surrogate:
            wrong[name] = "It is zero everywhere, so nothing before it can learn."
        elif difference := _mismatch(gradient, expected[name]):
            wrong[name] = difference
    correct = tuple(name for name in found if name not in wrong and name not in unchecked)
    return GradientReport(correct, wrong, unchecked)
