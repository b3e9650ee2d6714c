"""Products that are standard operators: float layers, and weights without a layer of their own."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize_tool.targets.c.layers import Layer, channels_innermost, linear
from quantize_tool.targets.c.operands import Operands, Translation
from quantize_tool.targets.c.pooling import as_image, explicit_pads, windows
from quantize_tool.targets.c.program import Program, Untranslatable, constant, new_tensor
from quantize_tool.targets.c.tensors import Tensor
from quantize_tool.targets.c.weights import Matrix, Weights


def stored_matrix(weights: Weights | None) -> Matrix:
    matrix = weights and weights.matrix()
    if matrix is None:
        raise Untranslatable("its weight would have to be computed while the model runs")
    return matrix


def _convolve(
    node: Operands, x: Tensor, weights: Weights | None, strides: Any, pads: Any
) -> Tensor:
    matrix = stored_matrix(weights and weights.rearranged(channels_innermost))
    assert weights is not None
    both = windows(x.shape[2:], weights.shape[2:], strides, pads, node.attribute("dilations", ()))
    layer = Layer(matrix, node.array(2, "bias"), as_image(x), *both, node.attribute("group", 1))
    node.program.operations.append(layer)
    return layer.y if x.ndim == 4 else layer.y.at(2, 0)


def _conv(node: Operands) -> Tensor:
    strides = node.attribute("strides", ())
    return _convolve(node, node.tensor(), node.weights(1), strides, explicit_pads(node))


def _conv_transpose(node: Operands) -> Tensor:
    """A convolution with the flipped weight, over the input with zeros between its values."""
    x, weights, groups = node.tensor(), node.weights(1), node.attribute("group", 1)
    rank, stored = x.ndim - 2, node.value(1)
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    reach = np.multiply(dilations, np.subtract(stored.shape[2:], 1))
    pads = np.tile(reach, 2) - (explicit_pads(node) or 0)
    pads[rank:] += node.attribute("output_padding", 0)
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    dilated = new_tensor((*x.shape[:2], *sizes), [0, *range(2, x.ndim), 1])
    places = node.program.copy(constant(0), dilated)
    for axis, stride in enumerate(strides, 2):
        places = places.sliced(axis, range(0, dilated.shape[axis], stride))
    node.program.copy(x, places)

    def flipped(weight: NDArray[Any]) -> NDArray[Any]:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        return np.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, weight.ndim)))

    return _convolve(node, dilated, weights and weights.rearranged(flipped), (), pads.tolist())


def _matrix(node: Operands, index: int, is_transposed: bool) -> Matrix | None:
    weights = node.weights(index)
    if weights is None or len(weights.shape) != 2:
        return None
    return (weights.rearranged(np.transpose) if is_transposed else weights).matrix()


def _linear(program: Program, x: Tensor, matrix: Matrix, bias: NDArray[Any] | None) -> Tensor:
    layer = linear(matrix, bias, program.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])))
    program.operations.append(layer)
    return Tensor.dense(layer.y.buffer, (*x.shape[:-1], len(matrix.rows)))


def _dot(program: Program, a: Tensor, b: Tensor) -> Tensor:
    """Sums of products along the last axis, with broadcasting."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    y = program.along("qt_dot", -1, 1, [a.broadcast(shape), b.broadcast(shape)])
    return y.at(-1, 0)


def _product(program: Program, a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return _dot(program, a, b)
    columns = b.moved(-2, -1)
    if a.ndim == 1:
        return _dot(program, a, columns)
    return _dot(program, a.with_axes(a.ndim - 1), columns.with_axes(b.ndim - 2))


def _matmul(node: Operands) -> Tensor:
    if matrix := _matrix(node, 1, is_transposed=True):
        return _linear(node.program, node.tensor(), matrix, None)
    b = node.tensor(1)
    if b.ndim > 1 and (matrix := _matrix(node, 0, is_transposed=False)):
        return _linear(node.program, b.moved(-2, -1), matrix, None).moved(-2, -1)
    return _product(node.program, node.tensor(), b)


def _gemm(node: Operands) -> Tensor:
    program, a, bias = node.program, node.tensor(), node.get(2)
    a = a.moved(0, 1) if node.attribute("transA") else a
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    if matrix := _matrix(node, 1, is_transposed=not node.attribute("transB")):
        if isinstance(bias, np.ndarray) and bias.shape == (len(matrix.rows),) and alpha == 1:
            return _linear(program, a, matrix, beta * bias)
        y = _linear(program, a, matrix, None)
    else:
        b = node.tensor(1)
        y = _product(program, a, b.moved(0, 1) if node.attribute("transB") else b)
    y = y if alpha == 1 else program.map("qt_multiply", y, alpha)
    return y if bias is None else program.map("qt_affine", node.tensor(2), beta, y)


def _einsum(node: Operands) -> Tensor:
    program, tensors = node.program, node.tensors()
    left, arrow, result = node.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or "." in left or len(terms) > 2 or any(len(set(t)) < len(t) for t in terms):
        raise Untranslatable("it is not of the form 'ab,bc->ac', with at most two operands")
    letters = [*result, *sorted(set(left) - {",", *result})]
    aligned = []
    for x, term in zip([*tensors, constant(1)], [*terms, ""][:2], strict=False):
        order = [*term, *(letter for letter in letters if letter not in term)]
        full = x.with_axes(x.ndim, len(letters) - x.ndim)
        aligned.append(full.transposed([order.index(letter) for letter in letters]))
    shape = np.broadcast_shapes(*(x.shape for x in aligned))
    kept, length = len(result), math.prod(shape[len(result) :])
    lines = (
        program.reshape(x.broadcast(x.shape[:kept] + shape[kept:]), (*x.shape[:kept], length))
        for x in aligned
    )
    return _dot(program, *lines)


TRANSLATIONS: dict[str, Translation] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
}
