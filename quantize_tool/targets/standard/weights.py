"""Packed weights, and the operators that unpack them, which a runtime folds when it loads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.codecs.codec import Bytes, Width, as_indices
from quantize_tool.formats.codecs.digits import WholeBytes
from quantize_tool.formats.half_floats import narrowed_scales
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.formats.levels import Floats
from quantize_tool.formats.whole_levels import (
    SAFE_LEVEL,
    SMALLEST_STEP,
    largest_whole,
    least_step,
    levels_of,
    may_overflow,
)
from quantize_tool.lowering.passes.constants import SMALLEST_TO_HALVE
from quantize_tool.targets.operators import Operators
from quantize_tool.targets.standard.streams import Share

Arrays = dict[str, ir.Value]


@dataclass(frozen=True)
class _Alphabets:
    """A row's integers are `values[choice[row]]`, indexed by a code's position in its levels."""

    values: NDArray[np.int8] | NDArray[np.uint8]
    choice: NDArray[np.intp]
    step: Floats
    zero_point: int


def _alphabets(layer: PackedLayer) -> _Alphabets:
    """Steps are positive, as some runtimes demand, so a negative gain changes a row's alphabet."""
    codes = np.array(layer.weight.levels)
    factors, step = levels_of(layer)
    if layer.factors:
        factors = np.outer(np.sign(layer.positive_scale), layer.factors).astype(np.int64)
        step = np.abs(layer.positive_scale / np.float32(layer.factors[0])).astype(np.float32)
    elif layer.input_kind != "float":
        # Larger integers give the bias, which counts in their step, a finer one.
        gain = np.maximum(SAFE_LEVEL // (codes[-1] * np.abs(factors).max(1)), 1)
        if layer.takes_half_floats:
            gain = 2 ** np.log2(gain).astype(int)  # A step of 16 bits stays one.
        factors, step = factors * gain[:, None], (step / gain).astype(np.float32)
    # Beside its bias, such a row's products are below the precision of a float.
    is_faint = step < np.maximum(least_step(layer), SMALLEST_STEP)
    factors[is_faint] = 0
    step = np.where(is_faint, np.maximum(least_step(layer), SMALLEST_STEP), step)
    distinct, choice = np.unique(factors, axis=0, return_inverse=True)
    values = codes * np.where(codes > 0, distinct[:, :1], distinct[:, 1:])
    if layer.factors:  # They suit the codes that it has, which may be less than its width holds.
        values = values.clip(-(largest := largest_whole(layer)), largest)
    if may_overflow(layer, int(np.abs(values).max())):
        # onnxruntime's kernel for unsigned weights cannot overflow, and with VNNI it is as fast.
        return _Alphabets((values + 128).astype(np.uint8), choice.ravel(), step, 128)
    return _Alphabets(values.astype(np.int8), choice.ravel(), step, 0)


def as_floats(op: Operators, stored: ir.Value) -> ir.Value:
    assert stored.const_value is not None
    is_wide = stored.const_value.dtype == ir.DataType.FLOAT
    return stored if is_wide else op("Cast", stored, to=ir.DataType.FLOAT)


def stored_rows(
    op: Operators, layer: PackedLayer, array: Floats, narrowed: Callable[[Floats], NDArray[Any]]
) -> ir.Value:
    """A number for each row, in 16 bits where that is allowed and pays for its Cast."""
    is_halved = layer.weight.is_stream and len(array) >= SMALLEST_TO_HALVE
    return op.constant(narrowed(array) if is_halved else array)


def dequantized(op: Operators, layer: PackedLayer, share: Share | None) -> tuple[ir.Value, Arrays]:
    """The weight of a Conv or MatMul from a DequantizeLinear, and the arrays that it comes from."""
    alphabets = _alphabets(layer)
    arrays = {"packed": share.packed if share else _packed(op, layer)}
    arrays["step"] = stored_rows(op, layer, alphabets.step, narrowed_scales)
    is_plain = alphabets.values.tolist() == [list(layer.weight.levels)]
    if not is_plain:
        arrays["alphabets"] = op.constant(alphabets.values)
    if len(alphabets.values) > 1:
        is_few = len(alphabets.values) <= 256
        arrays["choice"] = op.constant(alphabets.choice.astype("u1" if is_few else "i4")[:, None])
    levels = _unpacked(op, layer, _rows(op, layer, share) if share else arrays["packed"], 1, arrays)
    if layer.kind == "Linear":
        # OpenVINO multiplies in float if a Transpose leads straight to the DequantizeLinear.
        levels = op("Transpose", op("Unsqueeze", levels, [2]), perm=[2, 1, 0])
    shape = layer.weight_shape[:: -1 if layer.kind == "Linear" else 1]
    levels = op("Reshape", levels, list(shape))
    zero_points = np.full(len(alphabets.step), alphabets.zero_point, alphabets.values.dtype)
    axis, step = int(layer.kind == "Linear"), as_floats(op, arrays["step"])
    return op("DequantizeLinear", levels, step, zero_points, axis=axis), arrays


def float_rows(
    op: Operators, layer: PackedLayer, share: Share | None, ids: ir.Value | None
) -> tuple[ir.Value, Arrays]:
    """All rows, which fold to floats; or those at `ids`, for which a table stays packed."""
    arrays = {"packed": share.packed if share else _packed(op, layer)}
    whole = [_rows(op, layer, share) if share else arrays["packed"]]
    for role in ("positive_scale", "negative_scale"):
        arrays[role] = stored_rows(op, layer, getattr(layer, role)[:, None], narrowed_scales)
        whole.append(as_floats(op, arrays[role]))
    rows, positive, negative = (x if ids is None else op("Gather", x, ids) for x in whole)
    codes = _unpacked(
        op, layer, rows, 1 if ids is None or ids.shape is None else len(ids.shape), {}
    )
    codes = op("Cast", codes, to=ir.DataType.FLOAT)
    if negative is not positive:
        positive = op("Where", op("Greater", codes, 0.0), positive, negative)
    return op("Mul", codes, positive), arrays


def _packed(op: Operators, layer: PackedLayer) -> ir.Value:
    is_codes = isinstance(layer.weight.codec, WholeBytes)
    return op.constant(layer.codes.reshape(layer.packed.shape) if is_codes else layer.packed)


def _rows(op: Operators, layer: PackedLayer, share: Share) -> ir.Value:
    return op("Reshape", share.codes, [layer.weight_shape[0], layer.weight.row_length])


def _unpacked(
    op: Operators, layer: PackedLayer, packed: ir.Value, rank: int, arrays: Arrays
) -> ir.Value:
    """The codes, or their values in any alphabets, as rows with `rank` leading axes.

    For a stream, `packed` is its rows of codes.
    """
    codec = layer.weight.codec
    if layer.weight.is_stream:
        codec = WholeBytes("int8", layer.weight.levels, codec.version)
    assert isinstance(codec, Width)
    if isinstance(codec, WholeBytes) and "alphabets" not in arrays:
        return packed
    alphabets = arrays.get("alphabets") or op.constant(np.array([codec.levels], np.int8))

    def look_up(index: ir.Value, positions: Bytes | None) -> ir.Value:
        if positions is None:
            table, entries = op("Reshape", alphabets, [-1]), len(codec.levels)
        else:
            groups = op("Gather", alphabets, as_indices(op, positions), axis=1)
            table, entries = op("Reshape", groups, [-1, positions.shape[1]]), len(positions)
        if "choice" in arrays:
            assert alphabets.const_value is not None
            starts = np.arange(len(alphabets.const_value.numpy()), dtype=np.int32) * entries
            index = op("Add", index, op("Gather", starts, as_indices(op, arrays["choice"])))
        return op("Gather", table, index)

    return codec.decode_values(op, packed, rank, layer.weight.row_length, look_up)
