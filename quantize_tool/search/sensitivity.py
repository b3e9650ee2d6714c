"""Measure how much each layer, at each width, changes the model's output."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize_tool.capture.site import Site
from quantize_tool.fitting import rounding
from quantize_tool.fitting.calibration import bias_of
from quantize_tool.fitting.calibrator import Calibrator
from quantize_tool.fitting.float_inputs import float_statistics, problem_for, sampler_for
from quantize_tool.fitting.grid import CodeGrid
from quantize_tool.fitting.statistics import LONGEST_BLOCK, LayerStatistics
from quantize_tool.fitting.weights import FitOptions, fit_alone, fit_weights
from quantize_tool.formats.codecs.codec import Codec
from quantize_tool.graph.architecture import work_per_row
from quantize_tool.graph.feeding import first_rows
from quantize_tool.graph.model import QuantizedModel, state_of, with_plan
from quantize_tool.graph.running import Runner
from quantize_tool.graph.walk import latent_weights
from quantize_tool.run import distributed
from quantize_tool.run.run import Run, Stage
from quantize_tool.schemes.layer_config import LayerConfig
from quantize_tool.search.widths import Frontier, Options
from quantize_tool.support.options import Option
from quantize_tool.support.seeding import own_randomness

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


def weigh_layers(calibrator: Calibrator, options: Options, run: Run) -> Frontier:
    """The best plans among these options, from each layer's measured effect."""
    reference = calibrator.feeder.model
    if saved := run.store.load("effects"):
        effects = saved[1]
    else:
        with own_randomness(calibrator.seed):
            sensitivity = Sensitivity(reference, calibrator, run.for_stage(Stage.WEIGHING_LAYERS))
            effects = distributed.from_first(sensitivity.measure(options))
        run.store.save("effects", {}, effects)
    return Frontier(reference.quantization.sites, options, effects)


