"""Take the roundings of other runtimes' int8 kernels out of a model, for a target without them."""

import torch

from quantize_tool.formats.levels import INPUT_LEVELS
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.model import Quantization, QuantizedModel
from quantize_tool.schemes.activations import RangeQuantizer


@torch.no_grad()
def with_exact_sums(view: QuantizedModel) -> list[str]:
    """Each convolution's input gets the levels that cover the range of its bytes."""
    before = view.quantization
    if not before.on_bytes:
        return []
    after = Quantization(before.capture, before.plan, Arithmetic.LEVELS).eval()
    after.weights, after.metadata = before.weights, before.metadata
    for call in after.quantized_inputs:
        old = before.input_quantizer(before.eval_graph.roundings.owners.get(call, call))
        new = after.input_quantizer(call)
        if call not in before.on_bytes:
            after.replace_quantizer(new, old)
            continue
        assert isinstance(new, RangeQuantizer)
        zero, top = int(old.get_buffer("zero_point")), INPUT_LEVELS[before.on_bytes[call]][-1]
        new.cover(-zero * old.get_buffer("scale"), (top - zero) * old.get_buffer("scale"))
    view.quantization = after
    return [
        "This target does not round the convolutions' sums to 8 bits as the model does, so its "
        "results differ by that rounding. A model that is fitted for the target has none."
    ]
