"""Compare the layers stored in a file with those that the model freezes to.

Running the file cannot do this job alone: one wrong code in millions hides below rounding noise.
"""

from collections.abc import Sequence

import numpy as np

from quantize_tool.formats.layers import BIAS_NOISE, PackedLayer
from quantize_tool.formats.whole_levels import least_step
from quantize_tool.support.errors import ValidationError


def check_contents(
    stored: Sequence[PackedLayer], expected: Sequence[PackedLayer], drops_faint_rows: bool = False
) -> None:
    """A standard file drops the weights of a row in which they vanish beside the bias."""
    wanted = {layer.name: layer for layer in expected}
    if missing := wanted.keys() - {layer.name for layer in stored}:
        raise ValidationError(f"The file lacks layer {min(missing)}.")
    for layer in stored:
        if layer.name not in wanted:
            raise ValidationError(f"The file has a layer {layer.name} that the model lacks.")
        if layer.factors not in ((), wanted[layer.name].factors):
            raise ValidationError(f"Layer {layer.name}: `factors` differs from the model's.")
        # What passes fuse into a layer is left to the run of the file.
        _compare(layer.alone(), wanted[layer.name].alone(), drops_faint_rows)


def _compare(layer: PackedLayer, wanted: PackedLayer, drops_faint_rows: bool) -> None:
    if (layer.op_type, layer.attributes()) != (wanted.op_type, wanted.attributes()):
        raise ValidationError(
            f"Layer {layer.name} is {layer.op_type} {layer.attributes()} in the file, "
            f"but {wanted.op_type} {wanted.attributes()} in the model."
        )
    arrays = layer.stored_arrays()
    for role, array in wanted.stored_arrays().items():
        found = arrays.get(role)
        if role == "packed":
            # Another release may write another stream for the same codes.
            is_stream = layer.weight.is_stream
            same = np.array_equal(*((layer.codes, wanted.codes) if is_stream else (found, array)))
        elif found is None or found.shape != array.shape or found.dtype != array.dtype:
            same = False
        else:
            # exp() may differ in its last bit between processors.
            slack = 1e-7 * np.abs(array).max()
            if role == "bias" and layer.takes_half_floats:
                slack = slack + BIAS_NOISE * np.abs(array).max()
            if drops_faint_rows and role in ("positive_scale", "negative_scale"):
                slack = slack + 128 * least_step(wanted) + 1e-20
            same = bool((np.abs(np.subtract(found, array)) <= slack + 1e-5 * np.abs(array)).all())
        if not same:
            raise ValidationError(f"Layer {layer.name}: `{role}` differs from the model's.")
