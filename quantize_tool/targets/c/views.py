"""Operators that only give another view of their input, unless its layout forces a copy."""

import itertools
import math

import numpy as np

from quantize_tool.targets.c.operands import Operands, Translation
from quantize_tool.targets.c.tensors import Tensor


def _reshape(node: Operands) -> Tensor:
    x, shape = node.tensor(), node.integers(1, "shape")
    if not node.attribute("allowzero"):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    rest = x.size // -math.prod(shape) if -1 in shape else 0
    return node.program.reshape(x, [rest if size == -1 else size for size in shape])


def _flatten(node: Operands) -> Tensor:
    x, axis = node.tensor(), node.attribute("axis", 1)
    return node.program.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def _squeeze(node: Operands) -> Tensor:
    x = node.tensor()
    axes = tuple(node.integers(1, "axes")) or None
    return node.program.reshape(x, np.broadcast_to(0, x.shape).squeeze(axes).shape)


def _unsqueeze(node: Operands) -> Tensor:
    x, axes = node.tensor(), node.integers(1, "axes")
    return node.program.reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)


def _transpose(node: Operands) -> Tensor:
    x = node.tensor()
    return x.transposed(node.attribute("perm", range(x.ndim)[::-1]))


def _expand(node: Operands) -> Tensor:
    x = node.tensor()
    return x.broadcast(np.broadcast_shapes(x.shape, tuple(node.integers(1, "shape"))))


def _tile(node: Operands) -> Tensor:
    x, repeats = node.tensor(), node.integers(1, "repeats")
    shape = [n for pair in zip(repeats, x.shape, strict=True) for n in pair]
    repeated = x.viewed(shape, [n for stride in x.strides for n in (0, stride)])
    return node.program.reshape(repeated, np.multiply(repeats, x.shape).tolist())


def _slice(node: Operands) -> Tensor:
    x, starts, ends = node.tensor(), node.integers(1, "start"), node.integers(2, "end")
    axes = node.integers(3, "axes") or range(len(starts))
    steps = node.integers(4, "step") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = x.sliced(axis, range(x.shape[axis])[start:end:step])
    return x


def _split(node: Operands) -> list[Tensor]:
    x, axis, parts = node.tensor(), node.attribute("axis", 0), len(node.node.outputs)
    sizes = node.integers(1, "sizes") or [-(-x.shape[axis] // parts)] * parts
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x.sliced(axis, range(x.shape[axis])[start:end]) for start, end in edges]


def _depth_to_space(node: Operands) -> Tensor:
    x, block = node.tensor(), node.attribute("blocksize")
    images, channels, height, width = x.shape
    channels //= block**2
    if node.attribute("mode", "DCR") == "CRD":
        split, order = (channels, block, block), (0, 1, 4, 2, 5, 3)
    else:
        split, order = (block, block, channels), (0, 3, 4, 1, 5, 2)
    x = node.program.reshape(x, (images, *split, height, width)).transposed(order)
    return node.program.reshape(x, (images, channels, height * block, width * block))


TRANSLATIONS: dict[str, Translation] = {
    "Identity": Operands.tensor,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Slice": _slice,
    "Split": _split,
    "DepthToSpace": _depth_to_space,
}
