"""Let coded layers share streams, since without functions each stream needs its own decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantize_tool.formats.codecs.coded.operators import MOST_BYTES_FOR_FLOAT_SUMS
from quantize_tool.formats.layers import PackedLayer
from quantize_tool.targets.operators import Operators

#: Sharing may add this much to the entropy: a decoder's nodes take about 5 kB, and a stream's
#: tuples win back some of what the mixing loses.
_MOST_ADDED_BITS = 8 * 10_000
#: Of entropy in a shared stream, so that OpenVINO can fold it.
_MOST_BITS = 7 * MOST_BYTES_FOR_FLOAT_SUMS
#: A shared stream's codes exist twice while it is cut up.
_MOST_CODES = 1 << 24


@dataclass(frozen=True)
class Share:
    """A layer's codes as one axis, and where they lie in a stream of `total` codes."""

    codes: ir.Value
    packed: ir.Value
    first: int
    total: int


class Streams:
    """The streams of a graph's layers. Each is decoded where its first layer is asked for."""

    def __init__(self, op: Operators, layers: Sequence[PackedLayer]) -> None:
        self._op, self._shares = op, dict[str, Share]()
        distinct: dict[tuple[object, ...], list[PackedLayer]] = {}
        for layer in layers:
            if layer.weight.is_stream:
                key = layer.encoding, layer.packed.tobytes(), layer.weight.row_length
                distinct.setdefault(key, []).append(layer)
        #: By name, the first layer with the same codes, such as another call of one weight.
        self._owners = {layer.name: same[0] for same in distinct.values() for layer in same}
        groups = _alike([same[0] for same in distinct.values()])
        self._groups = {layer.name: group for group in groups for layer in group}

    def share(self, layer: PackedLayer) -> Share | None:
        """None for a layer of a fixed width."""
        if not layer.weight.is_stream:
            return None
        owner = self._owners[layer.name].name
        if owner not in self._shares:
            self._decode(self._groups[owner])
        return self._shares[owner]

    def _decode(self, layers: list[PackedLayer]) -> None:
        op, codec, sizes = self._op, layers[0].weight.codec, [x.codes.size for x in layers]
        stream = layers[0].packed
        if len(layers) > 1:
            stream = codec.pack(np.concatenate([x.codes.ravel() for x in layers])[None])
        packed, total, first = op.constant(stream), sum(sizes), 0
        whole = codec.decode_as(op, packed, op.constant([total]))
        parts = op.outputs(len(sizes), "Split", whole, sizes) if len(layers) > 1 else [whole]
        for layer, part, size in zip(layers, parts, sizes, strict=True):
            self._shares[layer.name] = Share(part, packed, first, total)
            first += size


def _alike(layers: list[PackedLayer]) -> list[list[PackedLayer]]:
    """Join the two groups whose codes are most alike, for as long as that pays."""
    histograms = [np.bincount(x.codes.view(np.uint8).ravel(), minlength=256) for x in layers]
    counts = np.array(histograms).reshape(-1, 256)
    order = np.argsort(_bits(counts) / counts.sum(1).clip(1), kind="stable")
    counts, groups = counts[order], [[layers[number]] for number in order]
    while len(groups) > 1:
        joined, own = counts[:-1] + counts[1:], _bits(counts)
        added = (bits := _bits(joined)) - own[:-1] - own[1:]
        added[(bits > _MOST_BITS) | (joined.sum(1) > _MOST_CODES)] = np.inf
        if added[best := int(added.argmin())] > _MOST_ADDED_BITS:
            break
        groups[best] += groups.pop(best + 1)
        counts = np.concatenate([counts[:best], joined[best : best + 1], counts[best + 2 :]])
    return groups


def _bits(counts: NDArray[np.intp]) -> NDArray[np.float64]:
    """The entropy of all the codes that each row counts."""
    totals = counts.sum(1, keepdims=True).clip(1)
    return np.asarray((counts * np.log2(totals / counts.clip(1))).sum(1))
