"""The inputs that a file is validated on."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from quantize_tool.capture.signature import Feed, resize
from quantize_tool.graph.model import QuantizedModel, run
from quantize_tool.support.errors import ValidationError

#: An image of more values is validated once at its size, and otherwise on a corner of it.
_LARGE_IMAGE, _CORNER_SHARE = 1 << 20, 4


class Probe:
    """Inputs, and what PyTorch makes of them."""

    def __init__(self, model: QuantizedModel, feed: Feed) -> None:
        self.model, self.feed = model, feed

    @cached_property
    def outputs(self) -> list[Tensor]:
        with torch.no_grad():
            return run(self.model, {name: x.clone() for name, x in self.feed.items()})

    def describe(self) -> str:
        return ", ".join(f"{name} {list(x.shape)}" for name, x in self.feed.items())

    def nudged(self, generator: torch.Generator) -> "Probe":
        def nudge(x: Tensor) -> Tensor:
            return x * (1 - 0.02 * torch.rand(x.shape, generator=generator, dtype=x.dtype))

        feed = {name: nudge(x) if _is_continuous(x) else x for name, x in self.feed.items()}
        return Probe(self.model, feed)


def make_samples(
    model: QuantizedModel,
    feed: Feed,
    file_shapes: Mapping[str, Sequence[int | str]],
    batch_sizes: Sequence[int],
) -> list[Probe]:
    """The example at each batch size, and at another length or image size if the file allows."""
    if list(file_shapes) != list(feed):
        raise ValidationError(f"The file's inputs are not the model's ({', '.join(feed)}).")
    if feeds := model.quantization.interface.telling_feeds:
        return [Probe(model, each) for each in feeds]
    axes = model.quantization.interface.batch_axes
    if len(batch_sizes) > 1 and (corner := _corner_of(model, feed, file_shapes)):
        whole = Probe(model, single_rows(model, feed, 1)[0])
        return [whole, *make_samples(model, corner, file_shapes, batch_sizes)]
    samples = [
        Probe(model, feed | {n: _with_rows(feed[n], axis, rows) for n, axis in axes.items()})
        for rows in batch_sizes
    ]
    free = [
        (name, axis)
        for name, shape in file_shapes.items()
        for axis, size in enumerate(shape)
        if isinstance(size, str) and size != "batch"
    ]
    for group, size in model.quantization.interface.telling_sizes:
        other = Probe(model, dict(samples[0].feed))
        for name, axis in group:
            other.feed[name] = resize(other.feed[name], axis, size)
        samples += [other] if set(group) <= set(free) and _runs(other) else []
    for factor, extra in ((1, 1), (0.5, 0), (2, 0)) if free else ():
        other = Probe(model, dict(samples[0].feed))
        for name, axis in free:
            size = int(other.feed[name].shape[axis] * factor) + extra
            other.feed[name] = resize(other.feed[name], axis, size)
        if _runs(other):
            return [*samples, other]
    return samples


def _corner_of(
    model: QuantizedModel, feed: Feed, file_shapes: Mapping[str, Sequence[int | str]]
) -> Feed | None:
    """Part of a large image, where that is the only input and the file takes other sizes."""
    (name, x), *others = feed.items()
    is_free = x.ndim == 4 and all(isinstance(side, str) for side in file_shapes[name][2:])
    if others or not is_free or x[0].numel() <= _LARGE_IMAGE:
        return None
    corner = {name: x[..., : x.shape[2] // _CORNER_SHARE, : x.shape[3] // _CORNER_SHARE].clone()}
    return corner if _runs(Probe(model, corner)) else None


def _runs(sample: Probe) -> bool:
    try:
        return not any(output.isnan().any() for output in sample.outputs)
    except (RuntimeError, IndexError, ValueError):  # The model itself does not take this size.
        return False


def _is_continuous(x: Tensor) -> bool:
    """False for token ids and masks, which must keep their values."""
    return x.is_floating_point() and x.numel() > 0 and bool(((x != x.min()) & (x != x.max())).any())


def _with_rows(x: Tensor, axis: int, rows: int) -> Tensor:
    """Repeated rows are scaled down, as equal ones would hide a file that mixes rows up."""
    resized = resize(x, axis, rows)
    if rows > x.shape[axis] and _is_continuous(x):
        repeats = (torch.arange(rows) // x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
        return resized * (1 - repeats / (2 * rows)).to(x.dtype)
    return resized


def single_rows(model: QuantizedModel, feed: Feed, most: int) -> list[Feed]:
    """The first rows of a batch, each as a batch of one."""
    interface = model.quantization.interface
    return [
        feed
        | {name: feed[name].narrow(axis, row, 1) for name, axis in interface.batch_axes.items()}
        for row in range(min(most, interface.rows_in(feed)))
    ]
