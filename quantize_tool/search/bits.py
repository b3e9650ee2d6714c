"""The plans of the fit for bits, which differ in one number: the error that each weight may add."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import torch

from quantize_tool.fitting.bit_fit import BitFit
from quantize_tool.fitting.halving import Halving
from quantize_tool.formats.codecs import CODECS
from quantize_tool.graph.model import QuantizedModel
from quantize_tool.graph.plan import Plan
from quantize_tool.graph.walk import latent_weights
from quantize_tool.schemes.presets import CODED
from quantize_tool.schemes.weights import SMALLEST_SCALE
from quantize_tool.search.frontier import Frontier

#: Beyond these errors every code is as large as it can be, or zero.
FINEST, COARSEST = 1e-30, 1e10
_HALVINGS = 18
_ROUNDINGS = 6
_CURVE_BITS = np.geomspace(0.5, 7, 16)
#: A budget looks no further down than this many bits a weight.
_FEWEST_BITS = 0.25


def at_error(plan: Plan, names: Collection[str], error: float) -> Plan:
    """The plan with these layers coded for this error."""
    scheme = f"{CODED}:{error:.4g}"
    return {n: replace(c, scheme=scheme) if n in names else c for n, c in plan.items()}


@torch.no_grad()
def settle_coarsest(model: QuantizedModel, names: Collection[str]) -> None:
    """Make the model's file as small as any fit can, with no curvature: keep a code or so a row."""
    for name, rows in latent_weights(model):
        if name in names:
            step = 1.99 * rows.abs().amax(1, keepdim=True).clamp(min=SMALLEST_SCALE)
            model.quantization.weight_quantizer(name).set_step(step)
    Halving().apply(model, names)


class BitFrontier(Frontier):
    """`free` names the layers of `start` whose error is to be chosen.

    A layer of which there are several `copies` pays as often for a bit, and so takes more error.
    """

    fills, quick_fits, kept_by_tuning = 0.996, 7, 1.0

    def __init__(
        self,
        fit: BitFit,
        start: Plan,
        free: Collection[str],
        copies: Mapping[str, int] | None = None,
    ) -> None:
        self._fit, self._start, self._free = fit, start, free
        self._copies = {name: (copies or {}).get(name, 1) for name in free}
        self._weights = sum(fit.layers[name].rows.numel() for name in free)
        self._measured: dict[str, int] = {}
        self._estimated: dict[float, tuple[float, float]] = {}
        #: The real bytes over the estimated ones, for the last plan that was rounded.
        self._correction = 1.0

    def _plan(self, error: float) -> Plan:
        plan = self._start
        for count in sorted(set(self._copies.values())):
            names = {name for name in self._free if self._copies[name] == count}
            plan = at_error(plan, names, min(error * count, COARSEST))
        return plan

    def _estimate(self, error: float) -> tuple[float, float]:
        if error not in self._estimated:
            plan = self._plan(error)
            found = {name: self._fit.estimate(name, plan[name]) for name in self._free}
            size = sum(size * self._copies[name] for name, (size, _) in found.items())
            self._estimated[error] = size, sum(added for _, added in found.values())
        return self._estimated[error]

    def _boundary(self, holds: Callable[[float], bool]) -> float:
        """The largest error for which something holds that stops holding as the error grows."""
        low, high = FINEST, COARSEST
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if holds(middle) else (low, middle)
        return low

    def _for_estimate(self, size: float) -> float:
        return self._boundary(lambda error: self._estimate(error)[0] > size)

    def within(self, most: int, least: int = 0) -> Plan:
        """Estimates lead to the size, and each real rounding corrects them."""
        least = min(least, most)
        too_fine, fitting = 0.0, COARSEST
        for _ in range(_ROUNDINGS):
            error = self._for_estimate((most + least) / 2 / self._correction)
            if not too_fine < error < fitting:
                error = math.sqrt(
                    max(too_fine, fitting / 1.2) * min(fitting, too_fine * 1.2 or fitting)
                )
            size = self.bytes_of(self._plan(error))
            self._correction = size / max(self._estimate(error)[0], 1)
            too_fine, fitting = (error, fitting) if size > most else (too_fine, error)
            if least <= size <= most or fitting == FINEST:
                break
        error = too_fine
        while fitting == COARSEST > error:
            error = min(error * max(1.2, error / too_fine), COARSEST)
            fitting = error if self.bytes_of(self._plan(error)) <= most else fitting
        return self._plan(fitting)

    def smallest(self, error: float) -> Plan:
        found = self._boundary(lambda each: self._estimate(each)[1] <= error)
        return self._plan(min(found, self._for_estimate(_FEWEST_BITS * self._weights / 8)))

    def bytes_of(self, plan: Plan) -> int:
        scheme = next((plan[name].scheme for name in self._free), "")
        if scheme not in self._measured:
            rounded = (self._fit.rounded(name, plan[name]).codes for name in self._free)
            codes = (found.to("cpu", torch.int8).numpy() for found in rounded)
            self._measured[scheme] = sum(
                CODECS[CODED].pack(x).nbytes * count
                for x, count in zip(codes, self._copies.values(), strict=True)
            )
        return self._measured[scheme]

    def errors_of(self, plan: Plan) -> dict[str, float]:
        return {name: self._fit.estimate(name, plan[name])[1] for name in self._free}

    def curve(self) -> list[tuple[int, float]]:
        ends = (self._for_estimate(bits * self._weights / 8) for bits in _CURVE_BITS[[0, -1]])
        coarse, fine = ends
        errors = np.geomspace(coarse, max(fine, coarse * 1e-5), len(_CURVE_BITS))
        found = {int(size * self._correction): added for size, added in map(self._estimate, errors)}
        return sorted(found.items())

    def settle(self, model: QuantizedModel) -> None:
        self._fit.apply(model.to(self._fit.device))
        model.cpu()
