"""Choose each layer's width for the least error in the bytes allowed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantize_tool.capture.site import Site
from quantize_tool.formats.codecs import widths
from quantize_tool.graph.integer_inputs import INT6, eight_bit_input
from quantize_tool.graph.plan import Plan
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.schemes.presets import INT8, is_coarse, width_schemes
from quantize_tool.search.frontier import Frontier

#: By layer, from narrow to wide.
Options = Mapping[str, Sequence[LayerConfig]]

#: Sizes are told apart to this part of the range between the smallest and the largest plan.
_STEPS = 1 << 15
_CURVE_POINTS = 48


def layer_bytes(site: Site, config: LayerConfig) -> int:
    has_bias = site.kind in ("conv", "linear")
    return config.stored_bytes(site.channels, site.size // site.channels, has_bias)


def plan_bytes(sites: Mapping[str, Site], plan: Plan) -> int:
    return sum(layer_bytes(sites[name], config) for name, config in plan.items())


def width_options(
    sites: Mapping[str, Site], plan: Plan, reason: str, *, only_wider: bool = False
) -> dict[str, list[LayerConfig]]:
    """Each layer at every width. At its own it keeps its scheme. A pinned one has no other."""
    options = {}
    for name, config in plan.items():
        options[name], own = [config], config.codec
        if own is None or config.pinned:
            continue
        options[name] = [
            config
            if form is own
            else _at_width(sites[name], config, width_schemes()[form.name], reason)
            for form in widths()
            if not only_wider or form.bits >= own.bits
        ]
    return options


def _at_width(site: Site, config: LayerConfig, scheme: str, reason: str) -> LayerConfig:
    activations = config.activations
    if scheme == INT8 and (is_coarse(activations) or activations == INT6):
        # Winograd takes no 8-bit weights, and they would be wasted on two or three levels.
        activations = eight_bit_input(site, activations)
    return replace(config, scheme=scheme, activations=activations, reason=reason)


def sizes_on_offer(sites: Mapping[str, Site], plan: Plan, file_bytes: int) -> dict[str, int]:
    """By width: the file with every free layer at that width, given its size under `plan`."""
    options, rest = width_options(sites, plan, ""), file_bytes - plan_bytes(sites, plan)
    return {
        width: rest + plan_bytes(sites, {n: c[min(at, len(c) - 1)] for n, c in options.items()})
        for at, width in enumerate(width_schemes())
    }


class WidthFrontier(Frontier):
    """A knapsack over each layer's widths."""

    fills, quick_fits, kept_by_tuning = 0.95, 4, 0.4

    def __init__(
        self, sites: Mapping[str, Site], options: Options, effects: Mapping[str, Sequence[float]]
    ) -> None:
        self._sites, self._options, self._effects = sites, options, effects
        sizes = {n: [layer_bytes(sites[n], c) for c in configs] for n, configs in options.items()}
        least = sum(map(min, sizes.values()))
        unit = max(1, (sum(map(max, sizes.values())) - least) // _STEPS)
        self._costs = {n: [-((min(s) - size) // unit) for size in s] for n, s in sizes.items()}
        count = sum(map(max, self._costs.values())) + 1
        self._errors, self._bytes = np.full(count, np.inf), np.zeros(count, np.int64)
        self._errors[0] = 0
        self._picks = {}
        for name, costs in self._costs.items():
            # What `roll` brings round is infinite: no earlier layers reach that far.
            errors = [
                np.roll(self._errors, c) + e for c, e in zip(costs, effects[name], strict=True)
            ]
            totals = [np.roll(self._bytes, c) + s for c, s in zip(costs, sizes[name], strict=True)]
            picks = np.argmin(errors, 0)
            self._errors, self._bytes = np.choose(picks, errors), np.choose(picks, totals)
            self._picks[name] = picks.astype(np.uint8)

    def _plan(self, step: int) -> dict[str, LayerConfig]:
        plan = {}
        for name in reversed(self._costs):
            plan[name] = self._options[name][pick := self._picks[name][step]]
            step -= self._costs[name][pick]
        return dict(reversed(plan.items()))

    def within(self, most: int, least: int = 0) -> dict[str, LayerConfig]:
        fits = (self._bytes <= most) & np.isfinite(self._errors)
        fills = fits & (self._bytes >= least)
        return self._plan(
            int(np.where(fills if fills.any() else fits, self._errors, np.inf).argmin())
        )

    def smallest(self, error: float) -> dict[str, LayerConfig]:
        return self._plan(int((self._errors <= max(error, self._errors.min())).argmax()))

    def bytes_of(self, plan: Plan) -> int:
        return plan_bytes(self._sites, plan)

    def errors_of(self, plan: Plan) -> dict[str, float]:
        return {n: self._effects[n][self._options[n].index(config)] for n, config in plan.items()}

    def curve(self) -> list[tuple[int, float]]:
        best = np.minimum.accumulate(self._errors)
        steps = np.flatnonzero(np.diff(best, prepend=np.inf) < 0)
        marks = np.geomspace(self._bytes[steps[0]], self._bytes[steps[-1]], _CURVE_POINTS)
        chosen = np.unique(np.abs(self._bytes[steps] - marks[:, None]).argmin(1))
        return [(int(self._bytes[step]), float(best[step])) for step in steps[chosen]]
