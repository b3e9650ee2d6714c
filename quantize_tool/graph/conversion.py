"""From a capture and a plan to a quantized model with first scales and ranges."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantize_tool.capture.backends import exact_float32
from quantize_tool.capture.capture import Capture
from quantize_tool.capture.frozen import exact_step
from quantize_tool.capture.nodes import in_place_updates, writers_of
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.model import QuantizedModel, copy_state, device_of, state_of
from quantize_tool.graph.plan import Plan
from quantize_tool.graph.quantizer_nodes import quantize_input
from quantize_tool.graph.walk import Walk, latent_weights
from quantize_tool.schemes.presets import INT8
from quantize_tool.schemes.weights import WeightQuantizer
from quantize_tool.support.errors import InputError


@torch.inference_mode(False)
def build(
    captured: Capture,
    state: Mapping[str, Tensor],
    plan: Plan,
    feed: Feed,
    arithmetic: Arithmetic = Arithmetic.BYTES,
) -> QuantizedModel:
    """A model on its own copy of `state`, in eval mode."""
    for name, tensor in state.items():
        if isinstance(tensor, nn.Parameter) and not tensor.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity. Use a checkpoint from before that.")
    model = QuantizedModel(captured, copy_state(state), plan, arithmetic).eval()
    for name, weight in latent_weights(model):
        quantizer = model.quantization.weight_quantizer(name)
        own = captured.own_quantizers.get(captured.sites[name].parameter)
        if own and own.scheme == plan[name].scheme:
            quantizer.load_state_dict(own.quantizer.state_dict())
        elif captured.sites[name].fits_int8 and plan[name].scheme == INT8:
            _hold_exactly(quantizer, weight)
        else:
            quantizer.fit(weight)
    if model.quantization.quantized_inputs:
        _fit_inputs(model, {name: x.to(device_of(model), copy=True) for name, x in feed.items()})
    return model


@torch.no_grad()
def _hold_exactly(quantizer: WeightQuantizer, table: Tensor) -> None:
    """Take the table's own grid for the step, in place of one that follows its range."""
    if (step := exact_step(table)) is not None:
        quantizer.tracking = False
        quantizer.threshold.fill_(float(step))
        quantizer.log_scale.fill_(float(step.log()))


@torch.no_grad()
def _fit_inputs(model: QuantizedModel, feed: Feed) -> None:
    walk = Walk(model, feed)
    for node in walk:
        if node.target is quantize_input:
            _, call, x = walk.value(node.args)
            quantizer = model.quantization.input_quantizer(call)
            rectify = call in model.quantization.eval_graph.rectifying
            quantizer.fit(quantizer.layout.sample(x), rectify)


def eval_view(model: QuantizedModel) -> QuantizedModel:
    """The model in eval mode, as new modules that share its tensors.

    A tensor that `forward` itself changes is copied, so that running the view changes no model.
    """
    view: QuantizedModel = _shallow_copy(model)
    trace, state = model.quantization.eval_graph.trace, state_of(model)
    for name, node in zip(trace.state_names, trace.state_nodes, strict=True):
        if writers_of(node) or in_place_updates(node):
            owner, _, leaf = name.rpartition(".")
            setattr(view.get_submodule(owner), leaf, copy_state({name: state[name]})[name])
    return view


def _shallow_copy(module: Any) -> Any:
    twin = copy.copy(module)
    twin.training = False
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    twin._modules = {name: _shallow_copy(m) for name, m in module._modules.items() if m is not None}
    return twin


@contextlib.contextmanager
def on_cpu(model: QuantizedModel) -> Iterator[QuantizedModel]:
    """An `eval_view` of the model, or of a copy if it is not on the CPU and in float32."""
    floats = (p for p in model.parameters() if p.is_floating_point())
    if any(p.device.type != "cpu" or p.dtype != torch.float32 for p in floats):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    with exact_float32(torch.device("cpu")):
        yield eval_view(model)
