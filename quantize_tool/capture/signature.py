"""How a model is called: which arguments are tensors, and which are fixed."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.capture.structure import fill_tensors, map_leaves, take_tensors
from quantize_tool.capture.substitutes import Substitutes
from quantize_tool.support.batches import Batch
from quantize_tool.support.errors import InputError

#: Tensors by input name, in the order of the model's inputs.
Feed = dict[str, Tensor]
_ANSWER_SPAN = ("start_positions", "end_positions")


class Bound(dict[str, Any]):
    """Arguments already matched to their names, `*args` included, as a checkpoint stores them."""


def split_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments from a tensor, a tuple or a dict."""
    if isinstance(example, Batch):
        return example.args, dict(example.kwargs)
    if isinstance(example, Tensor):
        return (example,), {}
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list):
        return tuple(example), {}
    raise InputError(
        f"Example inputs of type {type(example).__name__} cannot be used. Pass a tuple of "
        "tensors, or a dict named after the forward arguments."
    )


def _leaves(value: Any) -> dict[str, Any]:
    """A structure's contents by path, so that a list equals a tuple."""
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, value)
    return found


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


class CallSignature:
    """One way of calling a model. Arguments other than tensors are fixed at the example's."""

    def __init__(
        self, model: nn.Module, example: Any, widened: frozenset[torch.dtype] = frozenset()
    ) -> None:
        """`widened` are the types of the user's model that are float32 in its copy."""
        # Without annotations, which may not survive pickling.
        parameters = inspect.signature(model.forward).parameters.values()
        self.forward = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        self.widened = widened
        named = example if isinstance(example, Bound) else self.bind(*self._split(example))
        self.arguments, tensors = take_tensors(named, "input")
        self.names = tuple(tensors)
        if not tensors:
            raise InputError("The example inputs hold no tensor. Pass what forward takes.")

    @property
    def label_names(self) -> list[str]:
        """Forward's arguments for labels, as Hugging Face names them, that this call leaves out."""
        unused = (name for name in self.forward.parameters if self.arguments.get(name) is None)
        return [name for name in unused if "label" in name or name in _ANSWER_SPAN]

    def _split(self, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Forward's arguments. A list or dict that cannot be those is its one argument."""
        args, kwargs = split_example(example)
        required = [p.name for p in self.forward.parameters.values() if _is_required(p)]
        if len(required) == 1 and len(args) != 1 and required[0] not in kwargs:
            try:
                self.forward.bind(*args, **kwargs)
            except TypeError:
                if args or not kwargs.keys() & self.forward.parameters.keys():
                    return (list(args) or kwargs,), {}
        return args, kwargs

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments by name, without those left at their default."""
        try:
            bound = self.forward.bind(*args, **kwargs).arguments
        except TypeError as error:
            names = ", ".join(self.forward.parameters)
            raise InputError(
                f"The inputs do not fit forward({names}): {error}. Name them after its arguments."
            ) from error
        named: dict[str, Any] = {}
        for name, value in bound.items():
            parameter = self.forward.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                named |= dict(sorted(value.items()))
            elif value is not parameter.default:
                named[name] = value
        return named

    def tensors(self, example: Any) -> Feed:
        """The example's own tensors. Those of nested arguments may also come as a flat list."""
        if isinstance(example, Bound):
            return take_tensors(example, "input")[1]
        args, kwargs = split_example(example)
        is_nested = not set(self.names) <= self.arguments.keys()
        is_flat = all(isinstance(x, Tensor) for x in args) and len(args) == len(self.names)
        if is_nested and is_flat and not kwargs:
            return dict(zip(self.names, args, strict=True))
        return self.feed_of_arguments(self.bind(*self._split(example)), fixed_may_be_absent=True)

    def feed(self, example: Any) -> Feed:
        tensors = self.tensors(example).items()
        return {name: x.float() if x.dtype in self.widened else x for name, x in tensors}

    def feed_of_arguments(
        self, named: Mapping[str, Any], fixed_may_be_absent: bool = False
    ) -> Feed:
        arguments, tensors = take_tensors(named, "input")
        if tuple(tensors) != self.names:
            raise InputError(
                f"The model was converted for the inputs ({', '.join(self.names)}) but got "
                f"({', '.join(tensors)}). Convert it with an example of this call."
            )
        for name in arguments.keys() | self.arguments.keys():
            given, fixed = arguments.get(name), self.arguments.get(name)
            if given is None and fixed_may_be_absent:
                continue
            if name not in self.arguments and name in self.forward.parameters:
                fixed = self.forward.parameters[name].default
            if _leaves(given) != _leaves(fixed):
                raise InputError(
                    f"The model was converted with {name}={self.arguments.get(name, 'its default')}"
                    ", which cannot change. Convert it with an example of this call."
                )
        return tensors

    def call(
        self, model: nn.Module, feed: Mapping[str, Tensor], substitutes: Substitutes | None = None
    ) -> Any:
        """The result of a model from `runnable_copy`."""
        named = fill_tensors(self.arguments, feed)
        args: list[Any] = []
        for name, parameter in self.forward.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += named.pop(name, ())
            elif name in named and parameter.kind is not parameter.KEYWORD_ONLY:
                args.append(named.pop(name))
            else:
                break
        with substitutes or Substitutes(self.widened):
            return model(*args, **named)


def resize(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cut the axis to `size`, or repeat it until it is that long."""
    index = torch.arange(size, device=tensor.device) % tensor.shape[axis]
    return tensor.index_select(axis, index)
