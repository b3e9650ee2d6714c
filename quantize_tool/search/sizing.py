"""Find the best plan whose whole file fits a size, by writing trial files."""

import copy
import math
import sys
from collections.abc import Callable
from typing import Self

import numpy as np
import torch

from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan, coded_sites
from quantize_tool.graph.walk import weight_sources
from quantize_tool.run import distributed
from quantize_tool.search.frontier import Frontier
from quantize_tool.search.space import SearchSpace
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.max_size import MaxSize
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness

_STAGE = "Choosing widths"
_TRIALS = 6
_LEAST_ERROR = 1e-30
#: A file that takes less of its allowance gets a note.
_WELL_USED = 0.95


class SizeSearch:
    """`build` converts the model by a plan, and `file_bytes` gives the size of its export.

    The smallest plan is tried at once, so that a size out of reach is refused early.
    """

    def __init__(
        self,
        space: SearchSpace,
        limit: MaxSize,
        build: Callable[[Plan], QuantizedModel],
        file_bytes: Callable[[QuantizedModel], int],
        float_bytes: int,
    ) -> None:
        self._build, self._file_bytes, self._smallest = build, file_bytes, space.smallest()
        self._settle_smallest = space.settle_smallest
        self._least = self._trial(self._smallest, space.settle_smallest)
        self.allowance = limit.bytes_allowed(float_bytes)
        if self._least > self.allowance:
            kilobytes, ratio = -(-self._least // 100) / 10, float_bytes * 10 // self._least / 10
            raise InputError(
                f"{Option('max_size', limit.text)} allows {self.allowance:,} bytes, but the "
                f"smallest file for this model takes {self._least:,}, with every free layer "
                f"{space.at_least}. Ask for "
                f"{(f'{ratio:g}x' if limit.is_ratio else f'{kilobytes:.1f}kB')} or a larger size."
            )

    def expected_error(self, frontier: Frontier) -> float:
        """About that of the best plan. It is infinite if none fits."""
        if self._least > self.allowance:
            return math.inf
        room = self.allowance - self._least + frontier.bytes_of(self._smallest)
        sizes, errors = zip(*frontier.curve(), strict=True)
        return math.exp(np.interp(room, sizes, np.log(np.maximum(errors, _LEAST_ERROR))))

    def building(self, build: Callable[[Plan], QuantizedModel]) -> Self:
        """The same search for models that are built otherwise, and so have another graph."""
        other = copy.copy(self)
        other._build = build
        other._least = other._trial(self._smallest, self._settle_smallest)
        return other

    def choose(self, frontier: Frontier, listener: Listener) -> tuple[Plan, int]:
        """The plan, and the bytes of its file that do not depend on the plan."""
        listener.progress(_STAGE, 0)
        best: Plan = self._smallest
        best_size, rest = self._least, self._least - frontier.bytes_of(best)
        # Quantized inputs narrow the largest codes, so a plan's bytes may exceed its file's.
        ceiling, tried, slack = sys.maxsize, [best], int((1 - frontier.fills) * self.allowance)
        for number in range(_TRIALS):
            listener.progress(_STAGE, number / _TRIALS)
            most = min(self.allowance - rest, ceiling)
            # The first trial shows what further functions and wider floats take.
            most -= slack // 5 * (number == 0)
            plan = distributed.from_first(
                frontier.within(most, self.allowance - rest - slack * 3 // 5)
            )
            if plan in tried:
                if number:
                    break
                continue
            tried.append(plan)
            size = self._trial(plan, frontier.settle)
            rest = size - frontier.bytes_of(plan)
            if size > self.allowance:
                ceiling = frontier.bytes_of(plan) - 1 - number * (size - self.allowance) // 2
                continue
            if size >= best_size or best is self._smallest:
                best, best_size = plan, size
            if size >= self.allowance - slack:
                break
        listener.progress(_STAGE, 1)
        is_short = best_size < _WELL_USED * self.allowance
        if is_short and frontier.bytes_of(frontier.smallest(0)) > frontier.bytes_of(best):
            listener.note(
                f"The file takes about {best_size:,} of the {self.allowance:,} bytes allowed: the "
                "layers are too few or too unequal for any choice of widths to come closer."
            )
        return best, best_size - frontier.bytes_of(best)

    def _trial(self, plan: Plan, settle: Callable[[QuantizedModel], None]) -> int:
        """A file stores equal tensors once, so these are made to differ, as fitted ones do."""
        model = self._build(plan)
        settled = weight_sources(model, coded_sites(plan))
        with own_randomness(0), torch.no_grad():
            for name, parameter in model.named_parameters():
                is_vector = parameter.is_floating_point() and parameter.ndim == 1
                if name not in settled and (parameter.requires_grad or is_vector):
                    parameter.addcmul_(
                        parameter.abs() + 1e-3, torch.randn_like(parameter), value=1e-3
                    )
            for name, buffer in model.named_buffers():
                if name.endswith(("running_mean", ".scale")):
                    buffer += 1e-3 * (buffer.abs() + 1e-3) * torch.rand_like(buffer)
        settle(model)
        return self._file_bytes(model)
