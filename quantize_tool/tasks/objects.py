"""Find the objects in a mask, and count by size those that a model finds too.

Small objects hold few of a class's pixels, so that its IoU hardly moves when all are lost.
"""

import torch
from torch import Tensor

from quantize_tool.tasks.rare import PartKind

_AREAS = tuple(4**power for power in range(1, 8))
OBJECTS = PartKind(
    "objects of up to",
    names=tuple(f"{area:,} pixels" for area in _AREAS),
    measures=("recall of", "recall of"),
)
#: An object is found where this share of its pixels is, as a small one is nearly all edge.
_FOUND_SHARE = 0.25


def object_numbers(masks: Tensor, dimensions: int) -> Tensor:
    """For each pixel a number that it shares with the connected pixels of its class."""
    starts = torch.ones_like(masks, dtype=torch.bool)
    starts[..., 1:] = masks[..., 1:] != masks[..., :-1]
    runs = starts.flatten().cumsum(0).view(masks.shape) - 1
    roots, pairs = torch.arange(int(runs.max()) + 1), [runs.new_zeros(2, 0)]
    for axis in range(-dimensions, -1):
        mask, start, run = (x.movedim(axis, 0) for x in (masks, starts, runs))
        touch = (mask[1:] == mask[:-1]) & (start[1:] | start[:-1])
        pairs.append(torch.stack([run[1:][touch], run[:-1][touch]]))
    neighbours = torch.cat(pairs, 1)
    while not torch.equal(*(ends := roots[neighbours])):
        roots.scatter_reduce_(0, ends.amax(0), ends.amin(0), "amin")
        while not torch.equal(roots, roots[roots]):
            roots = roots[roots]
    return roots[runs]


def object_hits(
    found: tuple[Tensor, Tensor], wanted: Tensor, marked: Tensor, dimensions: int
) -> tuple[Tensor, Tensor]:
    """For each model's masks, [rows, (objects found, objects), sizes].

    Only the objects of `wanted` that have a `marked` pixel count.
    """
    wanted, marked = wanted.cpu(), marked.cpu()
    numbers = object_numbers(wanted, dimensions).flatten()
    areas = numbers.bincount()
    counted = numbers.bincount(marked.flatten().double()) > 0
    rows = torch.zeros_like(areas)
    rows[numbers] = torch.arange(len(wanted)).repeat_interleave(wanted[0].numel())
    by_size = areas[counted, None] <= torch.tensor(_AREAS)

    def hits(masks: Tensor) -> Tensor:
        covered = numbers.bincount((masks.cpu() == wanted).flatten().double())
        is_found = (covered >= _FOUND_SHARE * areas)[counted, None]
        sums = torch.zeros(len(wanted), 2, len(_AREAS), dtype=torch.float64)
        return sums.index_add_(
            0, rows[counted], torch.stack([by_size & is_found, by_size], 1).double()
        )

    return hits(found[0]), hits(found[1])
