"""The float model, as a source of target outputs and features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from quantize_tool.capture.dynamic import outputs_match
from quantize_tool.capture.programs import is_program
from quantize_tool.capture.structure import take_tensors
from quantize_tool.graph.conversion import evaluating
from quantize_tool.graph.model import QuantizedModel, copy_state, float_view, state_of
from quantize_tool.graph.running import Result, Runner
from quantize_tool.support.batches import FeedBatch, Rows
from quantize_tool.support.errors import InputError
from quantize_tool.support.wrappers import unwrapped
from quantize_tool.training.feeding import Feeder

_CACHE_BYTES = 1 << 30


class Teacher:
    """`reference` is always the student's own graphs in float, for calibration to compare with.

    It also gives the targets, unless the teacher is another network or there is none.
    """

    def __init__(self, reference: QuantizedModel, other: nn.Module | None = None) -> None:
        self.reference, self._other = reference, other
        self._runner = Runner(reference)
        self._cache: dict[str, Tensor] = {}

    @classmethod
    def of(cls, student: QuantizedModel, model: nn.Module | None, sample: FeedBatch) -> "Teacher":
        captured, state = student.quantization.capture, state_of(student)
        if isinstance(model, QuantizedModel) and not model.quantization.plan:
            return cls(model)
        if model is student or not isinstance(model, nn.Module | None):
            raise InputError("The teacher must be the float model that you passed to convert.")
        model = None if model is None else unwrapped(model)
        if model is not None and (original := _matching_state(model, state)):
            twin, direct = cls(float_view(captured, original)), cls(student, model)

            def same(*teachers: Teacher) -> bool:
                return outputs_match(
                    *(list(teacher(sample).outputs.values()) for teacher in teachers)
                )

            # Only the graphs have a true eval mode for a program, or for dropout that ignores it.
            if is_program(model) or same(direct, twin) or not same(direct, direct):
                return twin
        return cls(float_view(captured, copy_state(state)), model)

    @property
    def has_features(self) -> bool:
        return self._other is None

    @torch.no_grad()
    def __call__(self, sample: FeedBatch, features: tuple[str, ...] = ()) -> Result:
        if self._cache and sample.rows and not features:
            return Result({name: table[list(sample.rows)] for name, table in self._cache.items()})
        if self._other is None:
            return self._runner(sample.feed, features)
        device = next(iter(sample.feed.values())).device
        original = next((p.device for p in self._other.parameters()), device)
        feed = {name: x.to(original, copy=True) for name, x in sample.feed.items()}
        with evaluating(self._other):
            outputs = self.reference.quantization.capture.signature.call(self._other, feed)
        return Result({n: y.to(device) for n, y in take_tensors(outputs, "output")[1].items()})

    def remember(self, feeder: Feeder | None) -> None:
        """Compute the outputs for all rows once, in an order that a resumed run repeats."""
        self._cache = {}
        if feeder is None or not isinstance(feeder.data, Rows) or not feeder.data.repeatable:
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


def _matching_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """The model's tensors under the student's names, if it has them all."""
    original = dict(model.named_buffers()) | dict(model.named_parameters())
    matched = {}
    for name, tensor in state.items():
        found = tensor if name.startswith("quantization.") else original.get(name)
        if found is None or (found.shape, found.dtype) != (tensor.shape, tensor.dtype):
            return None
        matched[name] = found.detach().to(tensor.device)
        if isinstance(tensor, nn.Parameter):
            matched[name] = nn.Parameter(matched[name], requires_grad=False)
    return matched
