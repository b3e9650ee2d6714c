"""The float model, as a source of target outputs and features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from quantize_tool.capture.adapting import runnable_copy
from quantize_tool.capture.backends import exact_float32
from quantize_tool.capture.batch_axis import with_rows
from quantize_tool.capture.capture import Capture
from quantize_tool.capture.dynamic import outputs_match
from quantize_tool.capture.nodes import writers_of
from quantize_tool.capture.probing import ModelProbe
from quantize_tool.capture.programs import is_program
from quantize_tool.capture.signature import Feed
from quantize_tool.capture.structure import take_tensors
from quantize_tool.graph.feeding import Feeder
from quantize_tool.graph.model import QuantizedModel, copy_state, float_view, state_of
from quantize_tool.graph.running import ForwardPass, Runner
from quantize_tool.support.batches import FeedBatch, Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.modules import evaluating, unwrapped

_CACHE_BYTES = 1 << 30
#: Another model shows on any row, and the check takes three passes.
_CHECKED_ROWS = 4


class Teacher:
    """Gives target outputs. `reference`, the student's graphs in float, serves calibration.

    It also gives the targets, unless the teacher is another network or there is none.
    """

    def __init__(self, reference: QuantizedModel, other: ModelProbe | None = None) -> None:
        self.reference, self._other = reference, other
        self._runner = Runner(reference)
        self._cache: dict[str, Tensor] = {}

    @classmethod
    @torch.inference_mode(False)
    def of(cls, student: QuantizedModel, model: nn.Module | None, sample: FeedBatch) -> "Teacher":
        captured, state = student.quantization.capture, state_of(student)
        if isinstance(model, QuantizedModel) and not model.quantization.plan:
            return cls(model)
        if model is student or not isinstance(model, nn.Module | None):
            raise InputError("The teacher must be the float model that you passed to convert.")
        if model is None:
            return cls(float_view(captured, copy_state(state)))
        model = unwrapped(model)
        original = _matching_state(model, student)
        if original and (is_program(model) or _follows_graphs(model, captured, original, sample)):
            return cls(float_view(captured, original))
        other = ModelProbe(runnable_copy(model), captured.interface.signature)
        return cls(float_view(captured, copy_state(state)), other)

    @property
    def has_features(self) -> bool:
        return self._other is None

    @torch.no_grad()
    def __call__(self, sample: FeedBatch, features: tuple[str, ...] = ()) -> ForwardPass:
        if self._cache and sample.rows and not features:
            rows = list(sample.rows)
            return ForwardPass({name: table[rows] for name, table in self._cache.items()})
        if self._other is None:
            return self._runner(sample.feed, features)
        device = next(iter(sample.feed.values())).device
        outputs = _direct_outputs(self._other, sample.feed)
        return ForwardPass({name: output.to(device) for name, output in outputs.items()})

    def remember(self, feeder: Feeder | None) -> None:
        """Compute the outputs for all rows once, in an order that a resumed run repeats."""
        self._cache = {}
        if feeder is None or not isinstance(feeder.data, Rows) or not feeder.data.repeatable:
            return
        if any(self.reference.quantization.interface.output_batch_axes.values()):
            return
        parts: list[dict[str, Tensor]] = []
        for sample in feeder:
            parts.append(self(sample).outputs)
            for name, output in parts[-1].items():
                if output.shape != (len(sample), *parts[0][name].shape[1:]):
                    return
                if output.nbytes / len(sample) * len(feeder.data) > _CACHE_BYTES:
                    return
        self._cache = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@torch.no_grad()
def _direct_outputs(probe: ModelProbe, feed: Feed) -> dict[str, Tensor]:
    device = next((tensor.device for tensor in probe.state.values()), None)
    feed = {name: x.to(device, copy=True) for name, x in feed.items()}
    with evaluating(probe.model), probe.restoring():
        outputs = take_tensors(probe.signature.call(probe.model, feed), "output")[1]
        return {name: output.clone() for name, output in outputs.items()}


def _follows_graphs(
    model: nn.Module, captured: Capture, state: Mapping[str, Tensor], sample: FeedBatch
) -> bool:
    """Whether the graphs on the model's `state` are the model.

    Judged on the CPU, as a GPU's products may keep only three digits.
    """
    rows = with_rows(sample.feed, captured.interface.batch_axes, min(len(sample), _CHECKED_ROWS))
    feed = {name: x.to("cpu", copy=True) for name, x in rows.items()}
    probe = ModelProbe(runnable_copy(model).cpu(), captured.interface.signature)
    with torch.no_grad(), exact_float32(torch.device("cpu")):
        probe.state |= {name: x.cpu() for name, x in state.items() if name not in probe.state}
        first, second = (list(_direct_outputs(probe, feed).values()) for _ in range(2))
        # Only the graphs have a true eval mode for dropout that ignores it.
        if not outputs_match(first, second):
            return True
        with probe.restoring():
            return outputs_match(first, captured.evaluation.trace.run(probe.state, feed, None))


def _matching_state(model: nn.Module, student: QuantizedModel) -> dict[str, Tensor] | None:
    """The model's tensors under the student's names, if it has them all.

    Any that running the graphs may write to is a copy.
    """
    original = dict(model.named_buffers()) | dict(model.named_parameters())
    trace = student.quantization.capture.evaluation.trace
    nodes = {name: node for node, name in trace.state_nodes.items()}
    matched = {}
    for name, tensor in state_of(student).items():
        found = tensor if name.startswith("quantization.") else original.get(name)
        if found is None or is_lazy(found) or found.shape != tensor.shape:
            return None
        is_shared = isinstance(tensor, nn.Parameter) and not found.is_inference()
        is_shared = is_shared and name in nodes and not writers_of(nodes[name])
        matched[name] = found.detach().to(tensor.device, tensor.dtype, copy=not is_shared)
        if isinstance(tensor, nn.Parameter):
            matched[name] = nn.Parameter(matched[name], requires_grad=False)
    return matched
