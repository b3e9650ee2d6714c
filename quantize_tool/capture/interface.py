"""What a captured model takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantize_tool.capture.batch_axis import BatchAxes
from quantize_tool.capture.conditions import Axis
from quantize_tool.capture.signature import CallSignature, Feed
from quantize_tool.capture.size_limits import SizeLimit
from quantize_tool.support.errors import InputError


@dataclass(frozen=True)
class InputSpec:
    """An input's type, example shape and free axes, with enough statistics to make up values."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    dynamic: tuple[int, ...]
    #: Mean and deviation of floats; lowest and highest of integers.
    statistics: tuple[float, float]

    @classmethod
    def of(cls, name: str, example: Tensor, dynamic: Sequence[int]) -> "InputSpec":
        values = example.detach().flatten().cpu().double()
        if example.is_floating_point() and values.isfinite().all():
            pair = values.mean(), values.std(correction=0)
        elif example.is_floating_point():
            pair = values.new_zeros(()), values.new_zeros(())  # an additive mask
        elif values.min() >= 0 and values.max() <= 1:
            pair = values[0], values[0]  # a mask: random ones could hide a whole row
        else:
            pair = values.min(), values.max()
        dtype = str(example.dtype).removeprefix("torch.")
        return cls(
            name, dtype, tuple(example.shape), tuple(dynamic), (float(pair[0]), float(pair[1]))
        )

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        dtype = getattr(torch, self.dtype)
        first, second = self.statistics
        if dtype.is_floating_point:
            return (torch.randn(self.shape, generator=generator) * second + first).to(dtype)
        return torch.randint(int(first), int(second) + 1, self.shape, generator=generator).to(dtype)


@dataclass(frozen=True)
class ModelInterface:
    """A model's flat inputs and outputs in eval mode, with their batch axes and sizes."""

    signature: CallSignature
    inputs: tuple[InputSpec, ...]
    output_names: Sequence[str]
    batch_axes: BatchAxes
    #: By the name of each output that has a batch.
    output_batch_axes: BatchAxes
    #: For the free axes that do not take every size.
    size_limits: tuple[SizeLimit, ...]
    #: Sizes past a threshold in the graph, at which a file must be tried too.
    telling_sizes: tuple[tuple[tuple[Axis, ...], int], ...]
    #: Where sizes depend on one another, the feeds on which a file is tried in place of others.
    telling_feeds: tuple[Feed, ...] = ()

    @property
    def is_batch_first(self) -> bool:
        """Whether every input has a batch, on its first axis."""
        return all(self.batch_axes.get(spec.name) == 0 for spec in self.inputs)

    def rows_in(self, feed: Feed) -> int:
        name, axis = next(iter(self.batch_axes.items()))
        return feed[name].shape[axis]

    def check_feed(self, feed: Feed) -> None:
        for spec in self.inputs:
            shape = tuple(feed[spec.name].shape)
            fixed = [axis for axis in range(len(spec.shape)) if axis not in spec.dynamic]
            if len(shape) != len(spec.shape) or any(shape[a] != spec.shape[a] for a in fixed):
                wanted = [size if axis in fixed else "any" for axis, size in enumerate(spec.shape)]
                raise InputError(
                    f"Input {spec.name} has shape {list(shape)}, but the model was converted for "
                    f"[{', '.join(map(str, wanted))}]. Give data of that shape, or convert again."
                )
        for limit in self.size_limits:
            if not limit.allows(feed):
                shapes = ", ".join(f"{name} {list(feed[name].shape)}" for name in dict(limit.axes))
                raise InputError(
                    f"The model depends on its input's size, and as it was converted, {limit}. "
                    f"It got {shapes}. Give data of such sizes, or remove the branch from forward."
                )

    def random_feed(self, rows: int, generator: torch.Generator | None = None) -> Feed:
        feed = {}
        for spec in self.inputs:
            axis = self.batch_axes.get(spec.name)
            shape = tuple(rows if at == axis else size for at, size in enumerate(spec.shape))
            feed[spec.name] = replace(spec, shape=shape).sample(generator)
        return feed
