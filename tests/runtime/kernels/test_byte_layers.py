"""Nodes on byte grids give the bytes of onnxruntime's own QLinearConv and QLinearAdd."""

import platform
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.layers import KERNEL_DOMAIN
from tests.coded_samples import bell_codes
from tests.runtime.kernels.sessions import load

F32 = np.float32
INPUT_SCALE, RESIDUAL_SCALE, SUM_SCALE, OUTPUT_SCALE = F32([0.031, 0.023, 0.037, 0.029])
RESIDUAL_ZERO, SUM_ZERO = 77, 131
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
TABLES = {"gelu": "Gelu", "hardswish": "HardSwish", "silu": "Sigmoid"}


def model_of(nodes, feed, constants, output_type=TensorProto.UINT8):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    output = helper.make_tensor_value_info("y", output_type, None)
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    domains = {"": 20, "com.microsoft": 1, KERNEL_DOMAIN: 1}
    return helper.make_model(
        helper.make_graph(nodes, "graph", inputs, [output], tensors),
        opset_imports=[helper.make_opsetid(*entry) for entry in domains.items()],
        ir_version=9,
    )


def own_node(op_type, inputs, **attributes):
    attributes = {name: value for name, value in attributes.items() if value is not None}
    return helper.make_node(op_type, inputs, ["y"], "layer", None, KERNEL_DOMAIN, **attributes)


def standard(op_type, inputs, constants=None, domain="", **attributes):
    """Run one of onnxruntime's operators on its tensors, in the order of their names."""
    values = {**inputs, **(constants or {})}
    node = helper.make_node(op_type, sorted(values), ["y"], domain=domain, **attributes)
    model = model_of([node], inputs, constants or {}, TensorProto.UNDEFINED)
    model.graph.output[0].ClearField("type")
    return load(model).run(None, inputs)[0]


def in_order(*values, first=0):
    return {f"input{number}": value for number, value in enumerate(values, first)}


def quantize_linear(x, scale, zero):
    return standard("QuantizeLinear", in_order(x), in_order(scale, np.uint8(zero), first=1))


