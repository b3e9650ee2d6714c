"""The converted model: the user's tensors, quantizers, and a graph for each mode."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.capture.capture import Capture, Mode
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.structure import fill_tensors
from quantize_tool.graph.plan import Plan
from quantize_tool.graph.rewrite import Rewritten, rewrite
from quantize_tool.schemes import presets
from quantize_tool.schemes.activations import InputQuantizer
from quantize_tool.schemes.weights import WeightQuantizer
from quantize_tool.support.errors import InputError


def _key(name: str) -> str:
    """A module's name may hold no dot, and must not be one of ModuleDict's own attributes."""
    return "/" + name.replace(".", "/")


class Quantization(nn.Module):
    """All that conversion adds to a model, under one name so that none clashes with the user's."""

    #: Set once data has shaped the latent weights, so that a second run does not start over.
    calibrated: Tensor

    def __init__(self, captured: Capture, plan: Plan) -> None:
        super().__init__()
        self.capture, self.plan = captured, dict(plan)
        #: JSON-able facts for the checkpoint and the ONNX file, such as class names.
        self.metadata: dict[str, Any] = {}
        self.register_buffer("calibrated", torch.tensor(False))
        self.weights, self.inputs = nn.ModuleDict(), nn.ModuleDict()
        inputs: dict[str, InputQuantizer] = {}
        self.quantized_sites = [n for n, choice in plan.items() if choice.scheme != presets.FLOAT]
        for name in self.quantized_sites:
            site, choice = captured.sites[name], plan[name]
            self.weights[_key(name)] = presets.weight_quantizer(choice.scheme, site.channels)
            if choice.activations != presets.FLOAT:
                for call, layout in site.input_layouts.items():
                    inputs[call] = presets.input_quantizer(choice.activations, layout)
                    self.inputs[_key(call)] = inputs[call]
        self.quantized_inputs = list(inputs)
        common = captured.sites, set(self.quantized_sites), inputs
        self.eval_graph = self.train_graph = rewrite(captured.evaluation.trace, *common)
        if captured.training is not captured.evaluation:
            self.train_graph = rewrite(captured.training.trace, *common, self.eval_graph.rectifying)

    def weight_quantizer(self, site: str) -> WeightQuantizer:
        quantizer = self.weights[_key(site)]
        assert isinstance(quantizer, WeightQuantizer)
        return quantizer

    def input_quantizer(self, call: str) -> InputQuantizer:
        quantizer = self.inputs[_key(call)]
        assert isinstance(quantizer, InputQuantizer)
        return quantizer

    def quantize_weight(self, name: str, weight: Tensor) -> Tensor:
        site = self.capture.sites[name]
        return site.from_rows(self.weight_quantizer(name)(site.as_rows(weight)))


class QuantizedModel(nn.Module):
    """A model with straight-through quantizers. Call it and train it like the original.

    Parameters and buffers keep their names; a tied tensor appears once, under its first name.
    """

    def __init__(self, captured: Capture, state: Mapping[str, Tensor], plan: Plan) -> None:
        super().__init__()
        self.quantization = Quantization(captured, plan)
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = run(self, self.quantization.capture.signature.feed_of_call(args, kwargs))
        mode = mode_of(self)
        return fill_tensors(mode.template, dict(zip(mode.output_names, outputs, strict=True)))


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
    for spec in model.quantization.capture.inputs:
        shape = tuple(feed[spec.name].shape)
        fixed = [axis for axis in range(len(spec.shape)) if axis not in spec.dynamic]
        if len(shape) != len(spec.shape) or any(shape[a] != spec.shape[a] for a in fixed):
            wanted = [size if axis in fixed else "any" for axis, size in enumerate(spec.shape)]
            raise InputError(
                f"Input {spec.name} has shape {list(shape)}, but the model was converted for "
                f"[{', '.join(map(str, wanted))}]. Give data of that shape, or convert again."
            )


def run(model: QuantizedModel, feed: Feed) -> list[Tensor]:
    """The flat outputs of the graph that the model's mode selects."""
    check_feed(model, feed)
    trace = graph_of(model).trace
    return list(trace.module(*trace.operands(state_of(model), feed, model.quantization)))


def float_view(captured: Capture, state: Mapping[str, Tensor]) -> QuantizedModel:
    """The float model as the same graphs, sharing `state`."""
    return QuantizedModel(captured, state, {}).eval()


def copy_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
        for name, tensor in state.items()
    }
