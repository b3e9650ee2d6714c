"""How much an error in each weight changes the model's result, from one pass over the rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, fx

from quantize_tool.capture.backends import without_cudnn
from quantize_tool.capture.batch_axis import TRACED_ROWS
from quantize_tool.capture.nodes import (
    ancestors,
    arguments,
    example_shape,
    op_name,
    tensor_of,
    writers_of,
)
from quantize_tool.capture.site import Call, Site
from quantize_tool.fitting.biases import shifts_of
from quantize_tool.fitting.outliers import GradientLimit
from quantize_tool.fitting.patches import is_lookup, sampler_for
from quantize_tool.fitting.sketches import LayerCurvature, Sketch
from quantize_tool.graph.model import QuantizedModel, device_of
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import Walk
from quantize_tool.run.store import Entry, under_prefix, with_prefix
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks import fisher
from quantize_tool.tasks.losses import relative_error
from quantize_tool.tasks.task import Outputs, Task

#: Vectors to aim at for each column of an input matrix, and the bounds on those from one row.
_VECTORS_PER_COLUMN, _LEAST_VECTORS = 8, 16384
_FEWEST_SKETCHES, _MOST_SKETCHES = 8, 128
#: The values that a batch's graph may hold for the backward pass.
_MOST_VALUES = 2e8
_MOST_ROWS, _ROWS_WITHOUT_PATCHES = 32, 4


@dataclass(frozen=True)
class Curvature:
    """The Fisher matrix of the task's distance, as one Kronecker product for each weight."""

    #: By site.
    layers: dict[str, LayerCurvature]
    #: By name, its diagonal for each parameter that is no layer's weight.
    others: dict[str, Tensor]
    #: The sites on which no output that counts depends.
    idle: frozenset[str]
    rows: int

    def as_entry(self) -> Entry:
        tensors = with_prefix("others", self.others)
        for name, layer in self.layers.items():
            tensors |= with_prefix(f"layers/{name}", layer._asdict())
        tensors = {name: x.cpu() for name, x in tensors.items()}
        return tensors, {"layers": list(self.layers), "idle": sorted(self.idle), "rows": self.rows}

    @classmethod
    def from_entry(cls, entry: Entry, device: torch.device) -> Self:
        tensors, facts = {name: x.to(device) for name, x in entry[0].items()}, entry[1]
        layers = {
            name: LayerCurvature(**under_prefix(f"layers/{name}", tensors))
            for name in facts["layers"]
        }
        return cls(layers, under_prefix("others", tensors), frozenset(facts["idle"]), facts["rows"])


def batch_size_for(reference: QuantizedModel) -> int:
    """The rows of a batch whose backward pass fits in memory."""
    quantization = reference.quantization
    nodes = quantization.eval_graph.trace.module.graph.nodes
    made = (n for n in nodes if n.op == "call_function" and tensor_of(n) is not None)
    values = sum(abs(math.prod(example_shape(node))) for node in made) / TRACED_ROWS
    calls = quantization.eval_graph.calls
    # Such a weight's gradient is known only summed over a batch, and each sum is one sample.
    is_opaque = any(call.role.kind == "recurrent" or call.role.is_general for call in calls)
    most = _ROWS_WITHOUT_PATCHES if is_opaque else _MOST_ROWS
    return int(min(max(_MOST_VALUES / max(values, 1), 2), most))


def task_noise(task: Task, outputs: Outputs, batch: FeedBatch) -> Tensor:
    """A zero whose gradient is the noise. A distance that sends none counts as a plain one."""
    outputs = {n: x.float() if x.is_floating_point() else x for n, x in outputs.items()}
    fixed = {name: x.detach() for name, x in outputs.items()}
    with fisher.sampling() as losses:
        distance = task.distillation_loss(outputs, fixed, batch, task.temperature)
        if losses:
            return distance
        compared = task.compared(outputs, fixed, batch)
        return torch.stack([relative_error(x, y) for _, x, y in compared]).sum()


