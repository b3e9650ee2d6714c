"""Sum a layer's curvature from the gradients of single rows of data, without forming them.

A row's gradient of the weight is G = gᵀx, for the layer's inputs x and the gradients g of its
outputs at each pixel or token. GᵀG and GGᵀ then follow from random projections of G, which keep
the patterns across positions: pooling forgives an error that changes sign from pixel to pixel.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from quantize_tool.fitting.statistics import as_blocks
from quantize_tool.support.products import add_gram, linear, symmetric

#: Vectors that wait to be multiplied together, since a short product runs slowly.
_WAITING = 1024
#: Projections for the rows' importance, which is one number a row and soon known.
_ROW_SKETCHES = 8
#: The second is times the row length over the vectors: with few, correlations are mostly noise.
_LEAST_DAMPING, _NOISE_DAMPING = 0.015, 0.3
#: A bias does nothing where the gradients of the positions cancel to this share of their energy.
_IDLE_BIAS = 1e-3


class LayerCurvature(NamedTuple):
    """An error E in a weight's rows costs about ½ Σ importance[o] E[o] inputs E[o]ᵀ."""

    #: `[groups, blocks, length, length]` with a mean diagonal of 1, or that diagonal alone.
    inputs: Tensor
    #: `[groups, rows]`.
    importance: Tensor
    #: `[groups, length]`: the input whose share of an error the bias takes up. Zero without one.
    centre: Tensor
    #: `[groups, rows]`: the curvature for a shift of each output.
    bias_importance: Tensor
    #: How many independent vectors `inputs` is worth.
    worth: Tensor

    @property
    def is_full(self) -> bool:
        return self.inputs.ndim == 4

    def without_matrix(self) -> "LayerCurvature":
        if not self.is_full:
            return self
        return self._replace(inputs=self.inputs.diagonal(dim1=2, dim2=3).clone())

    def cost_of(self, error: Tensor) -> float:
        """For an error in the rows that is as likely to add to the others as to cancel them."""
        squares = as_blocks(error.float().square().reshape(*self.importance.shape, -1))
        weighted = (squares * self.without_matrix().inputs[:, :, None]).sum((1, 3))
        return float((weighted * self.importance).sum() / 2)

    def damped_inputs(self) -> Tensor:
        """`inputs`, positive definite, and trusted less where it rests on few vectors."""
        inputs = self.inputs.clone()
        energies = inputs.diagonal(dim1=2, dim2=3) if self.is_full else inputs
        # A few outlier channels must not set the damping of all the others.
        typical = energies.clamp(max=4).mean(2, keepdim=True).clamp(min=1e-3)
        noise = _NOISE_DAMPING * inputs.shape[-1] / max(float(self.worth), 1) * self.is_full
        energies += (_LEAST_DAMPING + noise) * (energies + typical) / 2
        return inputs


