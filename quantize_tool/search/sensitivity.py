"""Measure how much each layer, at each width, changes the model's output."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.capture.sites import Site
from quantize_tool.fitting import rounding
from quantize_tool.fitting.calibration import bias_of, first_rows
from quantize_tool.fitting.error_weights import ErrorWeights, OutputError
from quantize_tool.fitting.float_inputs import float_statistics, problem_for, sampler_for
from quantize_tool.fitting.grid import Grid
from quantize_tool.fitting.statistics import LONGEST_BLOCK, LayerStatistics
from quantize_tool.fitting.weights import Aims, fit_alone, fit_weights
from quantize_tool.formats.weight_formats import WeightFormat
from quantize_tool.graph.architecture import work_per_row
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import latent_weights
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.support.batches import FeedBatch
from quantize_tool.support.listener import Listener

#: By layer: the error in the model's output for each of its options, with all others in float.
Effects = dict[str, list[float]]

_STAGE = "Weighing layers"
#: Multiply-adds of forward passes to spend: a count, not a time, so that runs are repeatable.
_BUDGET = 2.5e12
_LEAST_ROWS, _MOST_ROWS = 16, 256
_PATCHES = 16384
_GRAM_BYTES = 1 << 30
#: Weight rows that stand for a layer when its widths are compared.
_SAMPLED_ROWS = 128
#: Of the mean energy of a row's output.
_DEAD_ROW = 1e-4


@dataclass
class Sensitivity:
    reference: QuantizedModel
    #: Gives the same batches each time that it is called.
    batches: Callable[[], Iterable[FeedBatch]]
    error: OutputError
    weights: Mapping[str, ErrorWeights]
    listener: Listener
    deadline: float = math.inf

    @torch.no_grad()
    def measure(self, options: Mapping[str, Sequence[LayerConfig]]) -> Effects:
        """Each layer is quantized alone at its width nearest to ternary, and the model is run.

        The error in the layer's own output then carries that figure over to its other widths.
        """
        self.listener.progress(_STAGE, 0)
        sites = self.reference.quantization.capture.sites
        names = [name for name, configs in options.items() if len(configs) > 1]
        affordable = _BUDGET / work_per_row(self.reference) / max(len(names), 1)
        rows = int(min(max(affordable, _LEAST_ROWS), _MOST_ROWS))
        runner = Runner(self.reference)
        self._probes = [(b, runner(b.feed).outputs) for b in first_rows(self.batches(), rows)]
        effects, started = {name: [0.0] for name in options}, time.monotonic()
        was_hurried = False
        for number, (name, statistics) in enumerate(self._statistics(names)):
            share = (number + 1) / len(names)
            if time.monotonic() > started + (share + 0.3) / 1.3 * (self.deadline - started):
                was_hurried, self._probes = True, self._probes[: max(1, len(self._probes) // 2)]
            statistics = None if time.monotonic() > self.deadline else statistics
            effects[name] = self._effects(sites[name], options[name], statistics)
            self.listener.progress(_STAGE, share)
        if was_hurried:
            self.listener.note(
                "The time ran short while the layers were ranked, so the later ones were measured "
                "more roughly. A longer --time-limit may find a better model."
            )
        self.listener.progress(_STAGE, 1)
        return effects

    def _statistics(self, names: list[str]) -> Iterator[tuple[str, LayerStatistics | None]]:
        """In as few passes over the rows as the room for Gram matrices allows."""
        sites, pending = self.reference.quantization.capture.sites, list(names)
        while pending:
            group, room = [], _GRAM_BYTES
            while pending and room > 0:
                group.append(pending.pop(0))
                length = sites[group[-1]].size // sites[group[-1]].channels
                room -= 4 * length * min(length, LONGEST_BLOCK) + 8 * sites[group[-1]].size
            found = float_statistics(
                self.reference,
                group,
                first_rows(self.batches(), _MOST_ROWS, self.deadline),
                dict.fromkeys(group, _PATCHES / _MOST_ROWS),
                self.weights,
                centred=[name for name in group if self._bias(name)],
            )
            yield from ((name, found.pop(name, None)) for name in group)

    def _bias(self, site: str) -> tuple[str, int] | None:
        quantization = self.reference.quantization
        calls = [call for call in quantization.eval_graph.calls if call.site == site]
        if len(calls) > 1 or not sampler_for(calls[0], quantization.capture.sites[site]):
            return None
        trace, found = quantization.eval_graph.trace, bias_of(calls[0])
        return found and (trace.state_names[trace.state_nodes.index(found[0])], found[1])

    def _effects(
        self, site: Site, configs: Sequence[LayerConfig], statistics: LayerStatistics | None
    ) -> list[float]:
        formats = [config.format for config in configs]
        gauge = min(range(len(configs)), key=lambda n: abs(_bits(formats[n]) - 1.6))
        state, bias = state_of(self.reference), self._bias(site.name)
        for name in (site.parameter, *([bias[0]] if bias else ())):
            state[name] = state[name].detach().clone()
        plan = {site.name: LayerConfig(configs[gauge].scheme)}
        model = QuantizedModel(self.reference.quantization.capture, state, plan).eval()
        quantizer, ((_, weight),) = (
            model.quantization.weight_quantizer(site.name),
            latent_weights(model),
        )
        weight = weight.float().clone()
        quantizer.fit(weight)
        problem = problem_for(self.reference, site, statistics, self.weights)
        if not site.computed:
            if problem is None:
                latent = fit_alone(quantizer, weight)
            else:
                latent = fit_weights(quantizer, weight, *problem, Aims(False, not site.is_last))
            state[site.parameter].copy_(site.from_rows(latent))
            if statistics and bias:
                state[bias[0]] += bias[1] * statistics.bias_change(quantizer(latent))
        runner = Runner(model)
        errors = [self.error(runner(b.feed).outputs, wanted, b) for b, wanted in self._probes]
        measured = max(float(torch.stack(errors).mean().nan_to_num(1e9, 1e9)), 0)
        local = _local_errors(weight, problem, formats)
        return [measured * error / max(local[gauge], 1e-30) for error in local]


def _bits(form: WeightFormat | None) -> float:
    return 32 if form is None else form.bits


def _floored(energy: Tensor) -> Tensor:
    """A dead row's error is a large share of nothing, and must not decide the layer's width."""
    return energy.clamp(min=max(_DEAD_ROW * float(energy.mean()), 1e-30))


def _local_errors(
    weight: Tensor, problem: tuple[Tensor, Tensor] | None, formats: Sequence[WeightFormat | None]
) -> list[float]:
    """For each format, the mean share of a row's output that compensated rounding gets wrong."""
    grids = [form and Grid(form) for form in formats]
    if problem is None:
        rows = weight[:: -(-len(weight) // (8 * _SAMPLED_ROWS))]
        energy = _floored(rows.square().sum(1))

        def shares(grid: Grid) -> Tensor:
            step = grid.plain_step(rows)
            return (grid.nearest(rows / step) * step - rows).square().sum(1) / energy

    else:
        target, gram = problem
        target = target[:, :, :: -(-target.shape[2] // _SAMPLED_ROWS)]
        spread = rounding.spread_of(gram)
        energy = _floored((target @ gram * target).sum((1, 3)))

        def shares(grid: Grid) -> Tensor:
            found = rounding.search_steps(rounding.Problem(target, gram, grid), spread, (1.0, 1.2))
            gap = found.levels * found.step - target
            return torch.sum(gap @ gram * gap, (1, 3)) / energy

    return [float(shares(grid).mean()) if grid else 0.0 for grid in grids]
