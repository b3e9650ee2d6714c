"""What a trace took for granted about its input sizes. Its graph may be wrong elsewhere."""

import contextlib
import linecache
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from quantize_tool.capture.refusals import is_machinery
from quantize_tool.capture.signature import Feed

#: An input's name, and the number of one of its axes.
Axis = tuple[str, int]


@dataclass(frozen=True)
class Condition:
    formula: Any
    #: The axis that each of the formula's symbols stands for, and its size in the example.
    symbols: Mapping[Any, tuple[Axis, int]]
    #: The line of the model that branches on it. None for an assumption of torch's own.
    branch: str | None

    @property
    def axes(self) -> set[Axis]:
        return {axis for axis, _ in self.symbols.values()}

    @property
    def constants(self) -> set[int]:
        return {abs(int(number)) for number in self.formula.atoms(sympy.Integer)} - {0}

    @property
    def is_about_broadcasting(self) -> bool:
        """Whether it is only torch's note that a size on the way is not 1."""
        return self.branch is None and isinstance(self.formula, sympy.Ne)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        compiled: Callable[..., Any] = sympy.lambdify(
            list(self.symbols), self.formula, [dict(SYMPY_INTERP)], PythonPrinter()
        )
        return compiled

    def holds(self, axes: Collection[Axis], size: int) -> bool:
        """Whether it is true with these axes at `size`, and the others as in the example."""
        try:
            return bool(
                self._function(*(size if a in axes else n for a, n in self.symbols.values()))
            )
        except (ArithmeticError, ValueError):
            return False


@dataclass
class Recorder:
    """Watches one trace. Where the model asks for one of `reversed`, it gets the other answer."""

    reversed: Collection[Any] = ()
    _symbols: dict[Any, tuple[Axis, int]] = field(default_factory=dict)
    _formulas: dict[Any, str | None] = field(default_factory=dict)

    @contextlib.contextmanager
    def __call__(self, feed: Feed) -> Iterator[None]:
        sizes: dict[Axis, Any] = {
            (name, axis): size for name, x in feed.items() for axis, size in enumerate(x.shape)
        }
        nodes: dict[Axis, Any] = {a: n.node for a, n in sizes.items() if not isinstance(n, int)}
        self._symbols = {node.expr: (axis, int(node.hint)) for axis, node in nodes.items()}
        plain = torch.SymBool.__bool__

        def decide(question: Any) -> bool:
            caller: Any = sys._getframe(1)
            while caller.f_code.co_filename == torch.__file__:  # As in `if size % 8:`.
                caller = caller.f_back
            file, formula = caller.f_code.co_filename, question.node.expr
            if is_machinery(file) or question.node.hint is None:
                return plain(question)
            answer = bool(question.node.hint)
            taken = formula if answer else sympy.Not(formula)
            line = linecache.getline(file, caller.f_lineno).strip()
            if taken not in self.reversed:
                self._formulas[taken] = line
                return plain(question)
            self._formulas |= {taken: None, sympy.Not(taken): line}
            return not answer

        with mock.patch.object(torch.SymBool, "__bool__", decide):
            yield
        for node in list(nodes.values())[:1]:
            self._formulas = {guard.expr: None for guard in node.shape_env.guards} | self._formulas

    def conditions(self) -> list[Condition]:
        return [
            Condition(formula, {s: self._symbols[s] for s in formula.free_symbols}, branch)
            for formula, branch in self._formulas.items()
            if formula.free_symbols and formula.free_symbols <= self._symbols.keys()
        ]
