"""Packed weights, and the operators that unpack them, which a runtime folds when it loads."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.layers import Floats, PackedLayer
from quantize_tool.formats.weight_formats import WeightFormat
from quantize_tool.formats.whole_levels import SAFE_LEVEL, least_step, levels_of
from quantize_tool.targets.operators import Operand, Operators, integers

#: Times an input's step, a smaller one could vanish in float32.
_SMALLEST_STEP = 1e-24
Arrays = dict[str, ir.Value]


@dataclass(frozen=True)
class _Alphabets:
    """A row's integers are `values[choice[row]]`, indexed by a code's position in the format."""

    values: NDArray[np.int8] | NDArray[np.uint8]
    choice: NDArray[np.intp]
    step: Floats
    zero_point: int


def _alphabets(layer: PackedLayer) -> _Alphabets:
    """Steps are positive, as some runtimes demand, so a negative gain changes a row's alphabet."""
    codes = np.array(layer.format.levels)
    factors, step = levels_of(layer)
    if layer.input_kind != "float":
        # Larger integers give the bias, which counts in their step, a finer one.
        gain = np.maximum(SAFE_LEVEL // (codes[-1] * np.abs(factors).max(1)), 1)
        factors, step = factors * gain[:, None], (step / gain).astype(np.float32)
    # Beside its bias, such a row's products are below the precision of a float.
    is_faint = step < np.maximum(least_step(layer), _SMALLEST_STEP)
    factors[is_faint] = 0
    step = np.where(is_faint, np.maximum(least_step(layer), _SMALLEST_STEP), step)
    distinct, choice = np.unique(factors, axis=0, return_inverse=True)
    values = codes * np.where(codes > 0, distinct[:, :1], distinct[:, 1:])
    if layer.kind == "Linear" and layer.input_kind == "int8" and np.abs(values).max() > SAFE_LEVEL:
        # onnxruntime's kernel for unsigned weights cannot overflow, and with VNNI it is as fast.
        return _Alphabets((values + 128).astype(np.uint8), choice.ravel(), step, 128)
    return _Alphabets(values.astype(np.int8), choice.ravel(), step, 0)


def dequantized(op: Operators, layer: PackedLayer) -> tuple[ir.Value, Arrays]:
    """The weight of a Conv or MatMul from a DequantizeLinear, and the arrays that it comes from."""
    alphabets = _alphabets(layer)
    arrays = {"packed": _packed(op, layer), "step": op.constant(alphabets.step)}
    is_plain = alphabets.values.tolist() == [list(layer.format.levels)]
    if not is_plain:
        arrays["alphabets"] = op.constant(alphabets.values)
    if len(alphabets.values) > 1:
        is_few = len(alphabets.values) <= 256
        arrays["choice"] = op.constant(alphabets.choice.astype("u1" if is_few else "i4")[:, None])
    levels = _unpacked(op, layer, arrays["packed"], 1, arrays)
    if layer.kind == "Linear":
        # OpenVINO multiplies in float if a Transpose leads straight to the DequantizeLinear.
        levels = op("Transpose", op("Unsqueeze", levels, integers([2])), perm=[2, 1, 0])
    shape = layer.weight_shape[:: -1 if layer.kind == "Linear" else 1]
    levels = op("Reshape", levels, integers(shape))
    zero_points = np.full(len(alphabets.step), alphabets.zero_point, alphabets.values.dtype)
    axis = int(layer.kind == "Linear")
    return op("DequantizeLinear", levels, arrays["step"], zero_points, axis=axis), arrays


def float_rows(op: Operators, layer: PackedLayer, ids: ir.Value | None) -> tuple[ir.Value, Arrays]:
    """All rows, which fold to floats; or those at `ids`, for which a table stays packed."""
    arrays = {"packed": _packed(op, layer)}
    for role in ("positive_scale", "negative_scale"):
        arrays[role] = op.constant(getattr(layer, role)[:, None])
    packed, positive, negative = (
        x if ids is None else op("Gather", x, ids) for x in arrays.values()
    )
    rank = 1 if ids is None or ids.shape is None else len(ids.shape)
    codes = op("Cast", _unpacked(op, layer, packed, rank, {}), to=ir.DataType.FLOAT)
    if negative is not positive:
        positive = op("Where", op("Greater", codes, np.float32(0)), positive, negative)
    return op("Mul", codes, positive), arrays


def _packed(op: Operators, layer: PackedLayer) -> ir.Value:
    return op.constant(layer.packed.view(np.int8) if layer.encoding == "int8" else layer.packed)


def _unpacked(
    op: Operators, layer: PackedLayer, packed: ir.Value, rank: int, arrays: Arrays
) -> ir.Value:
    """Bytes `[..., n]`, with `rank` leading axes, to codes or to their values in any alphabets.

    No Cast may lead to a Mul or a Sub. OpenVINO takes that for dequantizing, and folds none of it.
    """
    form, length = layer.format, math.prod(layer.weight_shape[1:])
    if form.name == "int8" and "alphabets" not in arrays:
        return packed
    alphabets = arrays.get("alphabets") or op.constant(np.array([form.levels], np.int8))
    plane_bytes, index = form.row_bytes(length) // form.planes, _indices(op, packed)

    def look_up(table: ir.Value, index: ir.Value, entries: int) -> ir.Value:
        """`table` has `entries` for each alphabet."""
        if "choice" in arrays:
            assert alphabets.const_value is not None
            starts = np.arange(len(alphabets.const_value.numpy()), dtype=np.int32) * entries
            index = op("Add", index, op("Gather", starts, _indices(op, arrays["choice"])))
        return op("Gather", table, index)

    def as_rows(groups: ir.Value) -> ir.Value:
        slots = plane_bytes * form.digits_per_byte
        rows = op("Reshape", groups, integers([*[0] * rank, slots]))
        return rows if slots == length else _part(op, rows, 0, length)

    if form.name == "int8":
        positions = op("Add", index, np.int32(-form.levels[0]))
    elif form.planes == 1:
        # One look-up gives all the values of a byte.
        digits = _digits(form)
        table = op("Gather", alphabets, _indices(op, digits), axis=1)
        table = op("Reshape", table, integers([-1, form.digits_per_byte]))
        return as_rows(look_up(table, index, len(digits)))
    else:
        shares = [
            op(
                "Gather",
                _indices(op, _digits(form) * np.uint8(form.base**plane)),
                _part(op, index, plane * plane_bytes, (plane + 1) * plane_bytes),
            )
            for plane in range(form.planes)
        ]
        positions = as_rows(op("Add", *shares))
    return look_up(op("Reshape", alphabets, integers([-1])), positions, len(form.levels))


def _indices(op: Operators, x: Operand) -> ir.Value:
    return op("Cast", x, to=ir.DataType.INT32)


def _part(op: Operators, x: ir.Value, start: int, end: int) -> ir.Value:
    return op("Slice", x, integers([start]), integers([end]), integers([-1]))


def _digits(form: WeightFormat) -> NDArray[np.uint8]:
    """`[bytes, digits_per_byte]`. A digit that no code has, as int4's last, is lowered to one."""
    places = form.base ** np.arange(form.digits_per_byte + 1)
    digits = np.arange(places[-1])[:, None] // places[:-1] % form.base
    return np.asarray(digits.clip(max=len(form.levels) - 1), np.uint8)
