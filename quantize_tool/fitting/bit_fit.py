"""The fit for bits: give every weight of a model the same share of the error."""

from collections.abc import Iterable

import torch
from torch import Tensor

from quantize_tool.fitting.biases import shifts_of
from quantize_tool.fitting.coded_layer import CodedLayer, Rounding, Use
from quantize_tool.fitting.curvature import Curvature
from quantize_tool.fitting.halving import Halving
from quantize_tool.graph.integer_inputs import largest_code
from quantize_tool.graph.model import QuantizedModel, device_of, state_of
from quantize_tool.graph.walk import float_rows
from quantize_tool.lowering.epilogue import folded_affines
from quantize_tool.schemes.layer_config import LayerConfig

#: Of the median weight's sensitivity. A layer below the first was not reached by the rows, and
#: then counts as the median does. No other counts for less than the second.
_UNREACHED, _LEAST = 1e-5, 0.02
#: Halving a float saves 16 bits, which could take away 22 times a weight's error. Half is offered.
_ERRORS_PER_HALVED = 11


class BitFit:
    """Rounds the named layers for any error. It takes their matrices out of the curvature."""

    def __init__(
        self, reference: QuantizedModel, curvature: Curvature, names: Iterable[str]
    ) -> None:
        self._curvature, self.device = curvature, device_of(reference)
        self.layers: dict[str, CodedLayer] = {}
        #: A trial's answers stand, so that the file keeps the size that it had.
        self._consents: dict[tuple[str, float], bool] = {}
        self._sites, affines = reference.quantization.sites, folded_affines(reference)
        for name, rows in float_rows(reference, names):
            gain = affines[name].gain.to(rows) if name in affines else rows.new_ones(len(rows))
            found = curvature.layers[name]
            self.layers[name] = CodedLayer(rows, found, gain, _use_of(reference, name))
            curvature.layers[name] = found.without_matrix()
        self._add_floors()

    def _add_floors(self) -> None:
        found = {name: layer.sensitivity for name, layer in self.layers.items()}
        reached = sorted((name for name in found if found[name] > 0), key=found.__getitem__)
        counts = torch.tensor([self.layers[name].rows.numel() for name in reached]).cumsum(0)
        median = found[reached[int((2 * counts < counts[-1]).sum())]] if reached else 1.0
        for name, sensitivity in found.items():
            is_unreached = sensitivity < _UNREACHED * median and name not in self._curvature.idle
            least = median if is_unreached else _LEAST * median
            self.layers[name].add_floor(max(least - sensitivity, 0))

    def estimate(self, name: str, config: LayerConfig) -> tuple[float, float]:
        """About the bytes of a layer's codes, and the error that they add."""
        return self.layers[name].estimate(config.error, largest_code(self._sites[name], config))

    def rounded(self, name: str, config: LayerConfig) -> Rounding:
        return self.layers[name].rounded(config.error, largest_code(self._sites[name], config))

    @torch.no_grad()
    def apply(self, model: QuantizedModel) -> None:
        """Fit the coded layers of a model that still has its float biases."""
        quantization, state, shifts = model.quantization, state_of(model), shifts_of(model)
        for name, layer in self.layers.items():
            site = quantization.sites[name]
            found = layer.with_full_variance(self.rounded(name, quantization.plan[name]))
            step = found.step[:, None]
            quantization.weight_quantizer(name).set_step(step)
            if not site.computed:
                state[site.parameter].copy_(site.from_rows(found.latent * step))
            if name in shifts:
                centre = self._curvature.layers[name].centre[..., None]
                lost = (layer.rows - found.codes * step).reshape(len(centre), -1, centre.shape[1])
                state[shifts[name].tensor].add_((lost @ centre).flatten(), alpha=shifts[name].sign)
        self.halve(model)

    def halve(self, model: QuantizedModel) -> None:
        """Round the model's other floats to 16 bits, where that adds little error."""
        error = min(model.quantization.plan[name].error for name in self.layers)
        curvature = self._curvature

        def allows(name: str, importance: Tensor | None, change: Tensor) -> bool:
            if importance is None:
                return False
            cost = (importance.cpu().view_as(change) * change.square()).mean() / 2
            return self._consents.setdefault(
                (name, error), bool(cost <= _ERRORS_PER_HALVED * error)
            )

        Halving(
            lambda name, change: allows(name, curvature.others.get(name), change),
            lambda name, change: allows(f"{name}#", curvature.layers[name].bias_importance, change),
        ).apply(model, self.layers.keys())


def _use_of(reference: QuantizedModel, name: str) -> Use:
    quantization = reference.quantization
    if quantization.sites[name].kind != "embedding":
        return "weight"
    kinds = {call.role.kind for call in quantization.eval_graph.calls if call.site == name}
    return "tied table" if "linear" in kinds else "table"
