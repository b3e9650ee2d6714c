"""Steps on complex tensors that the PyTorch exporter lacks, in real and imaginary parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_Parts = tuple[Any, Any]


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex())


def _parts(value: Any) -> _Parts:
    if isinstance(value, Tensor) and value.is_complex():
        pairs = torch.view_as_real(value.resolve_conj())
        return pairs[..., 0], pairs[..., 1]
    return (value, 0.0) if isinstance(value, Tensor) else (value.real, value.imag)


def _product(left: _Parts, right: _Parts) -> _Parts:
    (a, b), (c, d) = left, right
    return a * c - b * d, a * d + b * c


def _quotient(left: _Parts, right: _Parts) -> _Parts:
    c, d = right
    return _product(left, (c / (c * c + d * d), -d / (c * c + d * d)))


def _exponential(z: _Parts) -> _Parts:
    return z[0].exp() * z[1].cos(), z[0].exp() * z[1].sin()


def _by_formula(formula: Callable[..., _Parts], *operands: Any) -> Any:
    if not any(map(_is_complex, operands)):
        return NotImplemented
    return torch.complex(*formula(*map(_parts, operands)))


def _on_each_part(operator: Any, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a step that only moves values."""
    if not z.is_complex():
        return NotImplemented
    return torch.complex(*(operator(part, *args, **kwargs) for part in _parts(z)))


_FORMULAS: dict[Any, Callable[..., _Parts]] = {
    aten.mul.Tensor: _product,
    aten.mul.Scalar: _product,
    aten.div.Tensor: _quotient,
    aten.div.Scalar: _quotient,
    aten.exp.default: _exponential,
}
_MOVES = [aten.select.int, aten.unsqueeze.default, aten.expand.default, aten.repeat.default]
_MOVES += [aten.reshape.default, aten.flatten.using_ints, aten.narrow.default, aten.pad.default]
_MOVES += [aten.index_select.default, aten.contiguous.default]
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{operator: partial(_by_formula, formula) for operator, formula in _FORMULAS.items()},
    **{operator: partial(_on_each_part, operator) for operator in _MOVES},
}


def with_complex_steps_split(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    if not any(_is_complex(node.meta.get("val")) for node in program.graph.nodes):
        return program
    split: torch.export.ExportedProgram = program.run_decompositions(_DECOMPOSITIONS)
    return split