@dataclass
class Sensitivity:
    reference: QuantizedModel
    #: Gives the rows, and says how errors count.
    calibrator: Calibrator
    run: Run

    @torch.no_grad()
    def measure(self, options: Mapping[str, Sequence[LayerConfig]]) -> Effects:
        """Each layer is quantized alone at its width nearest to ternary, and the model is run.

        The error in the layer's own output then carries that figure over to its other widths.
        """
        self.run.listener.progress(_STAGE, 0)
        sites = self.reference.quantization.sites
        names = [name for name, configs in options.items() if len(configs) > 1]
        affordable = _BUDGET / work_per_row(self.reference) / max(len(names), 1)
        rows = int(min(max(affordable, _LEAST_ROWS), _MOST_ROWS))
        runner = Runner(self.reference)
        batches = first_rows(self.calibrator.probe_batches(), rows)
        probes = [(batch, runner(batch.feed).outputs) for batch in batches]
        effects, count = {name: [0.0] for name in options}, len(probes)
        pace, statistics = self.run.pace(len(names)), self._statistics(names)
        for number, name in enumerate(names):
            count = pace.affordable(count)
            with pace.solving():
                found = None if self.run.is_late else next(statistics)
                model, ratios = self._quantized_alone(sites[name], options[name], found)
            runner, error = Runner(model), self.calibrator.output_error
            errors = [error(runner(b.feed).outputs, wanted, b) for b, wanted in probes[:count]]
            measured = max(float(torch.stack(errors).mean().nan_to_num(1e9, 1e9)), 0)
            effects[name] = [measured * ratio for ratio in ratios]
            pace.count_step(count)
            self.run.listener.progress(_STAGE, (number + 1) / len(names))
        if count < len(probes) or self.run.is_late:
            self.run.listener.note(
                "The time ran short while the layers were ranked, so the later ones were measured "
                f"more roughly. A longer {Option('time_limit')} may find a better model."
            )
        self.run.listener.progress(_STAGE, 1)
        return effects

    def _statistics(self, names: list[str]) -> Iterator[LayerStatistics | None]:
        """Each layer's, in as few passes over the rows as the room for Gram matrices allows."""
        sites, pending = self.reference.quantization.sites, list(names)
        while pending:
            group, room = [], _GRAM_BYTES
            while pending and room > 0:
                group.append(pending.pop(0))
                length = sites[group[-1]].size // sites[group[-1]].channels
                room -= 4 * length * min(length, LONGEST_BLOCK) + 8 * sites[group[-1]].size
            found = float_statistics(
                self.reference,
                group,
                first_rows(self.calibrator.probe_batches(), _MOST_ROWS, self.run),
                dict.fromkeys(group, _PATCHES / _MOST_ROWS),
                self.calibrator.error_weights,
                centred=[name for name in group if self._bias(name)],
            )
            yield from (found.pop(name, None) for name in group)

    def _bias(self, site: str) -> tuple[str, int] | None:
        quantization = self.reference.quantization
        calls = [call for call in quantization.eval_graph.calls if call.site == site]
        if len(calls) > 1 or not sampler_for(calls[0], quantization.sites[site]):
            return None
        trace, found = quantization.eval_graph.trace, bias_of(calls[0])
        return found and (trace.state_nodes[found[0]], found[1])

    def _quantized_alone(
        self, site: Site, configs: Sequence[LayerConfig], statistics: LayerStatistics | None
    ) -> tuple[QuantizedModel, list[float]]:
        """The model with this layer near ternary, and each width's error relative to that."""
        formats = [config.codec for config in configs]
        gauge = min(range(len(configs)), key=lambda n: abs(_bits(formats[n]) - 1.6))
        state, bias = state_of(self.reference), self._bias(site.name)
        for name in (site.parameter, *([bias[0]] if bias else ())):
            state[name] = state[name].detach().clone()
        plan = {site.name: LayerConfig(configs[gauge].scheme)}
        model = with_plan(self.reference, state, plan)
        quantizer, ((_, weight),) = (
            model.quantization.weight_quantizer(site.name),
            latent_weights(model),
        )
        weight = weight.float().clone()
        quantizer.fit(weight)
        problem = problem_for(self.reference, site, statistics, self.calibrator.error_weights)
        if not site.computed:
            if problem is None:
                latent = fit_alone(quantizer, weight)
            else:
                quick = FitOptions(thorough=False, full_variance=not site.is_last)
                latent = fit_weights(quantizer, weight, *problem, quick)
            state[site.parameter].copy_(site.from_rows(latent))
            if statistics and bias:
                state[bias[0]] += bias[1] * statistics.bias_change(quantizer(latent))
        local = _local_errors(weight, problem, formats)
        return model, [error / max(local[gauge], 1e-30) for error in local]


def _bits(form: Codec | None) -> float:
    return 32 if form is None else form.bits


def _floored(energy: Tensor) -> Tensor:
    """A dead row's error is a large share of nothing, and must not decide the layer's width."""
    return energy.clamp(min=max(_DEAD_ROW * float(energy.mean()), 1e-30))


def _local_errors(
    weight: Tensor, problem: tuple[Tensor, Tensor] | None, formats: Sequence[Codec | None]
) -> list[float]:
    """For each format, the mean share of a row's output that compensated rounding gets wrong."""
    grids = [form and CodeGrid(form) for form in formats]
    if problem is None:
        rows = weight[:: -(-len(weight) // (8 * _SAMPLED_ROWS))]
        energy = _floored(rows.square().sum(1))

        def shares(grid: CodeGrid) -> Tensor:
            step = grid.plain_step(rows)
            return (grid.nearest(rows / step) * step - rows).square().sum(1) / energy

    else:
        target, gram = problem
        target = target[:, :, :: -(-target.shape[2] // _SAMPLED_ROWS)]
        carry = rounding.error_carry(gram)
        energy = _floored((target @ gram * target).sum((1, 3)))

        def shares(grid: CodeGrid) -> Tensor:
            found = rounding.search_steps(rounding.Problem(target, gram, grid), carry, (1.0, 1.2))
            gap = found.levels * found.step - target
            return torch.sum(gap @ gram * gap, (1, 3)) / energy

    return [float(shares(grid).mean()) if grid else 0.0 for grid in grids]
