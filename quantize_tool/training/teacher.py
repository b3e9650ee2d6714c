"""The float model, as a source of target outputs and features."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from quantize_tool.batches import Rows
from quantize_tool.errors import InputError
from quantize_tool.graph.calling import Feed
from quantize_tool.graph.conversion import evaluating
from quantize_tool.graph.copying import unwrapped
from quantize_tool.graph.dynamic import agree
from quantize_tool.graph.model import QuantizedModel, copy_state, float_view, mode_of, run, state_of
from quantize_tool.graph.nodes import op_name
from quantize_tool.graph.programs import is_program
from quantize_tool.graph.structure import take_tensors
from quantize_tool.graph.walk import Walk
from quantize_tool.training.anatomy import suits_channels_last
from quantize_tool.training.feeding import Feeder, Sample

_CACHE_BYTES = 1 << 30


@dataclass
class Result:
    """One forward pass: outputs by name, and the values of the operators asked for."""

    outputs: dict[str, Tensor]
    features: list[Tensor] = field(default_factory=list)


class Runner:
    """Runs a model's current graph in the fastest layout that it allows."""

    def __init__(self, model: QuantizedModel) -> None:
        self.model = model
        self._channels_last = suits_channels_last(model)

    def prepare(self, feed: Feed) -> Feed:
        """A copy, since a model may write to its input."""

        def copied(x: Tensor) -> Tensor:
            if self._channels_last and x.ndim == 4:
                return x.to(memory_format=torch.channels_last, copy=True)
            return x.clone()

        return {name: copied(x) for name, x in feed.items()}

    def __call__(self, feed: Feed, features: tuple[str, ...] = ()) -> Result:
        names = mode_of(self.model).output_names
        if not features:
            return Result(dict(zip(names, run(self.model, self.prepare(feed)), strict=True)))
        walk = Walk(self.model, self.prepare(feed))
        # Copies, as the next step may work in place.
        found = [walk.result(node).clone() for node in walk if op_name(node) in features]
        return Result(dict(zip(names, walk.outputs, strict=True)), found)


class Teacher:
    """`reference` is always the student's own graphs in float, for calibration to compare with.

    It also gives the targets, unless the teacher is another network or there is none.
    """

    def __init__(self, reference: QuantizedModel, other: nn.Module | None = None) -> None:
        self.reference, self._other = reference, other
        self._runner = Runner(reference)
        self._cache: dict[str, Tensor] = {}

    @classmethod
    def of(cls, student: QuantizedModel, model: nn.Module | None, sample: Sample) -> "Teacher":
        captured, state = student.quantization.capture, state_of(student)
        if isinstance(model, QuantizedModel) and not model.quantization.plan:
            return cls(model)
        if model is student or not isinstance(model, nn.Module | None):
            raise InputError("The teacher must be the float model that you passed to convert.")
        model = None if model is None else unwrapped(model)
        if model is not None and (theirs := _matching_state(model, state)):
            twin, direct = cls(float_view(captured, theirs)), cls(student, model)

            def same(*teachers: Teacher) -> bool:
                return agree(*(list(teacher(sample).outputs.values()) for teacher in teachers))

            # Only the graphs have a true eval mode for a program, or for dropout that ignores it.
            if is_program(model) or same(direct, twin) or not same(direct, direct):
                return twin
        return cls(float_view(captured, copy_state(state)), model)

    @property
    def has_features(self) -> bool:
        return self._other is None

    @torch.no_grad()
    def __call__(self, sample: Sample, features: tuple[str, ...] = ()) -> Result:
        if self._cache and sample.rows and not features:
            return Result({name: table[list(sample.rows)] for name, table in self._cache.items()})
        if self._other is None:
            return self._runner(sample.feed, features)
        device = next(iter(sample.feed.values())).device
        theirs = next((p.device for p in self._other.parameters()), device)
        feed = {name: x.to(theirs, copy=True) for name, x in sample.feed.items()}
        with evaluating(self._other):
            outputs = self.reference.quantization.capture.calling.call(self._other, feed)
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
    theirs = dict(model.named_buffers()) | dict(model.named_parameters())
    matched = {}
    for name, tensor in state.items():
        found = tensor if name.startswith("quantization.") else theirs.get(name)
        if found is None or (found.shape, found.dtype) != (tensor.shape, tensor.dtype):
            return None
        matched[name] = found.detach().to(tensor.device)
        if isinstance(tensor, nn.Parameter):
            matched[name] = nn.Parameter(matched[name], requires_grad=False)
    return matched
