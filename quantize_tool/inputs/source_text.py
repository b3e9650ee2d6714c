"""What a Python file defines, found by reading it. Nothing here imports or runs the file."""

import ast
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

from quantize_tool.inputs.user_code import import_root
from quantize_tool.support.errors import InputError

#: Whatever is built from these counts as a model, without a look at their source.
_MODEL_LIBRARIES = ("torch.nn", "torchvision.models", "timm", "transformers", "quantize_tool.nn")
_Function = ast.FunctionDef | ast.Lambda


def defines_subclass(file: Path, name: str) -> bool:
    return any(
        isinstance(node, ast.ClassDef) and node.name == name and node.bases
        for node in _in_scope(_parse(file))
    )


def defines_model(file: Path, name: str) -> bool:
    """Whether `name` is a function or a variable of the file whose value is built from layers."""
    return any(
        _Reader().is_model(file, (_parse(file),), value)
        for node in _in_scope(_parse(file))
        for value in _values_bound(node, name)
    )


def module_file(parts: Iterable[str], roots: Iterable[Path]) -> Path | None:
    """The source of the module with this dotted name, under the first root that has it."""
    stems = [root.joinpath(*parts) for root in roots]
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py"))
    return next((file for file in files if file.is_file()), None)


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"The saved model needs {file}, which cannot be read: {error}.") from error


def _in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a module or function, without the insides of its classes and functions."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, ast.ClassDef | ast.AsyncFunctionDef | _Function):
            yield from _in_scope(node)


def _values_bound(node: ast.AST, name: str) -> list[ast.AST]:
    """What a definition or an assignment gives to `name`."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node] if node.name == name else []
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if any(isinstance(target, ast.Name) and target.id == name for target in targets):
            return [node.value]
    return []


class _Reader:
    """Follows a value back through names, calls and imports, to see if it starts at a layer."""

    def __init__(self) -> None:
        self._followed: set[tuple[Path, int, tuple[str, ...]]] = set()

    def is_model(self, file: Path, scopes: tuple[ast.AST, ...], node: ast.AST) -> bool:
        sources: list[ast.AST] = []
        match node:
            case ast.Name() | ast.Attribute() if parts := _dotted(node):
                return self._names_model(file, scopes, parts)
            case ast.FunctionDef():
                scopes = (node, *scopes)
                returns = (step for step in _in_scope(node) if isinstance(step, ast.Return))
                sources = [step.value for step in returns if step.value]
            case (
                ast.Call(func=source)
                | ast.Attribute(value=source)
                | ast.Subscript(value=source)
                | ast.Lambda(body=source)
            ):
                sources = [source]
            case ast.ClassDef(bases=several) | ast.Dict(values=several):
                sources = list(several)
            case ast.IfExp():
                sources = [node.body, node.orelse]
        return any(self.is_model(file, scopes, source) for source in sources)

    def _names_model(self, file: Path, scopes: tuple[ast.AST, ...], parts: list[str]) -> bool:
        key = (file, getattr(scopes[0], "lineno", 0), tuple(parts))
        if key in self._followed:
            return False
        self._followed.add(key)
        return any(
            any(self.is_model(file, scopes[depth:], v) for v in _values_bound(node, parts[0]))
            or any(self._imports_model(*found) for found in _imported(file, node, parts))
            for depth, scope in enumerate(scopes)
            for node in _in_scope(scope)
        )

    def _imports_model(self, parts: list[str], roots: list[Path]) -> bool:
        if _is_in_library(parts):
            return True
        if parts[0] == "torch" or parts[0] in sys.stdlib_module_names:
            return False
        for split in reversed(range(len(parts))):
            if file := module_file(parts[:split], roots):
                return self._names_model(file, (_parse(file),), parts[split:])
        return False


def _is_in_library(parts: list[str]) -> bool:
    return any(f"{'.'.join(parts)}.".startswith(f"{known}.") for known in _MODEL_LIBRARIES)


def _star_gives(package: list[str], name: str) -> bool:
    """Whether `import *` may give the name. Only a library is asked; other source is read later."""
    return not _is_in_library(package) or hasattr(import_module(".".join(package)), name)


def _dotted(node: ast.AST) -> list[str] | None:
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and [*owner, node.attr]
    return [node.id] if isinstance(node, ast.Name) else None


def _imported(
    file: Path, node: ast.AST, parts: list[str]
) -> Iterator[tuple[list[str], list[Path]]]:
    """The full name that an import statement gives to `parts`, and the folders to look in."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    roots = [*map(Path, sys.path), Path(), import_root(file.absolute())]
    package = []
    if isinstance(node, ast.ImportFrom):
        package = node.module.split(".") if node.module else []
        roots = list(file.absolute().parents[node.level - 1 : node.level]) or roots
    for alias in node.names:
        if alias.asname == parts[0]:
            yield [*package, *alias.name.split("."), *parts[1:]], roots
        elif (alias.asname is None and alias.name.partition(".")[0] == parts[0]) or (
            alias.name == "*" and _star_gives(package, parts[0])
        ):
            yield [*package, *parts], roots