class GradientPass:
    """Sends the task's noise back through the float model, and sums what arrives at each weight.

    Args:
        reference: The float model.
        task: Gives the distance.
        names: The sites to measure.
        in_full: Those of them that get a whole input matrix, and not only its diagonal.
        rows: About how many rows will come.
        dtype: That of the products.
    """

    def __init__(
        self,
        reference: QuantizedModel,
        task: Task,
        names: Collection[str],
        in_full: Collection[str],
        rows: int,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._reference, self._task, self._dtype = reference, task, dtype
        self._runner, self._expected_rows, self._rows = Runner(reference), max(rows, 1), 0
        quantization = reference.quantization
        self._sites = {name: quantization.sites[name] for name in names}
        self._calls = [call for call in quantization.eval_graph.calls if call.site in self._sites]
        self._opaque = {c.site for c in self._calls if not _is_plain(c, self._sites[c.site])}
        self._others: dict[str, Tensor] = {}
        self._limits: dict[fx.Node | str, GradientLimit] = defaultdict(GradientLimit)
        shifts, device = shifts_of(reference), device_of(reference)
        self._sketches: dict[str, Sketch] = {}
        for call in (call for call in self._calls if call.site not in self._sketches):
            site, is_plain = self._sites[call.site], call.site not in self._opaque
            shape = torch.empty((), device=device).expand(site.channels, site.size // site.channels)
            self._sketches[site.name] = Sketch(
                shape,
                arguments(call.node).get("groups", 1) if is_plain else 1,
                site.name in in_full and not site.computed,
                is_plain and site.name in shifts,
            )
        #: Called with each plain layer's call and the gradient of its output.
        self.observer: Callable[[Call, Tensor], None] | None = None

    def measure(self, batches: Iterable[FeedBatch]) -> Curvature:
        """Draws from torch's global generator."""
        for batch in batches:
            # cuDNN has no backward pass for a recurrent layer in eval mode.
            with torch.enable_grad(), without_cudnn():
                self._add(batch)
            self._rows += len(batch)
        layers = {name: sketch.curvature(self._rows) for name, sketch in self._sketches.items()}
        others = {name: (x / self._rows).nan_to_num(0, 0, 0) for name, x in self._others.items()}
        return Curvature(layers, others, self._idle_sites(), self._rows)

    def _idle_sites(self) -> frozenset[str]:
        """By the graph, as a layer before an argmax gets no gradient and yet matters."""
        quantization = self._reference.quantization
        results = quantization.eval_graph.trace.module.graph.output_node().args[0]
        assert isinstance(results, Sequence)
        idle = {task.output for task in self._task.others if task.why_idle}
        outputs = zip(quantization.interface.output_names, results, strict=True)
        read = ancestors([n for name, n in outputs if name not in idle and isinstance(n, fx.Node)])
        return frozenset(self._sites.keys() - {c.site for c in self._calls if c.root in read})

    def _add(self, batch: FeedBatch) -> None:
        quantization, device = self._reference.quantization, device_of(self._reference)
        walk = Walk(self._reference, self._runner.prepare(batch.feed))
        anchor = torch.zeros((), device=device, requires_grad=True)
        nudges = {
            name: torch.zeros(self._sites[name].shape, device=device, requires_grad=True)
            for name in sorted(self._opaque)
        }
        roots = {call.root: nudges[call.site] for call in self._calls if call.site in nudges}
        weights, others = {site.parameter for site in self._sites.values()}, {}
        for node, name in quantization.eval_graph.trace.state_nodes.items():
            value = walk.values[node].detach()
            is_written = bool(writers_of(node))
            if node in roots or is_written:
                value = value + roots[node] if node in roots else value.clone()
            elif name not in weights and _is_float_parameter(walk.values[node]):
                others[name] = value.requires_grad_()
            walk.values[node] = value
        plain = {call.node: call for call in self._calls if call.site not in nudges}
        with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
            for node in walk:
                if node in roots:
                    walk.values[node] = walk.result(node) + roots[node]
                elif node in plain:
                    self._watch(plain[node], walk, anchor, len(batch))
        outputs = dict(zip(quantization.interface.output_names, walk.outputs, strict=True))
        leaves = [anchor, *nudges.values(), *others.values()]
        if (noise := task_noise(self._task, outputs, batch)).requires_grad:
            (noise * len(batch)).backward(inputs=leaves)
        for name, nudge in nudges.items():
            if nudge.grad is not None:
                gradient = self._limits[name].applied(nudge.grad.nan_to_num(0, 0, 0), 1)
                self._sketches[name].add_gradient(self._sites[name].as_rows(gradient))
        for name, value in others.items():
            if value.grad is not None:
                self._others[name] = value.grad.float().square() + self._others.get(name, 0)

    def _watch(self, call: Call, walk: Walk, anchor: Tensor, rows: int) -> None:
        source = arguments(call.node)[call.role.input or ""]
        x = walk.value(source).detach()
        x = x.to(self._dtype if x.is_floating_point() else x.dtype, copy=bool(writers_of(source)))
        output = walk.result(call.node)
        # A view's hook is lost if a later step writes to it.
        if not output.requires_grad or output._base is not None:
            output = walk.values[call.node] = output + anchor
        output.register_hook(partial(self._add_call, call, [x], rows))

    @torch.no_grad()
    def _add_call(self, call: Call, held: list[Tensor], rows: int, gradient: Tensor) -> None:
        site, sketch, x = self._sites[call.site], self._sketches[call.site], held.pop()
        if not gradient.numel():
            return
        gradient = gradient.nan_to_num(0, 0, 0)
        if self.observer:
            self.observer(call, gradient)
        if _has_steps_first(call) and x.numel() % (rows * x.shape[-1]) == 0:
            x, gradient = (v.reshape(-1, rows, v.shape[-1]).transpose(0, 1) for v in (x, gradient))
        gradient = self._limits[call.node].applied(gradient, rows)
        if is_lookup(call):
            sketch.add_gradient(*_by_token(x, gradient, rows, site.channels))
            return
        sampler = sampler_for(call, site)
        assert sampler is not None
        if 1 < sampler.named.get("groups", 1) == site.channels == x.shape[1]:
            sketch.add_depthwise(*sampler.depthwise_gradients(x, gradient.to(x.dtype)))
            return
        vectors = max(_LEAST_VECTORS, _VECTORS_PER_COLUMN * site.size // site.channels)
        count = min(max(vectors // self._expected_rows, _FEWEST_SKETCHES), _MOST_SKETCHES)
        x, g, order = sampler.by_row(x, gradient.to(x.dtype), rows)
        sketch.add_layer(x, g, count, order)


def _is_plain(call: Call, site: Site) -> bool:
    """Whether the call's inputs and gradients show what it does with the site's rows."""
    return not site.computed and (is_lookup(call) or sampler_for(call, site) is not None)


def _has_steps_first(call: Call) -> bool:
    """Whether a Linear's input is `[steps, rows, ...]`, perhaps flattened, as in attention."""
    source = arguments(call.node)[call.role.input or ""]
    if len(example_shape(source)) == 2 and op_name(source) in ("view", "reshape"):
        source = source.all_input_nodes[0]
    shape = example_shape(source)
    return call.role.kind == "linear" and len(shape) > 2 and shape[0] != TRACED_ROWS == shape[1]


def _is_float_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()


def _by_token(tokens: Tensor, gradient: Tensor, rows: int, size: int) -> tuple[Tensor, Tensor]:
    """A table's gradients, summed over each token's places in a row of data, and those tokens."""
    tokens = tokens.reshape(rows if tokens.ndim and len(tokens) % rows == 0 else 1, -1).long()
    owners = torch.arange(len(tokens), device=tokens.device)[:, None]
    keys, places = (owners * size + tokens).flatten().unique(return_inverse=True)
    gradient = gradient.flatten(0, -2).float() if gradient.ndim > 1 else gradient[None].float()
    sums = gradient.new_zeros(len(keys), gradient.shape[1]).index_add_(0, places, gradient)
    return sums, keys % size
