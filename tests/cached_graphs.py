"""A decoder with a cache, written by hand in ONNX, and the `portable` file that it becomes."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.targets.portable.target import TARGET
from quantize_tool.targets.writing import tidy

PASTS = "past_key_values.0.key", "past_key_values.0.value"
VOCABULARY = 11
_TEXT = """<ir_version: 9, opset_import: ["" : 20]>
decoder (int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, n] position_ids,
    float[b, 2, p, 16] past_key, float[b, 2, p, 16] past_value)
    => (float[b, n, 11] logits, float[b, 2, t, 16] keys, float[b, 2, t, 16] values)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3},
 int64[1] last = {-1}, int64[1] half = {8}, int64[1] end = {99}, int64[2] outer = {1, 2},
 int64[2] inner = {1, 3}, int64[3] widths = {64, 32, 32}, int64[4] four = {0, 0, 4, 16},
 int64[4] pair = {0, 0, 2, 16}, int64[5] twice = {1, 1, 2, 1, 1}, int64[4] all = {0, 4, -1, 16},
 int64[3] joined = {0, 0, 64}, float square = {2}, float tiny = {0.01}, float nought = {0},
 float lowest = {-1e30}, float scale = {0.25}, int64 unit = {1},
 float[b, 2, 2, t, 16] wide_keys, float[b, 2, 2, t, 16] wide_values,
 float[b, 4, t, 16] all_keys, float[b, 4, t, 16] all_values, float[b, 1, n, t] mask>
{
    x = Gather(table, input_ids)
    squares = Pow(x, square)
    mean = ReduceMean(squares, last)
    padded = Add(mean, tiny)
    root = Sqrt(padded)
    inverse = Reciprocal(root)
    normal = Mul(x, inverse)
    scaled = Mul(gain, normal)
    projected = MatMul(scaled, projection)
    q, k, v = Split<axis=2>(projected, widths)
    positions = Cast<to=1>(position_ids)
    column = Unsqueeze(positions, inner)
    angles = Mul(column, frequencies)
    cos = Cos(angles)
    sin = Sin(angles)
    q4 = Reshape(q, four)
    k4 = Reshape(k, pair)
    v4 = Reshape(v, pair)
    vt = Transpose<perm=[0, 2, 1, 3]>(v4)
    ROTATIONS
    keys = Concat<axis=2>(past_key, kr)
    values = Concat<axis=2>(past_value, vt)
    open_keys = Unsqueeze(keys, two)
    open_values = Unsqueeze(values, two)
    wide_keys = Expand(open_keys, twice)
    wide_values = Expand(open_values, twice)
    all_keys = Reshape(wide_keys, all)
    all_values = Reshape(wide_values, all)
    counts = CumSum(attention_mask, unit)
    key_counts = Unsqueeze(counts, outer)
    query_counts = Unsqueeze(position_ids, inner)
    reach = Add(query_counts, one)
    earlier = LessOrEqual(key_counts, reach)
    flags = Cast<to=9>(attention_mask)
    real = Unsqueeze(flags, outer)
    seen = And(earlier, real)
    mask = Where(seen, nought, lowest)
    turned = Transpose<perm=[0, 1, 3, 2]>(all_keys)
    products = MatMul(qr, turned)
    scores = Mul(products, scale)
    masked = Add(scores, mask)
    shares = Softmax(masked)
    mixed = MatMul(shares, all_values)
    back = Transpose<perm=[0, 2, 1, 3]>(mixed)
    rows = Reshape(back, joined)
    logits = MatMul(rows, head)
}"""
_ROTATION = """
    @t = Transpose<perm=[0, 2, 1, 3]>(@4)
    @first = Slice(@t, zero, half, three)
    @second = Slice(@t, half, end, three)
    @negated = Neg(@second)
    @swapped = Concat<axis=3>(@negated, @first)
    @along = Mul(@t, cos)
    @across = Mul(@swapped, sin)
    @r = Add(@along, @across)
"""


def plain_decoder(*changes):
    """Each change is some of the text above, and what to put in its place."""
    text = _TEXT.replace("ROTATIONS", "".join(_ROTATION.replace("@", x) for x in "qk"))
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    shapes = {"table": (VOCABULARY, 8), "gain": (8,), "projection": (8, 128), "frequencies": (16,)}
    for name, shape in (shapes | {"head": (64, VOCABULARY)}).items():
        array = rng.normal(0, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model = ir.from_proto(onnx.shape_inference.infer_shapes(model))
    ends = *model.graph.inputs[3:], *model.graph.outputs[1:]
    for value, name in zip(ends, (*PASTS, "present.0.key", "present.0.value"), strict=True):
        value.name = name
    return ir.to_proto(model)


def fused(plain):
    model = ir.from_proto(onnx.load_model_from_string(plain.SerializeToString()))
    graph = LayerGraph(model, SimpleNamespace(layers=[], input_shapes=[], roundings={}))
    for rewrite in (*TARGET.passes, TARGET.write):
        rewrite(graph)
    tidy(
        model, *([value.name for value in ends] for ends in (plain.graph.input, plain.graph.output))
    )
    return ir.to_proto(model)


def saved(model, folder):
    (folder / "onnx").mkdir(parents=True)
    onnx.save(model, folder / "onnx" / "model.onnx")
    return folder


def logits_of(steps, lengths=(20, 1, 1, 3)):
    """Of two rows, the second with padding on its left, in steps of these lengths."""
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=(2, sum(lengths)))
    mask = (np.arange(sum(lengths)) >= np.array([[0], [2]])).astype(np.int64)
    parts = (np.split(x, np.cumsum(lengths)[:-1], axis=1) for x in (tokens, mask))
    steps.start({})
    return np.concatenate([steps.step(*part) for part in zip(*parts, strict=True)], axis=1)