class Sketch:
    """The sums for one weight. Without `is_full`, only the diagonal of the input matrix is kept."""

    def __init__(self, rows: Tensor, groups: int, is_full: bool, is_centred: bool) -> None:
        """`rows` is the weight. Only its shape and device are used."""
        self._is_full, self._is_centred, length = is_full, is_centred, rows.shape[1]
        self._importance = torch.zeros(groups, len(rows) // groups, device=rows.device)
        self._bias_importance = torch.zeros_like(self._importance)
        #: The first batch's mean input, whose removal keeps short floats exact enough.
        self._shift: Tensor | None = None
        self._order: Tensor | None = None
        self._sums = self._importance.new_zeros(groups, 1, length)
        *blocks, _, width = as_blocks(self._sums).shape
        self._inputs = self._sums.new_zeros(*blocks, *[width] * (1 + is_full))
        self._ones = self._sums.new_zeros(groups, 1, 1)
        #: What `_ones` would be if the positions' gradients neither cancelled nor added up.
        self._ones_apart = torch.zeros_like(self._ones)
        self._energies = torch.zeros(2, dtype=torch.float64)
        self._waiting: list[Tensor] = []

    def add_layer(self, x: Tensor, g: Tensor, count: int, order: Tensor | None = None) -> None:
        """Add `count` projections of each row of data.

        `x` is `[groups, rows of data, positions, length]` and is changed, and `g` has the outputs
        on its last axis. `order` brings the last axis of `x` into the weight's order.
        """
        if self._is_centred:
            if self._shift is None:
                # Padding has no gradient, and must not count.
                some, counted = (v[:, :, :: -(-x.shape[2] // 64)] for v in (x, g.any(3, True)))
                mean = (some * counted).float().sum((1, 2)) / counted.sum((1, 2)).clamp(min=1)
                self._shift = mean.to(x.dtype)
            x -= self._shift[:, None, None]
        by_output = _projections(x, _ROW_SKETCHES) @ g
        self._importance += by_output.float().square_().sum((1, 2))
        self._bias_importance += g.sum(2, dtype=torch.float32).square_().sum(1)
        mixing = _projections(g, count)
        self._ones_apart += mixing.float().square().sum((1, 2, 3)).view(-1, 1, 1)
        vectors = (mixing @ x).flatten(1, 2).float()
        if order is not None:
            vectors, self._order = vectors[..., order], order
        self._add_centred(vectors, mixing.sum(3, dtype=torch.float32).flatten(1))

    def add_depthwise(self, gradients: Tensor, bias_gradients: Tensor) -> None:
        """Add each row's whole gradient, for groups that have one output each."""
        if self._is_centred:
            self._shift = torch.zeros_like(gradients[:, 0])
        self._importance += 1
        self._bias_importance += bias_gradients.square().sum(1, keepdim=True)
        self._add_centred(gradients, bias_gradients)

    def _add_centred(self, vectors: Tensor, ones: Tensor) -> None:
        """`ones` says how many times each vector takes the bias."""
        ones = ones[:, None]
        self._ones += ones.square().sum(2, keepdim=True)
        self._sums += ones @ vectors
        self._add_vectors(vectors)

    def add_gradient(self, gradient: Tensor, rows: Tensor | None = None) -> None:
        """Add a gradient of the weight, or of some of its `rows`, which may repeat."""
        gradient, importance = gradient.float(), self._importance[0]
        rows = torch.arange(len(gradient), device=gradient.device) if rows is None else rows
        importance.index_add_(0, rows, gradient.square().sum(1))
        self._add_vectors(gradient[None].expand(len(self._importance), -1, -1))

    def _add_vectors(self, vectors: Tensor) -> None:
        energies = vectors.square().sum(2).mean(0).cpu().double()
        self._energies += torch.stack([energies.sum(), energies.square().sum()])
        if not self._is_full:
            self._inputs += as_blocks(vectors.square().sum(1, keepdim=True))[:, :, 0]
            return
        self._waiting.append(vectors)
        if sum(waiting.shape[1] for waiting in self._waiting) >= _WAITING:
            self._multiply()

    def _multiply(self) -> None:
        if self._waiting:
            add_gram(self._inputs, as_blocks(torch.cat(self._waiting, 1)))
        self._waiting = []

    def curvature(self, rows_of_data: int) -> LayerCurvature:
        """The mean over so many rows. The sums are spent."""
        self._multiply()
        inputs, length = self._inputs, self._sums.shape[2]
        inputs = diagonal = symmetric(inputs) if self._is_full else inputs
        del self._inputs
        if self._is_full:
            diagonal = inputs.diagonal(dim1=2, dim2=3)
        uncentred, centre = diagonal.sum((1, 2)), torch.zeros_like(self._sums[:, 0])
        if self._shift is not None:
            # A bias that changes nothing, as that of attention's keys, would be moved by noise.
            mean = self._sums / (self._ones + _IDLE_BIAS * self._ones_apart).clamp(min=1e-30)
            sums, means = as_blocks(self._sums), as_blocks(mean)
            inputs -= sums.mT @ means if self._is_full else (sums * means)[:, :, 0]
            shift = self._shift if self._order is None else self._shift[:, self._order]
            centre = mean[:, 0] + shift
        total = diagonal.clamp_(min=0).sum((1, 2))
        is_live = (total > 1e-6 * uncentred) & (total > 1e-30) & total.isfinite()
        scale = torch.where(is_live, length / total, 0)
        inputs.mul_(scale.view(-1, *[1] * (inputs.ndim - 1))).nan_to_num_(0, 0, 0)
        shares = self._importance / self._importance.sum(1, keepdim=True)
        found = shares * (total / length * is_live)[:, None], self._bias_importance
        importance, bias_importance = ((x / rows_of_data).nan_to_num(0, 0, 0) for x in found)
        worth = (self._energies[0] ** 2 / self._energies[1]).nan_to_num(0, 0, 0).float()
        return LayerCurvature(
            inputs, importance, centre.nan_to_num(0, 0, 0), bias_importance, worth
        )


def _projections(values: Tensor, count: int) -> Tensor:
    """At most `count` weightings m of the positions, for which mᵀm estimates values valuesᵀ."""
    positions, width = values.shape[-2:]
    if width <= min(count, positions):
        return values.mT
    if positions <= count:
        # Few positions need no chance: their own products have an exact root.
        products = values.float() @ values.float().mT
        energies = products.diagonal(dim1=-2, dim2=-1)
        energies += 1e-4 * energies + 1e-30
        root: Tensor = torch.linalg.cholesky_ex(products, upper=True)[0].nan_to_num_(0, 0, 0)
        return root.to(values.dtype)
    # One draw serves all rows of a batch: a head has as many signs to draw as it has words.
    signs = torch.randint(2, (count, width), device=values.device) * 2 - 1
    return linear(values, (signs / math.sqrt(count)).to(values.dtype)).mT
