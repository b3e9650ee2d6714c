"""Operators that work on each element alone."""

import math

import onnx_ir as ir

from quantize_tool.targets.c.calls import Map
from quantize_tool.targets.c.operands import Operands, Translation
from quantize_tool.targets.c.program import Untranslatable, constant
from quantize_tool.targets.c.tensors import Tensor

#: By ONNX operator, the function of its inputs in functions.c.
_FUNCTIONS = {
    **{
        name: f"qt_{name.lower()}"
        for name in (
            *("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos"),
            *("Atan", "Reciprocal", "Add", "Equal", "Less", "Greater", "Not", "Where", "Relu"),
            *("Sigmoid", "Tanh", "Softplus", "Softsign", "Mish"),
        )
    },
    "Sub": "qt_subtract",
    "Neg": "qt_negate",
    "LessOrEqual": "qt_at_most",
    "GreaterOrEqual": "qt_at_least",
    "And": "qt_minimum",
    "Or": "qt_maximum",
    "Xor": "qt_unequal",
    "IsNaN": "qt_is_nan",
    "PRelu": "qt_leaky_relu",
    "HardSwish": "qt_hard_swish",
}
#: The same for those whose attributes are further operands, with the attributes' defaults.
_WITH_ATTRIBUTES = {
    "LeakyRelu": ("qt_leaky_relu", {"alpha": 0.01}),
    "ThresholdedRelu": ("qt_thresholded_relu", {"alpha": 1.0}),
    "HardSigmoid": ("qt_hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "Elu": ("qt_elu", {"alpha": 1.0}),
    "Celu": ("qt_celu", {"alpha": 1.0}),
    "Selu": ("qt_selu", {"alpha": 1.67326319, "gamma": 1.05070102}),
}
#: Those that take any number of inputs.
_CHAINS = {"Sum": "qt_add", "Max": "qt_maximum", "Min": "qt_minimum"}


def _plain(node: Operands) -> Tensor:
    return node.program.map(_FUNCTIONS[node.node.op_type], *node.tensors())


def _with_attributes(node: Operands) -> Tensor:
    function, defaults = _WITH_ATTRIBUTES[node.node.op_type]
    return node.program.map(
        function, node.tensor(), *map(node.attribute, defaults, defaults.values())
    )


def _chain(node: Operands) -> Tensor:
    result, *others = node.tensors()
    for other in others:
        result = node.program.map(_CHAINS[node.node.op_type], result, other)
    return result


def _multiply(node: Operands) -> Tensor:
    """The exporter writes SiLU as x * sigmoid(x). As one function it fuses into a layer."""
    a, b = node.tensors()
    last = node.program.operations[-1] if node.program.operations else None
    if (
        isinstance(last, Map)
        and last.function == "qt_sigmoid"
        and {a, b} == {last.y, *last.operands}
    ):
        return node.program.map("qt_silu", *last.operands)
    return node.program.map("qt_multiply", a, b)


def _divide(node: Operands) -> Tensor:
    quotient = node.program.map("qt_divide", *node.tensors())
    types = (value.dtype for value in (*node.node.inputs, *node.node.outputs) if value)
    is_whole = any(dtype and dtype.is_integer() for dtype in types)
    return node.program.map("qt_truncate", quotient) if is_whole else quotient


def _power(node: Operands) -> Tensor:
    x, exponent = node.tensors()
    known = exponent.buffer.values
    if known is not None and exponent.size == 1 and exponent.ndim <= x.ndim and known[0] == 2:
        return node.program.map("qt_square", x)
    return node.program.map("qt_power", x, exponent)


def _modulo(node: Operands) -> Tensor:
    return node.program.map(
        "qt_remainder" if node.attribute("fmod") else "qt_modulo", *node.tensors()
    )


def _clip(node: Operands) -> Tensor:
    least = constant(-math.inf) if node.get(1) is None else node.tensor(1)
    most = constant(math.inf) if node.get(2) is None else node.tensor(2)
    return node.program.map("qt_clip", node.tensor(), least, most)


def _gelu(node: Operands) -> Tensor:
    is_exact = node.attribute("approximate", "none") == "none"
    return node.program.map("qt_gelu" if is_exact else "qt_gelu_tanh", node.tensor())


def _is_infinite(node: Operands) -> Tensor:
    signs = [
        s for s, name in ((1, "positive"), (-1, "negative")) if node.attribute(f"detect_{name}", 1)
    ]
    if len(signs) == 1:
        return node.program.map("qt_equal", node.tensor(), signs[0] * math.inf)
    return node.program.map("qt_is_infinite", node.tensor())


def _cast(node: Operands) -> Tensor:
    x, source = node.tensor(), node.node.inputs[0]
    before = source.dtype if source else None
    after = ir.DataType(node.attribute("to", node.node.outputs[0].dtype))
    if after == before or after in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return x
    if after == ir.DataType.BOOL:
        return node.program.map("qt_unequal", x, 0)
    if not after.is_integer():
        raise Untranslatable(
            f"it rounds to {after.name.lower()}, and the C operators have only float32"
        )
    is_whole = before is not None and not before.is_floating_point()
    return x if is_whole else node.program.map("qt_truncate", x)


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(_FUNCTIONS, _plain),
    **dict.fromkeys(_WITH_ATTRIBUTES, _with_attributes),
    **dict.fromkeys(_CHAINS, _chain),
    "Mul": _multiply,
    "Div": _divide,
    "Pow": _power,
    "Mod": _modulo,
    "Clip": _clip,
    "Gelu": _gelu,
    "IsInf": _is_infinite,
    "Cast": _cast,
    "CastLike": _cast,
}
