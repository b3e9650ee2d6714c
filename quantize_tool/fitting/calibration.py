"""Fit a quantized model to the float one, layer by layer.

Both models walk the same batches in step. At each layer the quantized model's real inputs, with
all the errors made so far, are fitted to the float model's outputs.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from quantize_tool.capture.nodes import arguments, bias_argument, example_shape
from quantize_tool.capture.site import Call, Site
from quantize_tool.fitting.biases import shifts_of
from quantize_tool.fitting.error_weights import ErrorWeights
from quantize_tool.fitting.lockstep import Lockstep
from quantize_tool.fitting.norms import correct_norm
from quantize_tool.fitting.patches import sampler_for
from quantize_tool.fitting.residuals import find_residual
from quantize_tool.fitting.sketches import LayerCurvature
from quantize_tool.fitting.statistics import LONGEST_BLOCK, LayerStatistics, as_blocks
from quantize_tool.fitting.weights import FitOptions, fit_alone, fit_weights
from quantize_tool.graph.architecture import tracked_norms
from quantize_tool.graph.model import QuantizedModel, state_of
from quantize_tool.graph.plan import coded_sites
from quantize_tool.graph.quantizer_nodes import quantize_input
from quantize_tool.run.run import Run, Stage
from quantize_tool.support.batches import FeedBatch

_STAGE = "Calibrating"
_LEAST_PATCHES, PATCHES_PER_COLUMN = 32768, 24
#: Ranges and thresholds are a few numbers for each channel, which this many batches settle.
_RANGE_BATCHES = 16
#: Weights times their row length, summed over the model, up to which annealing takes minutes.
_MOST_TO_ANNEAL = 2e11
#: The curvature's share in the matrix that weighs a layer's errors. Its real inputs give the rest.
_CURVATURE_SHARE = 0.6


def patches_wanted(site: Site) -> int:
    return max(_LEAST_PATCHES, PATCHES_PER_COLUMN * min(site.size // site.channels, LONGEST_BLOCK))


def sites_to_calibrate(model: QuantizedModel) -> list[str]:
    """The quantized ones, less fixed tables, those trained quantized and those fitted for bits."""
    quantization, plan = model.quantization, model.quantization.plan
    return [
        name
        for name in quantization.quantized_sites
        if not (quantization.was_trained_quantized(name) or quantization.sites[name].is_fixed)
        if not plan[name].error
    ]


@dataclass
class Calibration:
    """One fit. Both models must be in eval mode."""

    model: QuantizedModel
    reference: QuantizedModel
    #: Gives the same batches each time that it is called.
    batches: Callable[[], Iterable[FeedBatch]]
    #: By node. Without them, errors at all positions count alike.
    weights: Mapping[str, ErrorWeights] = field(default_factory=dict)
    #: By site. Without it, a weight that is no plain layer is rounded to the nearest codes.
    curvature: Mapping[str, LayerCurvature] = field(default_factory=dict)
    run: Run = field(default_factory=Run)
    thorough: bool = True

    def __post_init__(self) -> None:
        quantization = self.model.quantization
        self._sites, calls = quantization.sites, quantization.eval_graph.calls
        uses = Counter(call.site for call in calls)
        self._shifts = shifts_of(self.model)
        coded = coded_sites(quantization.plan)
        #: The calls that the fit for bits has settled, with their biases and BatchNorm.
        self._coded = {
            call.node for call in calls if call.site in coded and call.role.kind != "table"
        }
        self._layers = {
            call.node: call
            for call in calls
            if uses[call.site] == 1 and not self._sites[call.site].is_fixed
            if call.node not in self._coded
            # A routed expert gets other rows in the two models.
            if sampler_for(call, self._sites[call.site]) and -1 not in example_shape(call.node)
        }
        self._fitted_sites = sites_to_calibrate(self.model)
        work = sum(self._sites[n].size ** 2 / self._sites[n].channels for n in self._fitted_sites)
        self._anneals = self.thorough = self.thorough and work <= _MOST_TO_ANNEAL
        self._starved: list[str] = []

    @torch.no_grad()
    def fit(self, done: int = 0, after_step: Callable[[int], None] = lambda done: None) -> None:
        """Fit all steps after the first `done`. `after_step` hears how many are done, to resume."""
        self.run.listener.progress(_STAGE, 0)
        names = {node.name for node in self._layers}
        self._walks = Lockstep(self.model, self.reference, names)
        try:
            if note := self._walks.load(self.batches(), self.run.for_stage(Stage.READING_ROWS)):
                self.run.listener.note(note)
            if not done:
                self._fit_others()
            nodes = self._fitted_nodes()
            self._pace = self.run.pace(len(nodes) - done)
            for number, node in list(enumerate(nodes))[done:]:
                self._keep_pace(len(nodes) - number)
                self._fit_at(node)
                self._pace.count_step(self._walks.count)
                after_step(number + 1)
                self.run.listener.progress(_STAGE, (number + 1) / (len(nodes) + 1))
            self._report()
        finally:
            del self._walks  # Frees the disk.
        self.run.listener.progress(_STAGE, 1)

    def _fitted_nodes(self) -> list[fx.Node]:
        """The nodes at which something is fitted: one step each."""
        corrected = {
            user
            for node in (*self._layers, *self._coded)
            for user in node.users
            if len(node.users) == 1
        }
        norms = {arguments(n)["running_mean"]: n for n in reversed(tracked_norms(self.model))}
        nodes = self._layers.keys() | (set(norms.values()) - corrected)
        return [
            node for node in self._walks.order if node in nodes or node.target is quantize_input
        ]

    def _keep_pace(self, steps_left: int) -> None:
        """Do less when behind time. Annealing goes first, as it costs most and gains least."""
        if self._anneals and self._pace.is_behind:
            self._anneals, self._pace = False, self.run.pace(steps_left)
        self._walks.count = self._pace.affordable(self._walks.count)

    def _report(self) -> None:
        walks, note = self._walks, self.run.listener.note
        cut = "The time limit cut calibration short: the last layers were"
        if self.run.is_late:
            note(f"{cut} fitted mostly by their curvature, without annealing.")
        elif walks.count < len(walks.rows):
            note(f"{cut} fitted on {walks.rows_walked} of {sum(walks.rows)} rows.")
        elif self.thorough and not self._anneals:
            note(f"{cut} fitted without annealing.")
        if walks.are_too_alike:
            note(
                "The rows are too few or too alike for a good fit. Give a few hundred varied ones."
            )
        elif self._starved:
            note(
                "The rows are too few or too alike to fit "
                f"{len(self._starved)} layer(s) well, such as {self._starved[0]}. Those stay close "
                "to plain rounding; more varied rows would help."
            )

    def _fit_at(self, node: fx.Node) -> None:
        if node.target is quantize_input:
            self._fit_input(node)
        elif node in self._layers:
            self._fit_layer(self._layers[node])
        else:
            correct_norm(self._walks, node)

    def _fit_input(self, node: fx.Node) -> None:
        quantization, call = self.model.quantization, str(node.args[1])
        quantizer = quantization.input_quantizer(call)
        walks = self._walks.student.paused_before(node, min(self._walks.count, _RANGE_BATCHES))
        rows = torch.cat([quantizer.layout.sample(walk.value(node.args[2])) for walk in walks])
        if len(rows):
            quantizer.fit(rows, call in quantization.eval_graph.rectifying)

    def _fit_others(self) -> None:
        """Fit tables, and shared and recurrent weights, by their curvature in the float model."""
        in_step = {call.site for call in self._layers.values()}
        for name in self._fitted_sites:
            if name not in in_step and not self._sites[name].computed:
                self._fit_codes(self._sites[name], None)

    def _problem(
        self, site: Site, rows: Tensor, statistics: LayerStatistics | None
    ) -> tuple[Tensor, Tensor] | None:
        """The target and the matrix for `fit_weights`, if anything is known of the site's use."""
        problem = statistics.target_and_gram() if statistics else None
        curvature = self.curvature.get(site.name)
        if curvature is None or not curvature.is_full:
            return problem
        matrix = curvature.damped_inputs()
        if problem is None:
            return as_blocks(rows.view(len(matrix), -1, rows.shape[1])), matrix
        return problem[0], problem[1].lerp_(matrix, _CURVATURE_SHARE)

    def _fit_codes(
        self, site: Site, statistics: LayerStatistics | None, outputs: Tensor | None = None
    ) -> Tensor:
        """Fit one site's codes, and return the rows that the layer now multiplies by."""
        weight = state_of(self.model)[site.parameter]
        rows = site.as_rows(weight).float().contiguous()
        if site.name not in self.model.quantization.quantized_sites:
            return rows
        quantizer = self.model.quantization.weight_quantizer(site.name)
        if site.name in self._fitted_sites:
            problem = self._problem(site, rows, statistics)
            if problem is None:
                rows = fit_alone(quantizer, rows)
            else:
                whole_ratio = self.model.quantization.plan[site.name].has_integer_inputs
                options = FitOptions(
                    self._anneals and not self.run.is_late, not site.is_last, whole_ratio, outputs
                )
                rows = fit_weights(quantizer, rows, *problem, options)
                if statistics and statistics.is_underdetermined and not quantizer.tracking:
                    self._starved.append(site.name)
            weight.copy_(site.from_rows(rows))
        quantized: Tensor = quantizer(rows)
        return quantized

    def _fit_layer(self, call: Call) -> None:
        site, node = self._sites[call.site], call.node
        twin = self._walks.twin(node)
        sampler = sampler_for(call, site, self.weights.get(node.name))
        assert sampler is not None
        shift = self._shifts.get(site.name)
        rows = site.as_rows(state_of(self.model)[site.parameter])
        statistics = LayerStatistics(rows, sampler.named.get("groups", 1), shift is not None)
        generator = torch.Generator().manual_seed(0)
        per_row = patches_wanted(site) / self._walks.rows_walked
        residuals = [
            find_residual(layer, model.quantization.eval_graph.trace)
            for layer, model in ((node, self.model), (twin, self.reference))
        ]
        own, exact = residuals
        if own and not self._walks.student.precedes(own.shortcut, node):
            own = None
        bias = bias_argument(node)
        for number, (student, teacher) in enumerate(self._walks.paused_before(node)):
            x = student.value(arguments(node)[call.role.input or ""])
            wanted = teacher.value(twin)
            if wanted.numel() <= 2 * x.numel():
                teacher.values[twin] = wanted  # Worth its room, as it need not be computed again.
            if own and exact and self._walks.teacher.precedes(exact.shortcut, twin):
                gap = teacher.value(exact.shortcut) - student.value(own.shortcut)
                wanted = wanted + exact.pull_back(teacher, wanted, gap)
            if bias is not None:
                value = student.value(bias)
                wanted = wanted - (
                    value.view(-1, *[1] * len(sampler.kernel)) if sampler.kernel else value
                )
            most = max(self._walks.rows[number], round(per_row * self._walks.rows[number]))
            statistics.add(sampler(x, most, generator, wanted, self._walks.masks[number]))
        with self._pace.solving():
            fitted = self._fit_codes(
                site, statistics, sampler.weights.channels() if sampler.weights else None
            )
        if shift is not None:
            state_of(self.model)[shift.tensor].add_(
                statistics.bias_change(fitted), alpha=shift.sign
            )