@dataclass
class ByteLayer:
    encoding: str = "coded"
    top: int = 64  # Beyond it onnxruntime saturates on a processor without VNNI.
    factors: tuple[int, int] = (1, 1)
    shape: tuple[int, ...] = (83, 32, 3, 3)
    group: int = 1
    stride: int = 1
    levels: int = 256
    zero: int = 90
    activation: str = "none"
    adds: bool = False
    pools: bool = False
    output_levels: int = 256
    output_zero: int = 40
    overrides: dict = field(default_factory=dict)

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.codes = bell_codes(self.shape, max(self.top / 6, 1), self.top)
        if self.encoding == "binary":
            self.codes[self.codes == 0] = 1
        self.weights = self.codes * np.where(self.codes > 0, *self.factors)
        gain = 50 / self.levels / np.sqrt(np.square(self.codes, dtype=F32)[0].sum() + 1)
        signs = rng.choice([-1, 1], self.shape[0])
        self.scale = (rng.uniform(1, 3, self.shape[0]) * signs * gain).astype(F32)
        self.bias = rng.standard_normal(self.shape[0], F32)
        self.geometry = {
            "strides": [self.stride] * 2,
            "pads": [self.shape[2] // 2] * 4,
            "dilations": [1, 1],
            "group": self.group,
        }
        size = (2, 13, 10, self.shape[1] * self.group)
        self.feed = {"x": rng.integers(self.levels, size=size, dtype=np.uint8)}
        if self.adds:
            self.feed["residual"] = rng.integers(256, size=(*size[:3], self.shape[0]), dtype="u1")

    def model(self, gives="bytes"):
        ending = "_add" * self.adds + "_pool" * self.pools
        constants = {
            "packed": CODECS[self.encoding].pack(self.codes.reshape(self.shape[0], -1)),
            "positive": self.scale,
            "negative": self.scale * F32(self.factors[1] / self.factors[0]),
            "bias": self.bias,
            "input_scale": INPUT_SCALE,
            "output_scale": OUTPUT_SCALE,
        }
        attributes = {
            "variant": f"Conv2d_{self.encoding}_bytes_{self.activation}{ending}_{gives}",
            "format_version": 3,
            "weight_shape": self.shape,
            "factors": self.factors,
            "input_levels": self.levels,
            "zero_point": self.zero,
            "output_levels": self.output_levels,
            "output_zero_point": self.output_zero,
            "residual_scale": float(RESIDUAL_SCALE),
            "residual_zero_point": RESIDUAL_ZERO,
            "sum_scale": float(SUM_SCALE),
            "sum_zero_point": SUM_ZERO,
            "pool_shape": POOL["kernel_shape"],
            "pool_strides": POOL["strides"],
            "pool_pads": POOL["pads"],
            "ceil_mode": 0,
            **self.geometry,
        }
        for name, value in self.overrides.items():
            (constants if name in constants else attributes)[name] = value
        inputs = ["x", *list(constants)[:5], "", "residual" * self.adds, "output_scale"]
        if gives == "float":
            node = own_node("BytesToFloatsV3_23", inputs[:6], **attributes)
            return model_of([node], self.feed, constants, TensorProto.FLOAT)
        return model_of([own_node("BytesToBytesV3_0", inputs, **attributes)], self.feed, constants)

    def expected(self):
        """What onnxruntime's integer operators give."""
        output_grid = OUTPUT_SCALE, np.uint8(self.output_zero)
        sum_grid = SUM_SCALE, np.uint8(SUM_ZERO)
        step = self.scale / F32(self.factors[0])
        constants = in_order(
            INPUT_SCALE, np.uint8(self.zero),
            self.weights.astype(np.int8), step, np.zeros(len(step), np.int8),
            *(sum_grid if self.adds or self.activation in TABLES else output_grid),
            np.rint(self.bias / (step * INPUT_SCALE)).astype(np.int32), first=1,
        )  # fmt: skip
        feed = {name: x.transpose(0, 3, 1, 2).copy() for name, x in self.feed.items()}
        y = standard("QLinearConv", in_order(feed["x"]), constants, **self.geometry)
        if self.adds:
            added = feed["residual"], RESIDUAL_SCALE, np.uint8(RESIDUAL_ZERO)
            constants = in_order(*sum_grid, *added, *output_grid, first=1)
            y = standard("QLinearAdd", in_order(y), constants, "com.microsoft")
        if self.activation in TABLES:
            x = (y.astype(F32) - SUM_ZERO) * SUM_SCALE
            y = standard(TABLES[self.activation], in_order(x))
            y = quantize_linear(x * y if self.activation == "silu" else y, *output_grid)
        if self.activation in ("relu", "relu6"):
            limits = F32([0, 6 if self.activation == "relu6" else np.inf])
            y = y.clip(*quantize_linear(limits, *output_grid))
        y = y.clip(0, self.output_levels - 1)
        return (standard("MaxPool", in_order(y), **POOL) if self.pools else y).transpose(0, 2, 3, 1)


WEIGHTS = [
    ByteLayer("ternary", 1, (32, 32), zero=255),
    ByteLayer("binary", 1, (32, 32)),
    ByteLayer("ternary", 1, (12, 56), zero=128),
    ByteLayer("ternary", 1, (8, 6), levels=64, zero=63),
    ByteLayer("ternary2", 4, (16, 16), stride=2),
    ByteLayer("int4", 7, (8, 8), levels=64, zero=5),
    ByteLayer("int8", shape=(40, 3, 7, 7), stride=2),
    ByteLayer(top=1, factors=(3, 5)),
    ByteLayer(top=30, factors=(2, 2), shape=(24, 144, 1, 1)),
    ByteLayer(top=127, levels=64, zero=0),
    ByteLayer(shape=(83, 1, 3, 3), group=83),
    ByteLayer(shape=(96, 1, 5, 5), group=96, stride=2),
]
ENDINGS = [
    *({"activation": name} for name in ["none", "relu", "relu6", *TABLES]),
    *({"activation": name, "adds": True} for name in ["none", "relu", "relu6"]),
    {"activation": "relu", "pools": True},
]


def assert_same_bytes(layer):
    expected = layer.expected()
    assert len(np.unique(expected)) > 20
    for instruction_set in ("", "reference"):
        found = load(layer.model(), instruction_set).run(None, layer.feed)[0]
        if platform.machine() == "x86_64":
            np.testing.assert_array_equal(found, expected)
        else:  # There QLinearAdd orders its float operations differently.
            np.testing.assert_allclose(found.astype(int), expected, atol=1)


@pytest.mark.parametrize("layer", WEIGHTS, ids=lambda x: f"{x.encoding}-{x.top}-{x.shape}")
def test_every_product_equals_qlinearconv(layer):
    assert_same_bytes(layer)


@pytest.mark.parametrize("ending", ENDINGS, ids=str)
def test_every_ending_equals_onnxruntimes_operators(ending):
    assert_same_bytes(ByteLayer(**ending))
    assert_same_bytes(ByteLayer(levels=64, zero=9, output_levels=64, output_zero=3, **ending))
    assert_same_bytes(ByteLayer(shape=(83, 1, 3, 3), group=83, **ending))


@pytest.mark.parametrize("layer", WEIGHTS[1:3] + WEIGHTS[-3:-1], ids=lambda x: x.encoding)
def test_bytes_to_floats_equal_a_float_convolution(layer):
    x = (layer.feed["x"].transpose(0, 3, 1, 2).astype(F32) - layer.zero) * INPUT_SCALE
    weights = layer.weights.astype(F32) * (layer.scale / layer.factors[0]).reshape(-1, 1, 1, 1)
    expected = standard("Conv", in_order(x.copy(), weights, layer.bias), **layer.geometry)
    found = load(layer.model("float")).run(None, layer.feed)[0]
    np.testing.assert_allclose(found, expected.transpose(0, 2, 3, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("levels", "zero"), [(256, 0), (256, 131), (256, 255), (64, 7)])
@pytest.mark.parametrize("perm", [(0, 2, 3, 1), (0, 1, 2, 3)])
def test_quantize_equals_quantizelinear(levels, zero, perm):
    x = np.random.default_rng(0).integers(-600, 600, (2, 3, 19, 23)).astype(F32) / 2 * INPUT_SCALE
    x.flat[[5, 700, 701, -1]] = np.inf, -np.inf, 1e30, np.nan
    node = own_node(
        "Quantize_bytes", ["x", "scale"], format_version=3, perm=perm, output_levels=levels,
        output_zero_point=zero,
    )  # fmt: skip
    found = load(model_of([node], {"x": x}, {"scale": INPUT_SCALE})).run(None, {"x": x})[0]
    expected = quantize_linear(x, INPUT_SCALE, zero).clip(0, levels - 1)
    expected.flat[-1] = 0
    np.testing.assert_array_equal(found, expected.transpose(perm))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("format_version", 2, "needs version 3"),
        ("variant", "Conv2d_coded_bytes_silu_add_bytes", "variant does not name"),
        ("variant", "Conv2d_coded_bytes_none_add_float", "variant does not name"),
        ("input_levels", 255, "input_levels cannot be 255"),
        ("output_levels", 3, "output_levels cannot be 3"),
        ("zero_point", 64, "zero_point cannot be 64"),
        ("output_zero_point", -1, "output_zero_point cannot be -1"),
        ("residual_zero_point", 256, "residual_zero_point cannot be 256"),
        ("sum_zero_point", 256, "sum_zero_point cannot be 256"),
        ("sum_scale", 0.0, "sum_scale must be finite and above 0"),
        ("sum_scale", None, "sum_scale is missing"),
        ("factors", [0, 1], "factors is"),
        ("factors", [3, 3], "power of two"),
        ("factors", [1, 2], "factors must be equal"),
        ("factors", [8, 8], "beyond 127"),
        ("positive", np.zeros(83, F32), "finite and not 0"),
        ("bias", np.full(83, 1e9, F32), "more than 2.30 steps"),
        ("bias", np.full(83, np.nan, F32), "more than 2.30 steps"),
        ("output_scale", F32(1e-40), "output_scale is too small"),
    ],
)
def test_bad_files_are_refused(name, value, message):
    layer = replace(ByteLayer(top=30, levels=64, zero=0, adds=True), overrides={name: value})
    with pytest.raises(Exception, match=f"layer layer: .*{message}"):
        load(layer.model())
