"""The converted model: the user's tensors, quantizers, and a graph for each mode."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.capture.capture import Capture, capture
from quantize_tool.capture.interface import ModelInterface
from quantize_tool.capture.modes import Mode
from quantize_tool.capture.signature import Bound, Feed
from quantize_tool.capture.site import Site
from quantize_tool.capture.structure import fill_tensors
from quantize_tool.graph.arithmetic import Arithmetic, calls_on_bytes
from quantize_tool.graph.integer_inputs import largest_code
from quantize_tool.graph.plan import Plan
from quantize_tool.graph.rewrite import Rewritten, rewrite
from quantize_tool.schemes import presets
from quantize_tool.schemes.activations import InputLayout, InputQuantizer
from quantize_tool.schemes.byte_grids import ByteQuantizer
from quantize_tool.schemes.weights import Int8Weights, WeightQuantizer
from quantize_tool.schemes.whole_sums import WholeSum
from quantize_tool.support.errors import InputError


def _key(name: str) -> str:
    """The name as a key of a ModuleDict, which may hold no dot and be none of its attributes."""
    return "/" + name.replace(".", "/")


@dataclass(frozen=True)
class _Route:
    """The graphs for one way of calling the model."""

    capture: Capture
    eval_graph: Rewritten
    train_graph: Rewritten
    #: Those of the graphs' constants that the model does not hold.
    constants: Mapping[str, Tensor]

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        try:
            self.capture.interface.check_feed(
                feed := self.capture.interface.signature.feed_of_arguments(arguments)
            )
        except InputError:
            return False
        # Labels of another type mean another loss.
        specs = self.capture.interface.inputs
        return all(feed[s.name].is_floating_point() == ("float" in s.dtype) for s in specs)


class Quantization(nn.Module):
    """All that conversion adds to a model, under one name so that none clashes with the user's."""

    #: Set once data has shaped the latent weights, so that a second run does not start over.
    calibrated: Tensor

    def __init__(self, captured: Capture, plan: Plan, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.capture, self.plan, self.arithmetic = captured, dict(plan), arithmetic
        self.on_bytes = calls_on_bytes(captured.sites, plan, arithmetic)
        #: JSON-able facts for the checkpoint and the ONNX file, such as class names.
        self.metadata: dict[str, Any] = {}
        #: Ranges of layers' outputs, and the checksum of the state that gave them. Use them through
        #: `graph.kept_ranges`.
        self.output_ranges: tuple[dict[str, tuple[float, float]], int] = {}, 0
        self.register_buffer("calibrated", torch.tensor(False))
        self.weights, self.inputs = nn.ModuleDict(), nn.ModuleDict()
        #: The names of the quantizers in `inputs`: calls, and the roundings of their results.
        self.quantized_inputs: list[str] = []
        self.quantized_sites = [n for n, choice in plan.items() if choice.scheme != presets.FLOAT]
        for name in self.quantized_sites:
            site, choice = captured.sites[name], plan[name]
            quantizer = presets.weight_quantizer(choice.scheme, site.channels)
            is_on_bytes = not self.on_bytes.keys().isdisjoint(site.input_layouts)
            if isinstance(quantizer, Int8Weights) and is_on_bytes and not site.is_fixed:
                quantizer.top = largest_code(site, choice)
            self.weights[_key(name)] = quantizer
            if choice.activations != presets.FLOAT:
                for call, layout in site.input_layouts.items():
                    if call not in self.on_bytes:
                        self._add_input(call, presets.input_quantizer(choice.activations, layout))
        self.eval_graph, self.train_graph = self.rewritten(captured, None)
        for name, grid in self.eval_graph.roundings.grids.items():
            self._add_input(
                name, ByteQuantizer(InputLayout(grid.channels, 1), grid.kind, grid.bounds)
            )
        sums = self.eval_graph.roundings.sums
        self.sums = nn.ModuleDict({_key(call): WholeSum(sums[call].channels) for call in sums})
        #: For calls that bring labels, made when the first one comes.
        self.labelled_routes: list[_Route] = []

    def _add_input(self, name: str, quantizer: InputQuantizer) -> None:
        self.inputs[_key(name)] = quantizer
        self.quantized_inputs.append(name)

    @property
    def interface(self) -> ModelInterface:
        return self.capture.interface

    @property
    def sites(self) -> Mapping[str, Site]:
        """Every weight that could be quantized, by its layer's name."""
        return self.capture.sites

    @property
    def modes_agree(self) -> bool:
        """Whether train mode differs from eval mode only by dropout and batch statistics."""
        return self.capture.modes_agree

    def was_trained_quantized(self, site: str) -> bool:
        return self.sites[site].parameter in self.capture.own_quantizers

    def rewritten(self, captured: Capture, like: Rewritten | None) -> tuple[Rewritten, Rewritten]:
        """The capture's eval and train graphs, routed through these quantizers."""
        quantizers = ((call, self.input_quantizer(call)) for call in self.quantized_inputs)
        inputs = {call: found for call, found in quantizers if not isinstance(found, ByteQuantizer)}
        common = self.capture.sites, set(self.quantized_sites), inputs, self.on_bytes
        rounds_shortcuts = self.arithmetic != Arithmetic.INPUTS
        evaluation = rewrite(captured.evaluation.trace, *common, rounds_shortcuts, like)
        if captured.training is captured.evaluation:
            return evaluation, evaluation
        return evaluation, rewrite(
            captured.training.trace, *common, rounds_shortcuts, like or evaluation
        )

    def weight_quantizer(self, site: str) -> WeightQuantizer:
        quantizer = self.weights[_key(site)]
        assert isinstance(quantizer, WeightQuantizer)
        return quantizer

    def input_quantizer(self, call: str) -> InputQuantizer:
        quantizer = self.inputs[_key(call)]
        assert isinstance(quantizer, InputQuantizer)
        return quantizer

    def whole_sum(self, call: str) -> WholeSum:
        module = self.sums[_key(call)]
        assert isinstance(module, WholeSum)
        return module

    def replace_quantizer(self, old: nn.Module, new: nn.Module) -> None:
        for holder in (self.weights, self.inputs):
            holder.update({key: new for key, quantizer in holder.items() if quantizer is old})

    def quantize_weight(self, name: str, weight: Tensor) -> Tensor:
        site = self.capture.sites[name]
        return site.from_rows(self.weight_quantizer(name)(site.as_rows(weight)))


class _Forward:
    """`forward`, with the original's signature, by which trainers choose the columns to pass."""

    def __get__(self, model: "QuantizedModel | None", owner: type) -> Any:
        def forward(self: QuantizedModel, /, *args: Any, labels: Any = ..., **kwargs: Any) -> Any:
            return _call(self, args, kwargs if labels is ... else kwargs | {"labels": labels})

        if model is None:
            return forward
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        original = model.quantization.interface.signature.forward.parameters.values()
        vars(forward)["__signature__"] = inspect.Signature([first, *original])
        return MethodType(forward, model)


class QuantizedModel(nn.Module):
    """A model with straight-through quantizers. Call it and train it like the original.

    Parameters and buffers keep their names; a tied tensor appears once, under its first name.
    If the original takes `labels` and returns a loss, so does this. `convert` and `load` make one.

    Example:
        >>> qmodel(x).square().mean().backward()
        >>> qmodel.get_parameter("2.weight").grad.shape
        torch.Size([64, 64])
    """

    forward = _Forward()
    #: Hugging Face's Trainer would otherwise pass a count of labels, which no graph takes.
    accepts_loss_kwargs = False

    def __init__(
        self,
        captured: Capture,
        state: Mapping[str, Tensor],
        plan: Plan,
        arithmetic: Arithmetic = Arithmetic.BYTES,
    ) -> None:
        super().__init__()
        self.quantization = Quantization(captured, plan, arithmetic)
        for name, tensor in state.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(leaf, tensor)
            else:
                owner.register_buffer(leaf, tensor, persistent=name in captured.saved_names)
        self.quantization.to(device_of(self))


def _call(model: QuantizedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    quantization, state = model.quantization, state_of(model)
    arguments = quantization.interface.signature.bind(args, kwargs)
    route = _route_for(model, arguments)
    captured = route.capture
    feed = captured.interface.signature.feed_of_arguments(arguments)
    captured.interface.check_feed(feed)
    like = next(x for x in state.values() if x.is_floating_point())
    widened = quantization.interface.signature.widened
    feed = {name: x.to(like.dtype) if x.dtype in widened else x for name, x in feed.items()}
    for name, x in route.constants.items():
        state[name] = x.to(like.device, like.dtype if x.is_floating_point() else None)
    graph = route.train_graph if model.training else route.eval_graph
    mode = captured.training if model.training else captured.evaluation
    outputs = graph.trace.run(state, feed, quantization)
    return fill_tensors(mode.template, dict(zip(mode.output_names, outputs, strict=True)))


def _route_for(model: QuantizedModel, arguments: Mapping[str, Any]) -> _Route:
    """The graphs for this call. Those that take labels and give a loss are captured on demand."""
    quantization = model.quantization
    converted = quantization.capture
    if converted.skeleton is None or arguments.keys().isdisjoint(
        converted.interface.signature.label_names
    ):
        return _Route(converted, quantization.eval_graph, quantization.train_graph, {})
    for route in quantization.labelled_routes:
        if route.takes(arguments):
            return route
    captured, state = capture(converted.skeleton.holding(state_of(model)), Bound(arguments))
    graphs = quantization.rewritten(captured, quantization.eval_graph)
    constants = {name: x for name, x in state.items() if name.startswith("quantization.")}
    quantization.labelled_routes.append(_Route(captured, *graphs, constants))
    return quantization.labelled_routes[-1]


def device_of(model: QuantizedModel) -> torch.device:
    return next(iter(state_of(model).values())).device


def state_of(model: QuantizedModel) -> dict[str, Tensor]:
    """The user's tensors and the graphs' constants, without the quantizers' state."""
    captured = model.quantization.capture
    names = (*captured.evaluation.trace.state_names, *captured.training.trace.state_names)
    state = {}
    for name in dict.fromkeys(names):
        value: Any = model
        for part in name.split("."):
            value = value._modules[part] if part in value._modules else getattr(value, part)
        state[name] = value
    return state


def mode_of(model: QuantizedModel) -> Mode:
    captured = model.quantization.capture
    return captured.training if model.training else captured.evaluation


def graph_of(model: QuantizedModel) -> Rewritten:
    return model.quantization.train_graph if model.training else model.quantization.eval_graph


def check_feed(model: QuantizedModel, feed: Feed) -> None:
    model.quantization.interface.check_feed(feed)


def run(model: QuantizedModel, feed: Feed) -> list[Tensor]:
    """The flat outputs of the graph that the model's mode selects."""
    check_feed(model, feed)
    return graph_of(model).trace.run(state_of(model), feed, model.quantization)


def float_view(captured: Capture, state: Mapping[str, Tensor]) -> QuantizedModel:
    """The float model as the same graphs, sharing `state`."""
    return QuantizedModel(captured, state, {}).eval()


def with_plan(model: QuantizedModel, state: Mapping[str, Tensor], plan: Plan) -> QuantizedModel:
    """The model's graphs with these tensors, and new quantizers that are not yet fitted."""
    return QuantizedModel(model.quantization.capture, state, plan).eval()


def copy_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
        for name, tensor in state.items()
    }
