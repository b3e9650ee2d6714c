"""What rounding each layer's activations adds to the task's distance."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantize_tool.capture.backends import without_cudnn
from quantize_tool.fitting.curvature import task_noise
from quantize_tool.fitting.input_ranges import fit_ranges, sample_inputs
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.byte_roundings import call_of
from quantize_tool.graph.integer_inputs import INT6
from quantize_tool.graph.model import QuantizedModel, device_of, state_of
from quantize_tool.graph.quantizer_nodes import quantize_input
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.schemes.activations import InputQuantizer
from quantize_tool.schemes.byte_grids import BYTE_KINDS_BY_NAME, ByteQuantizer
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.schemes.presets import INT8
from quantize_tool.schemes.weights import WeightQuantizer
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.task import Task

#: By layer, and by the activations that it may take.
Costs = dict[str, dict[str, float]]


class _FloatWeight(WeightQuantizer):
    def forward(self, weight: Tensor) -> Tensor:
        return weight


@dataclass(frozen=True)
class RoundingCosts:
    """Measures on the float weights."""

    reference: QuantizedModel
    task: Task
    arithmetic: Arithmetic
    batches: Sequence[FeedBatch]

    @property
    def rows(self) -> int:
        return sum(map(len, self.batches))

    def predict(self, layers: Collection[str], six_bits: Collection[str]) -> Costs:
        """The cost of `int8` in each layer, and of `int6` in those of `six_bits`.

        The task's noise is sent back, and a rounding costs half the square of what it then adds
        for a row. So an error that all pixels share counts in full. Draws from torch's generator.
        """
        model = self._rounding(dict.fromkeys(layers, INT8))
        quantization, owners = model.quantization, model.quantization.eval_graph.roundings.owners
        sites = {call.name: call.site for call in quantization.eval_graph.calls}
        narrow = {owners.get(call, call) for call, site in sites.items() if site in six_bits}
        tried = {n: {INT8: quantization.input_quantizer(n)} for n in quantization.quantized_inputs}
        for name, values in sample_inputs(model, self.batches, self.rows).items():
            if name in narrow and isinstance(own := tried[name][INT8], ByteQuantizer):
                tried[name][INT6] = ByteQuantizer(own.layout, BYTE_KINDS_BY_NAME[INT6], own.bounds)
            for quantizer in tried[name].values():
                quantizer.to(values.device).fit(values, False)
        errors = self._errors(model, tried)
        costs: Costs = {
            name: dict.fromkeys([INT8, INT6][: 1 + (name in six_bits)], 0.0) for name in layers
        }
        # A call pays for its input, also where it shares that, and for its own sum and output.
        for name in (*errors, *owners):
            shared = errors[owners.get(name, name)]
            found = costs[sites[call_of(name)]]
            for kind in found:
                found[kind] += shared.get(kind, shared[INT8])
        return costs

    def fitted(self, activations: Mapping[str, str]) -> QuantizedModel:
        """The float model with these layers' activations rounded."""
        fit_ranges(model := self._rounding(activations), self.batches, self.rows)
        return model

    @torch.no_grad()
    def distance(self, model: QuantizedModel) -> float:
        """The task's, from the float model."""
        rounded, exact, total = Runner(model), Runner(self.reference), 0.0
        for batch in self.batches:
            outputs = rounded(batch.feed).outputs, exact(batch.feed).outputs
            total += len(batch) * float(
                self.task.distillation_loss(*outputs, batch, self.task.temperature)
            )
        return total / self.rows

    def _rounding(self, activations: Mapping[str, str]) -> QuantizedModel:
        plan = {name: LayerConfig(INT8, kind) for name, kind in activations.items()}
        captured, state = self.reference.quantization.capture, state_of(self.reference)
        model = QuantizedModel(captured, state, plan, self.arithmetic).eval()
        for name in plan:
            quantizer = model.quantization.weight_quantizer(name)
            model.quantization.replace_quantizer(quantizer, _FloatWeight(1))
        return model

    def _errors(
        self, model: QuantizedModel, tried: Mapping[str, Mapping[str, InputQuantizer]]
    ) -> Costs:
        sums: Costs = {name: dict.fromkeys(kinds, 0.0) for name, kinds in tried.items()}
        runner = Runner(model)

        @torch.no_grad()
        def add(name: str, held: list[Tensor], count: int, gradient: Tensor) -> None:
            x = held.pop()
            for kind, quantizer in tried[name].items():
                change = quantizer(x).sub_(x).mul_(gradient).nan_to_num_(0, 0, 0)
                by_row = change.reshape(1 if x.numel() % count else count, -1).sum(1)
                sums[name][kind] += float(by_row.square().sum()) / 2

        for batch in self.batches:
            anchor = torch.zeros((), device=device_of(model), requires_grad=True)
            walk = Walk(model, runner.prepare(batch.feed))
            walk.values = {
                node: x.detach() if isinstance(x, Tensor) else x for node, x in walk.values.items()
            }
            with torch.enable_grad(), without_cudnn():
                for node in (node for node in walk if node.target is quantize_input):
                    _, name, x = walk.value(node.args)
                    walk.values[node] = passed = x + anchor
                    if x.numel():
                        passed.register_hook(partial(add, name, [x.detach().clone()], len(batch)))
                names = model.quantization.interface.output_names
                noise = task_noise(self.task, dict(zip(names, walk.outputs, strict=True)), batch)
                if noise.requires_grad:
                    (noise * len(batch)).backward(inputs=[anchor])
        return {name: {k: x / self.rows for k, x in found.items()} for name, found in sums.items()}
