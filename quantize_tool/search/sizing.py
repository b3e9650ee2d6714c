"""Find the best plan whose whole file fits a size, by writing trial files."""

from collections.abc import Callable, Mapping

import torch

from quantize_tool.capture.site import Site
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.schemes.presets import INT8
from quantize_tool.search.widths import Frontier, layer_bytes, plan_bytes, width_options
from quantize_tool.support.errors import InputError
from quantize_tool.support.listener import Listener
from quantize_tool.support.max_size import MaxSize
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness

_STAGE = "Choosing widths"
_REASON = "chosen for the size"
_TRIALS = 6
_WELL_USED = 0.95
#: Aimed for, so that a trial that comes out a little short still uses enough.
_AIM = 0.97


class SizeSearch:
    """`build` converts the model by a plan, and `file_bytes` gives the size of its export.

    The smallest plan is tried at once, so that a size out of reach is refused early. That trial
    alone is also validated, which the second argument of `file_bytes` asks for.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        plan: Plan,
        limit: MaxSize,
        build: Callable[[Plan], QuantizedModel],
        file_bytes: Callable[[QuantizedModel, bool], int],
        float_bytes: int,
    ) -> None:
        self._sites, self._build, self._file_bytes = sites, build, file_bytes
        self.options = width_options(self._sites, plan, _REASON)
        self._smallest = {
            name: min(configs, key=lambda config: layer_bytes(self._sites[name], config))
            for name, configs in self.options.items()
        }
        self._least = self._trial(self._smallest, validates=True)
        self.allowance = limit.bytes_allowed(float_bytes)
        if self._least > self.allowance:
            kilobytes, ratio = -(-self._least // 100) / 10, float_bytes * 10 // self._least / 10
            raise InputError(
                f"{Option('max_size', limit.text)} allows {self.allowance:,} bytes, but the "
                f"smallest file for this model takes {self._least:,}, with every free layer "
                f"binary. Ask for {(f'{ratio:g}x' if limit.is_ratio else f'{kilobytes:.1f}kB')} "
                "or a larger size."
            )

    def choose(self, frontier: Frontier, listener: Listener) -> tuple[Plan, int]:
        """The plan, and the bytes of its file that are not its layers' codes and scales."""
        best: Plan = self._smallest
        best_size = size = self._least
        plan, ceiling, tried = best, self.allowance, [best]
        for number in range(_TRIALS):
            listener.progress(_STAGE, number / _TRIALS)
            rest = size - plan_bytes(self._sites, plan)
            most = min(self.allowance - rest, ceiling)
            # The first trial shows what the functions of further widths take.
            most -= (self.allowance // 100) * (number == 0)
            plan = frontier.within(most, int(_AIM * self.allowance) - rest)
            if plan in tried:
                if number:
                    break
                continue
            tried.append(plan)
            size = self._trial(plan)
            if size > self.allowance:
                ceiling = plan_bytes(self._sites, plan) - 1 - number * (size - self.allowance) // 2
                continue
            if size >= best_size:
                best, best_size = plan, size
            if size >= _WELL_USED * self.allowance:
                break
        listener.progress(_STAGE, 1)
        is_widest = all(c.scheme == INT8 or len(self.options[n]) == 1 for n, c in best.items())
        if best_size < _WELL_USED * self.allowance and not is_widest:
            listener.note(
                f"The file takes about {best_size:,} of the {self.allowance:,} bytes allowed: the "
                "layers are too few or too unequal for any choice of widths to come closer."
            )
        return best, best_size - plan_bytes(self._sites, best)

    def _trial(self, plan: Plan, validates: bool = False) -> int:
        """A file stores equal tensors once, so these are made to differ, as fitted ones do."""
        model = self._build(plan)
        with own_randomness(0), torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad or (
                    parameter.is_floating_point() and parameter.ndim == 1
                ):
                    parameter.addcmul_(
                        parameter.abs() + 1e-3, torch.randn_like(parameter), value=1e-3
                    )
            for name, buffer in model.named_buffers():
                if name.endswith(("running_mean", ".scale")):
                    buffer += 1e-3 * (buffer.abs() + 1e-3) * torch.rand_like(buffer)
        return self._file_bytes(model, validates)
