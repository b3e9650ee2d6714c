"""`EntryPoint`: a further graph over the weights of a converted model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torch import Size, Tensor

from quantize_tool.capture.capture import Capture
from quantize_tool.capture.signature import Feed
from quantize_tool.graph.kept_ranges import keep_ranges, kept_ranges
from quantize_tool.graph.model import Quantization, QuantizedModel
from quantize_tool.support.errors import InputError

_CONSTANTS = "quantization."


@dataclass(frozen=True)
class EntryPoint:
    """A graph and its signature, such as an encoder or a cached step. It holds no fitted weight."""

    captured: Capture
    example: Feed
    #: The graph's constants, and any layer that the converted model lacks, which stays in float.
    additions: Mapping[str, Tensor]
    #: The shapes of the tensors that it takes from the converted model.
    borrowed: Mapping[str, Size]

    @classmethod
    def of(cls, captured: Capture, state: Mapping[str, Tensor], example: Feed, *new: str) -> Self:
        """`new` are the starts of the names of the layers that it adds."""
        names = captured.evaluation.trace.state_names
        additions = {name: state[name] for name in names if name.startswith((_CONSTANTS, *new))}
        borrowed = {name: state[name].shape for name in names if name not in additions}
        return cls(captured, example, additions, borrowed)

    def given_to(self, model: QuantizedModel) -> QuantizedModel:
        """The model's own tensors and quantizers behind this graph, in eval mode."""
        held = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, shape in self.borrowed.items():
            if name not in held or held[name].shape != shape:
                raise InputError(
                    f"The converted model has no {name} of shape {list(shape)}. Give the model "
                    "that it was made from."
                )
        before, state = model.quantization, {name: held[name] for name in self.borrowed}
        plan = {name: config for name, config in before.plan.items() if name in self.captured.sites}
        entered = QuantizedModel(
            self.captured, state | dict(self.additions), plan, before.arithmetic
        )
        _share_quantizers(before, entered.quantization)
        entered.quantization.metadata = before.metadata
        entered.training = False
        keep_ranges(entered, kept_ranges(model))
        return entered


def _share_quantizers(source: Quantization, entered: Quantization) -> None:
    # A tied weight's calls are numbered within each graph.
    calls = {
        call: original
        for name in entered.plan
        for call, original in zip(
            entered.sites[name].input_layouts, source.sites[name].input_layouts, strict=False
        )
    }
    for name in entered.quantized_sites:
        if entered.sites[name].channel_axis != source.sites[name].channel_axis:
            raise InputError(f"The layer {name} uses its weight in another way than when fitted.")
        entered.replace_quantizer(entered.weight_quantizer(name), source.weight_quantizer(name))
    for call in entered.quantized_inputs:
        own = source.input_quantizer(calls.get(call, call))
        entered.replace_quantizer(entered.input_quantizer(call), own)
    entered.sums.update({key: source.sums[key] for key in entered.sums})
